// A client and its replicas, with random delays, stalls, cancellations, deadlines, shutdowns and crashes.

#include <gtest/gtest.h>

#include <random>
#include <set>

#include "stress/simulation/call_test_hosts.hpp"

namespace weft::simulation::calls {
namespace {

using namespace std::chrono_literals;
using opcode = transfer::opcode;

constexpr std::byte poison{0xdb};
constexpr std::size_t values_per_stream = 12;
constexpr std::string_view number_prefix = "call=";

std::vector<std::byte> make_pattern(std::size_t size, std::size_t number) {
  return {size, static_cast<std::byte>(number % 100)};
}

/// A request is its call's number, padded. The reply, and each value of a stream, is the request.
struct user_call : test_call {
  std::string body;
  bool reads_values = false;
  time_point completion_deadline = never;
  bool has_deadline = false;
  bool has_ended = false;
  int execution_count = 0;
  std::set<server_id> tried_servers;
  std::set<server_id> intercepting_servers;
  std::unique_ptr<client_op> read;
  std::size_t value_count = 0;
  std::unique_ptr<stream_write> write;
  std::size_t write_count = 0;  ///< Includes the end of the stream.
};

/// Gets the `readable`, puts the `writable`, reads the client's values, writes its own, and replies.
struct handler {
  server_call* call;
  time_point start_time;
  bool is_queued = false;  ///< On a blocking handler's executor.
  std::size_t steps = 0;
  std::unique_ptr<client_op> read{};
  std::size_t read_count = 0;
  bool has_read_all = false;
  std::unique_ptr<test_transfer> pending{};
  std::unique_ptr<operation> resumption = std::make_unique<operation>();  ///< In progress while the handler is paused.
};

/// The successive servers at one port, which every host leads to.
struct server_process {
  server_id id = server_id::unknown;  ///< Unknown while no server listens.
  time_point start_time{};            ///< Of the next server.
  time_point stopped_until{};
  duration service_time{};
  std::size_t max_calls = 6;
  int execution_count = 0;
};

struct connection {
  connection(const time_point& clock, server_process& process, const rpc::server_options& options)
      : process(process), server(clock, downlink, options) {}

  server_process& process;
  const server_id id = process.id;
  remote_memory memory;
  test_link uplink{memory};
  test_link downlink{memory};
  test_server server;
  client_session* client = nullptr;
  std::list<handler> handlers;
};

enum class fault_model {
  none,
  rolling_restart,  ///< One server at a time shuts down, and no call may fail.
  all,
};

struct result_summary {
  std::map<status, int> all_calls;
  std::map<status, int> moved_calls;
  std::array<int, 2> finished_client_streams{};  ///< Without and with a server stream.
};

class call_simulation {
 public:
  call_simulation(unsigned seed, fault_model faults, std::size_t process_count)
      : processes(process_count),
        random_(seed),
        faults_(faults),
        client_(clock_, {.max_message_size = 100'000, .wait_for_ready = faults != fault_model::all || !one_in(4)},
                seed) {
    for (std::size_t index = 0; index < process_count; ++index) {
      const auto port = static_cast<std::uint16_t>(index);
      const bool is_host_name = faults != fault_model::none && one_in(3);
      client_.calls.add_address({is_host_name ? "name" : "10.0.0.1", port}, is_host_name);
      if (faults != fault_model::none && one_in(3)) client_.calls.add_address({"10.0.0.2", port}, false);
    }
  }
  call_simulation(call_simulation&&) = delete;
  ~call_simulation() { client_.calls.close(); }

  /// Makes short calls, one at a time. Returns how many have failed.
  int make_sequential_calls(int call_count, duration timeout = duration::max()) {
    for (server_process& process : processes) process.execution_count = 0;
    result_counts.clear();
    int failure_count = 0;
    while (call_count-- > 0) {
      user_call& call = add_call(0);
      call.has_deadline = timeout != duration::max();
      call.start(client_.calls, false, call.body, timeout);
      while (!call.has_ended) advance();
      ++result_counts[call.result];
      failure_count += call.result == status::ok ? 0 : 1;
    }
    return failure_count;
  }

  void run(result_summary& results) {
    for (int step = 0; step < 4000; ++step) {
      inject_events();
      advance();
    }
    for (int step = 0; !is_idle(); ++step) {
      require(step < 200'000, "a call is still pending after 200000 steps");
      advance();
    }
    for (const user_call& call : calls_) {
      ++results.all_calls[call.result];
      if (call.sends_values && call.result == status::eof) ++results.finished_client_streams[call.reads_values ? 1 : 0];
      if (call.tried_servers.size() > 1) ++results.moved_calls[call.result];
      require(faults_ == fault_model::all || call.result == status::ok, "a call has failed in a rolling restart");
      const bool implies_not_executed = call.result == status::unavailable || call.result == status::overloaded;
      require(call.intercepting_servers.size() <= (implies_not_executed ? 0U : 1U),
              "a call was intercepted more often than its result allows");
      require(call.execution_count <= (implies_not_executed ? 0 : 1),
              "a call was executed more often than its result allows");
      require(std::ranges::count(call.writable, poison) == std::ssize(call.writable),
              "an attachment was written after its call completed");
    }
  }

  /// Its successor starts within 30 ms.
  void stop_server(server_process& process, bool is_crash) {
    for (connection& link : connections_) {
      if (link.id == process.id) is_crash ? break_connection(link) : link.server.session.shut_down();
    }
    process.id = server_id::unknown;
    process.start_time = clock_ + 1ms * (random_() % 30);
  }

  [[nodiscard]] time_point get_time() const noexcept { return clock_; }

  std::vector<server_process> processes;
  std::map<status, int> result_counts;  ///< Of the latest `make_sequential_calls`.

 private:
  bool one_in(unsigned count) { return random_() % count == 0; }
  std::size_t random_size() { return std::array<std::size_t, 5>{0, 0, 100, 9000, 40'000}[random_() % 5]; }

  void inject_events() {
    if (one_in(25)) start_call();
    if (faults_ == fault_model::rolling_restart) {
      if (!std::ranges::contains(processes, server_id::unknown, &server_process::id) && one_in(200))
        stop_server(processes[random_() % processes.size()], false);
      return;
    }
    if (user_call* random_call =
            calls_.empty() ? nullptr : &calls_[calls_.size() - 1 - random_() % std::min<std::size_t>(calls_.size(), 8)];
        random_call && !random_call->has_ended && one_in(40)) {
      if (random_call->stream) {
        end_stream(*random_call, status::aborted);
      } else if (!random_call->is_in_progress) {
        random_call->completion_deadline = std::min(random_call->completion_deadline, clock_ + 31ms);
        client_.calls.cancel(*random_call);
      }
    }
    for (server_process& process : processes) {
      if (one_in(1500)) process.stopped_until = clock_ + 50ms;
      if (one_in(1500)) stop_server(process, one_in(3));
    }
    for (connection& link : connections_) {
      if (one_in(6000)) break_connection(link);
    }
  }

  static void break_connection(connection& link) {
    link.downlink.sent.clear();
    link.server.session.end();
  }

  user_call& add_call(std::size_t padding_size) {
    user_call& added = calls_.emplace_back();
    added.body = std::string(number_prefix) + std::to_string(calls_.size() - 1) + std::string(padding_size, ' ');
    return added;
  }

  void start_call() {
    user_call& added = add_call(random_size());
    if (one_in(3)) added.metadata = {{"trace-id", std::to_string(calls_.size() - 1)}};
    if (faults_ == fault_model::all) {
      added.reads_values = one_in(6);
      added.sends_values = one_in(6);
      if (one_in(20)) added.metadata["reject"] = "";
    }
    // Calls without attachments take the fast paths.
    if (!one_in(4)) {
      added.readable = make_pattern(random_size(), calls_.size() - 1);
      added.writable = make_pattern(random_size(), 99);
    }
    added.has_deadline = faults_ == fault_model::all && one_in(3);
    const duration limit = added.has_deadline ? 1ms * (random_() % 40) : duration::max();
    if (added.has_deadline) added.completion_deadline = clock_ + limit + 31ms;
    added.start(client_.calls, added.reads_values, added.body, limit);
  }

  void advance() {
    clock_ += 100us;
    if (client_.consume_expired_timer()) client_.calls.on_timer();
    for (server_process& process : processes) {
      if (process.id == server_id::unknown && clock_ >= process.start_time) process.id = server_id{++server_count_};
    }
    if (!client_.lookups.empty() && one_in(10)) resolve_name(take_random_element(client_.lookups));
    if (!client_.dials.empty() && one_in(5)) connect(take_random_element(client_.dials));
    for (connection& link : connections_) {
      if (clock_ >= link.process.stopped_until) advance_server(link);
      advance_client(link);
    }
    std::erase_if(connections_, [](const connection& link) {
      return !link.client && !link.server.session.is_open() && !link.server.session.has_calls();
    });
    for (std::size_t number = first_pending_call_; number < calls_.size(); ++number) check_call(number);
    while (first_pending_call_ < calls_.size() && calls_[first_pending_call_].has_ended) ++first_pending_call_;
  }

  template <class T>
  T& take_random_element(std::vector<T*>& elements) {
    std::swap(elements[random_() % elements.size()], elements.back());
    T& element = *elements.back();
    elements.pop_back();
    return element;
  }

  void resolve_name(server_address& target) {
    if (faults_ == fault_model::all && one_in(4))
      return client_.calls.on_resolve_failed(target, status::host_not_found, "unknown host");
    std::vector<location> addresses(1 + random_() % 2);
    for (location& address : addresses) address = {"10.0.0." + std::to_string(random_() % 4), target.name.port};
    client_.calls.on_resolved(target, addresses);
  }

  void connect(replica& target) {
    server_process& process = processes[target.address.port];
    if (process.id == server_id::unknown || (faults_ == fault_model::all && one_in(3)))
      return client_.calls.on_dial_failed(target, status::connection_refused, "refused");
    connection& added = connections_.emplace_back(
        clock_, process,
        rpc::server_options{.max_message_size = 100'000,
                            .max_calls_per_connection = 6,
                            .max_calls = faults_ == fault_model::all ? 2 + random_() % 4 : process.max_calls,
                            .stream_grace = 5ms});
    added.memory.can_register = !one_in(4);
    added.server.session.send_welcome(added.id);
    added.client = &client_.calls.attach(target, added.uplink, random_() % 2);
  }

  void advance_client(connection& link) {
    if (!link.client) return;
    if (!link.downlink.sent.empty() && one_in(2)) link.client->on_frame(make_frame(link.downlink.take_frame()));
    link.client->process_send_queue();
    if (link.uplink.is_closed || (link.downlink.is_closed && link.downlink.sent.empty())) {
      client_.calls.detach(*std::exchange(link.client, nullptr), status::connection_reset, "lost");
      require(link.memory.grants.empty(), "a grant outlives its connection");
    }
  }

  void advance_server(connection& link) {
    server_session& session = link.server.session;
    if (link.server.consume_expired_timer()) session.on_timer();
    if (!link.uplink.sent.empty() && one_in(2)) deliver_to_server(link);
    if (link.uplink.is_closed && link.uplink.sent.empty()) session.end();
    if (!link.memory.accesses.empty() && one_in(10)) session.on_transferred(link.memory.apply_oldest_access());
    if (server_call* call = !link.server.dispatched.empty() && one_in(2) ? link.server.begin_next_call() : nullptr) {
      start_handler(link, *call);
    }
    std::erase_if(link.handlers, [&](handler& running_handler) {
      return clock_ >= running_handler.start_time && one_in(3) && !advance_handler(link, running_handler);
    });
    session.process_send_queue();
  }

  void deliver_to_server(connection& link) {
    const std::string frame = link.uplink.take_frame();
    if (static_cast<frame_type>(frame.front()) == frame_type::call) {
      require(calls_[get_call_number(frame)].tried_servers.insert(link.id).second, "a call has tried a server twice");
    }
    link.server.session.on_frame(make_frame(frame));
  }

  static std::size_t get_call_number(std::string_view bytes) {
    return std::stoul(std::string(bytes.substr(bytes.find(number_prefix) + number_prefix.size(), 10)));
  }
  static std::size_t get_call_number(const server_call& call) { return get_call_number(call.request); }

  /// The number of connections whose server may access the memory of `call`.
  [[nodiscard]] std::ptrdiff_t count_accessors(const user_call& call) const {
    return std::ranges::count_if(connections_, [&](const connection& link) {
      return std::ranges::any_of(link.memory.grants, [&](const auto& grant) {
        return grant.second.data() == call.readable.data() || grant.second.data() == call.writable.data();
      });
    });
  }

  /// Acts as an interceptor, and then starts or queues the handler.
  void start_handler(connection& link, server_call& call) {
    user_call& origin = calls_[get_call_number(call)];
    origin.intercepting_servers.insert(link.id);
    require(decode_metadata(call.metadata) == origin.metadata, "a call's metadata differs from the client's");
    if (find_metadata(call.metadata, "reject")) return call.set_reply(outcome::failure, encoded_bytes("rejected"), 403);
    const bool is_blocking = !call.is_stream() && one_in(4);
    link.handlers.push_back({&call, clock_ + link.process.service_time, is_blocking});
    if (!is_blocking) count_execution(link, call);
    if (call.is_stream()) call.open_stream();
  }

  void count_execution(connection& link, const server_call& call) {
    ++calls_[get_call_number(call)].execution_count;
    ++link.process.execution_count;
  }

  /// Returns false once the handler has replied.
  bool read_client_value(handler& state) {
    server_call& call = *state.call;
    if (state.read && state.read->result == status::eof) {
      require(state.read_count == values_per_stream && calls_[get_call_number(call)].write_count > values_per_stream,
              "a handler has seen the end of a stream that its client has not finished");
      state.has_read_all = true;
      return true;
    }
    if (state.read && state.read->result != status::ok) return call.set_reply(outcome::handler_failed), false;
    if (state.read) {
      require(state.read->reply.bytes == call.request, "a client's value differs from the request body");
      ++state.read_count;
    }
    call.read(*(state.read = std::make_unique<client_op>()));
    return true;
  }

  /// Returns false once the handler has replied, or has left its executor's queue without starting.
  bool advance_handler(connection& link, handler& state) {
    server_session& session = link.server.session;
    server_call& call = *state.call;
    if (std::exchange(state.is_queued, false)) {
      if (!session.begin_blocking_call(call)) return false;
      require(clock_ < call.deadline.value_or(never), "a blocking handler has started after its deadline");
      count_execution(link, call);
    }
    if (state.read && !state.read->is_in_progress) return true;
    if (state.pending && !state.pending->is_in_progress) return true;
    if (state.resumption->is_in_progress) return true;
    state.resumption->is_in_progress =
        session.may_pause_handlers() && session.try_pause_handler(call, *state.resumption);
    if (state.resumption->is_in_progress) return true;
    if (state.pending && state.pending->result != status::ok) return call.set_reply(outcome::handler_failed), false;
    if (state.pending && state.pending->kind == opcode::get) {
      require(state.pending->bytes == make_pattern(state.pending->size, get_call_number(call)),
              "an attachment was read after its call completed");
    }
    if (has_client_stream(call.kind) && state.steps == call.attachments.size() && !state.has_read_all)
      return read_client_value(state);
    const std::size_t step = state.steps++;
    if (step == call.attachments.size() + (has_server_stream(call.kind) ? values_per_stream : 0)) {
      return call.set_reply(outcome::ok, has_server_stream(call.kind) ? encoded_bytes() : encoded_bytes(call.request)),
             false;
    }
    state.pending = std::make_unique<test_transfer>();
    if (step >= call.attachments.size()) {
      const const_segment value = to_bytes(call.request);
      state.pending->start(call, opcode::send, 0, {value.begin(), value.end()});
    } else if (const attachment& memory = call.attachments[step]; memory.rights == remote_access::read) {
      state.pending->start(call, opcode::get, step, make_pattern(memory.size, 99));
    } else {
      state.pending->start(call, opcode::put, step, make_pattern(memory.size, get_call_number(call)));
    }
    return true;
  }

  void check_call(std::size_t number) {
    user_call& call = calls_[number];
    if (call.has_ended) return;
    // Checking in each step would take most of the simulation's time.
    if (one_in(16)) require(count_accessors(call) <= 1, "two servers may access the memory of one call");
    if (!call.is_in_progress)
      return require(clock_ <= call.completion_deadline, "a call outlived its deadline or cancellation");
    if (call.stream) return continue_stream(call, number);
    require(call.result != status::timed_out || call.has_deadline, "a call without a deadline has timed out");
    require(call.result != status::handler_failed && call.result != status::bad_message,
            "a call failed with handler_failed or bad_message");
    require(call.result != status::call_failure || call.metadata.contains("reject"), "a call was wrongly rejected");
    if (call.result == status::ok) {
      require(call.reply.bytes == call.body && call.writable == make_pattern(call.writable.size(), number),
              "a reply or its attachment differs from the expected data");
    }
    reuse_memory(call);
  }

  /// Writes the client's values, and then ends its stream.
  void continue_writes(user_call& call, std::size_t number) {
    if (call.write && !call.write->is_in_progress) return;
    if (call.write && call.write->result != status::ok) return end_stream(call, call.write->result);
    if (call.write_count > values_per_stream) {
      if (call.reads_values) return;
      require(call.write->reply.bytes == call.body && call.writable == make_pattern(call.writable.size(), number),
              "a client stream's reply or attachment differs from the expected data");
      return end_stream(call, status::eof);
    }
    if (!one_in(4)) return;
    call.write = std::make_unique<stream_write>();
    if (call.write_count++ < values_per_stream) {
      call.write->value = encoded_bytes(call.body);
    } else {
      call.write->kind = call.reads_values ? stream_write::opcode::shutdown : stream_write::opcode::finish;
    }
    client_.calls.write(*call.stream, *call.write);
  }

  void continue_stream(user_call& call, std::size_t number) {
    if (call.sends_values) continue_writes(call, number);
    if (call.has_ended || !call.reads_values) return;
    if (call.read && call.read->is_in_progress) {
      if (call.read->result == status::eof) {
        require(call.value_count == values_per_stream && call.writable == make_pattern(call.writable.size(), number),
                "a stream's value count or attachment differs from the expected one");
      }
      if (call.read->result != status::ok) return end_stream(call, call.read->result);
      require(call.read->reply.bytes == call.body, "a stream value differs from the request body");
      ++call.value_count;
      call.read.reset();
    }
    if (!call.read && one_in(30)) client_.calls.read(*call.stream, *(call.read = std::make_unique<client_op>()));
  }

  void end_stream(user_call& call, status result) {
    client_.calls.release(*call.stream.release());
    call.result = result;
    reuse_memory(call);
  }

  void reuse_memory(user_call& call) const {
    require(count_accessors(call) == 0, "a server may access the memory of a completed call");
    call.has_ended = true;
    std::ranges::fill(call.readable, poison);
    std::ranges::fill(call.writable, poison);
  }

  [[nodiscard]] bool is_idle() const {
    return first_pending_call_ == calls_.size() && std::ranges::all_of(connections_, [](const connection& link) {
             return !link.server.session.has_calls() && link.server.calls == 0 && link.server.backlog_bytes == 0 &&
                    link.uplink.sent.empty() && link.downlink.sent.empty();
           });
  }

  std::minstd_rand random_;
  fault_model faults_;
  std::uint64_t server_count_ = 0;
  time_point clock_{1h};
  std::deque<user_call> calls_;
  std::size_t first_pending_call_ = 0;
  std::list<connection> connections_;
  test_client client_;
};

/// Returns nullopt if `WEFT_SEED` selects a single seed.
std::optional<result_summary> run_seeds(fault_model faults, std::size_t min_process_count, unsigned default_count) {
  const char* single_seed = std::getenv("WEFT_SEED");
  const char* count = std::getenv("WEFT_SEEDS");
  const unsigned first = single_seed ? static_cast<unsigned>(std::stoul(single_seed)) : 1;
  const unsigned seed_count = single_seed ? 1 : count ? static_cast<unsigned>(std::stoul(count)) : default_count;
  result_summary results;
  for (unsigned seed = first; seed < first + seed_count && !testing::Test::HasFailure(); ++seed) {
    EXPECT_NO_THROW(call_simulation(seed, faults, min_process_count + seed % 3).run(results)) << "WEFT_SEED=" << seed;
  }
  return single_seed ? std::nullopt : std::optional(results);
}

TEST(CallSimulation, EveryCallCompletesOnceByDeadlineAndReleasesMemory) {
  auto results = run_seeds(fault_model::all, 1, 200);
  if (!results) return;
  EXPECT_GT(std::ranges::min(results->finished_client_streams), 0);
  for (const status expected_status : {status::ok, status::eof, status::aborted, status::timed_out, status::unavailable,
                                       status::connection_lost, status::overloaded, status::call_failure}) {
    EXPECT_GT(results->all_calls[expected_status], 0) << describe(expected_status);
    EXPECT_GT(results->moved_calls[expected_status], 0) << describe(expected_status);
  }
}

TEST(CallSimulation, RollingRestartFailsNoCall) {
  auto results = run_seeds(fault_model::rolling_restart, 3, 40);
  EXPECT_TRUE(!results || results->moved_calls[status::ok] > 0);
}

TEST(CallSimulation, SlowReplicaGetsFewCallsUntilItRecovers) {
  call_simulation simulation(1, fault_model::none, 3);
  server_process& slow_process = simulation.processes[0];
  simulation.make_sequential_calls(300);
  for (const server_process& process : simulation.processes) EXPECT_GT(process.execution_count, 60);
  slow_process.service_time = 8ms;
  simulation.make_sequential_calls(2000);
  EXPECT_LT(slow_process.execution_count, 20);
  slow_process.service_time = {};
  simulation.make_sequential_calls(800);
  simulation.make_sequential_calls(300);
  EXPECT_GT(slow_process.execution_count, 60);
}

TEST(CallSimulation, StoppedReplicaFailsOneCallAndIsUsedWhenItResumes) {
  call_simulation simulation(1, fault_model::none, 3);
  server_process& stopped_process = simulation.processes[0];
  simulation.make_sequential_calls(100);
  stopped_process.stopped_until = never;
  EXPECT_EQ(simulation.make_sequential_calls(1000, 20ms), 1);
  stopped_process.stopped_until = {};
  EXPECT_EQ(simulation.make_sequential_calls(300, 20ms), 0);
  EXPECT_GT(stopped_process.execution_count, 60);
}

TEST(CallSimulation, StoppedReplicaGetsNoCallWhileOtherRestarts) {
  call_simulation simulation(1, fault_model::none, 2);
  simulation.make_sequential_calls(100);
  simulation.processes[0].stopped_until = never;
  EXPECT_EQ(simulation.make_sequential_calls(100, 20ms), 1);
  simulation.stop_server(simulation.processes[1], false);
  EXPECT_EQ(simulation.make_sequential_calls(100, 200ms), 0);
}

TEST(CallSimulation, OverloadedCallWaitsAtMostOneSecondForStoppedReplica) {
  for (const bool was_connected : {true, false}) {
    SCOPED_TRACE(was_connected ? "stopped after the handshake" : "stopped before the handshake");
    call_simulation simulation(1, fault_model::none, 2);
    simulation.processes[0].max_calls = 0;
    if (was_connected) simulation.make_sequential_calls(10);
    simulation.processes[1].stopped_until = never;
    simulation.make_sequential_calls(3, 20ms);
    EXPECT_EQ(simulation.result_counts[status::overloaded], was_connected ? 2 : 3);
    const time_point start_time = simulation.get_time();
    simulation.make_sequential_calls(5, 2s);
    EXPECT_EQ(simulation.result_counts[status::overloaded], 5);
    EXPECT_LT(simulation.get_time() - start_time, 1s);
  }
}

TEST(CallSimulation, OverloadedCallMovesWhenStoppedReplicaResumes) {
  call_simulation simulation(1, fault_model::none, 2);
  simulation.processes[0].max_calls = 0;
  simulation.make_sequential_calls(10);
  simulation.processes[1].stopped_until = simulation.get_time() + 50ms;
  EXPECT_EQ(simulation.make_sequential_calls(1, 20ms), 1);
  EXPECT_EQ(simulation.make_sequential_calls(1, 100ms), 0);
}

TEST(CallSimulation, UnsentCallIsUnavailableAtDeadlineOnlyWithReplicas) {
  for (const auto& [process_count, expected_status] : {std::pair{1U, status::timed_out}, {2U, status::unavailable}}) {
    call_simulation simulation(1, fault_model::none, process_count);
    for (server_process& process : simulation.processes) process.start_time = never;
    simulation.make_sequential_calls(1, 20ms);
    EXPECT_EQ(simulation.result_counts[expected_status], 1) << process_count;
  }
}

TEST(CallSimulation, LookupsBackOffWhileNameHasConnection) {
  time_point clock{1h};
  test_client client(clock);
  replica_set replicas(client);
  replicas.add_address({"name", 1}, true);
  const std::array<location, 2> addresses{{{"::1", 1}, {"127.0.0.1", 1}}};
  replica* connected_replica = nullptr;
  int lookup_count = 0;
  for (int step = 0; step < 600; ++step, clock += 100ms) {
    replicas.start_due_attempts();
    for (server_address* target : std::exchange(client.lookups, {})) {
      ++lookup_count;
      replicas.on_resolved(*target, addresses);
    }
    for (replica* target : std::exchange(client.dials, {})) {
      target->address == addresses[0] ? replicas.on_disconnected(*target, status::connection_refused, "refused")
                                      : replicas.on_connected(*(connected_replica = target), server_id{1});
    }
  }
  EXPECT_LT(lookup_count, 20);
  ASSERT_NE(connected_replica, nullptr);
  replicas.on_disconnected(*connected_replica, status::connection_reset, "lost");
  replicas.start_due_attempts();
  EXPECT_EQ(client.lookups.size(), 1U);
}

}  // namespace
}  // namespace weft::simulation::calls
