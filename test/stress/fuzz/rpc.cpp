// Fuzzes both ends of the RPC protocol with corrupted or arbitrary frames, and the message decoder.

#include <fuzzer/FuzzedDataProvider.h>

#include <weft/detail/rpc/decoder.hpp>

#include "rpc/protocol/frame_batch.hpp"
#include "stress/simulation/call_test_hosts.hpp"

namespace weft::simulation::calls {
namespace {

struct message {
  std::int8_t number;
  std::string text;
  std::array<float, 2> pair;
  std::vector<bool> bits;
  std::optional<std::vector<double>> weights;
  std::map<std::string, std::vector<std::uint32_t>> table;
  std::vector<message> children;
  ticket memory_ticket;
  std::variant<std::monostate, std::string, std::array<int, 2>, std::chrono::milliseconds> choice;
  std::chrono::system_clock::time_point time;
};

/// Frees calls and transfers on completion, so that AddressSanitizer detects any later use.
class call_pair {
 public:
  explicit call_pair(FuzzedDataProvider& input) : input_(input) {
    memory_.can_register = input.ConsumeBool();
    server_.session.send_welcome(server_id{1});
  }
  call_pair(const call_pair&) = delete;
  call_pair& operator=(const call_pair&) = delete;

  ~call_pair() {
    for (test_call& call : calls_) {
      if (call.stream) client_.calls.release(*call.stream);
    }
    client_.calls.close();
    server_.session.end();
    while (!memory_.accesses.empty()) deny_access();
    while (!blocking_.empty()) begin_blocking_call();
    while (!server_.dispatched.empty()) server_.begin_next_call();
    for (server_call* call : running_) call->set_reply(outcome::ok);
    require(!server_.session.has_calls() && memory_.grants.empty(), "calls or grants remain after the close");
    require(std::ranges::all_of(calls_, &test_call::is_in_progress), "a call has not completed");
    require(std::ranges::all_of(stream_operations_, &stream_write::is_in_progress),
            "a read or write has not completed");
  }

  void step() {
    switch (input_.ConsumeIntegralInRange(0, 9)) {
      case 0:
        start_call();
        break;
      case 1:
        use_call();
        break;
      case 2:
      case 3:
        deliver(client_link_, server_.session);
        break;
      case 4:
      case 5:
        deliver(server_link_, session_);
        break;
      case 6:
        run_handler_step();
        break;
      case 7:
        if (server_call* call = server_.dispatched.empty() ? nullptr : server_.begin_next_call()) {
          require(decode_metadata(call->metadata).contains("key") == find_metadata(call->metadata, "key").has_value(),
                  "the two readers of metadata disagree");
          (call->is_stream() || input_.ConsumeBool() ? running_ : blocking_).push_back(call);
          if (call->is_stream()) call->open_stream();
        }
        break;
      case 8:
        if (!blocking_.empty()) begin_blocking_call();
        if (!memory_.accesses.empty()) deny_access();
        break;
      default:
        advance_clock();
    }
    session_.process_send_queue();
    server_.session.process_send_queue();
    calls_.remove_if([](const test_call& call) { return call.is_in_progress && !call.stream; });
    transfers_.remove_if([](const test_transfer& call) { return call.is_in_progress; });
    stream_operations_.remove_if([](const stream_write& op) { return op.is_in_progress; });
  }

 private:
  std::size_t pick_size() { return input_.PickValueInArray<std::size_t>({0, 10, 9000, 40'000}); }
  std::size_t pick_value_size() { return input_.ConsumeIntegralInRange(0, 7) == 7 ? stream_window + 1 : pick_size(); }

  void begin_blocking_call() {
    server_call* const call = blocking_.back();
    blocking_.pop_back();
    if (server_.session.begin_blocking_call(*call)) running_.push_back(call);
  }

  // A corrupted frame may name any grant and size. Validating those is the channel's job.
  void deny_access() {
    memory_.accesses.first().result = status::access_denied;
    server_.session.on_transferred(memory_.apply_oldest_access());
  }

  void start_call() {
    if (calls_.size() > 16) return;
    test_call& added = calls_.emplace_back();
    added.readable.resize(pick_size());
    added.writable.resize(pick_size());
    added.sends_values = input_.ConsumeBool();
    if (input_.ConsumeBool()) added.metadata = {{"key", input_.ConsumeRandomLengthString(8)}, {"other", ""}};
    const bool is_stream = input_.ConsumeBool();
    const duration limit = input_.ConsumeBool() ? std::chrono::milliseconds(50) : duration::max();
    added.start(client_.calls, is_stream, std::string(pick_size(), 'r'), limit);
  }

  void use_call() {
    if (calls_.empty()) return;
    test_call& call =
        *std::next(calls_.begin(), input_.ConsumeIntegralInRange<std::ptrdiff_t>(0, std::ssize(calls_) - 1));
    if (!call.stream) return client_.calls.cancel(call);
    const int action = input_.ConsumeIntegralInRange(0, 7);
    if (action == 7) return client_.calls.release(*call.stream.release());
    if (action == 6 && !stream_operations_.empty()) return client_.calls.cancel(stream_operations_.back());
    if (stream_operations_.size() > 16) return;
    stream_write& op = stream_operations_.emplace_back();
    if (action == 5 || !call.sends_values) return client_.calls.read(*call.stream, op);
    if (action == 4) op.kind = input_.ConsumeBool() ? stream_write::opcode::shutdown : stream_write::opcode::finish;
    op.value = encoded_bytes(std::string(pick_value_size(), 'v'));
    client_.calls.write(*call.stream, op);
  }

  void deliver(test_link& from, auto& to) {
    std::string frame = from.sent.empty() ? input_.ConsumeRandomLengthString(64) : from.take_frame();
    if (frame.empty()) return;
    if (!from.sent.empty() && input_.ConsumeIntegralInRange(0, 3) == 3) {
      frame_batch batch;
      for (std::string part : {frame, from.take_frame()})
        batch.add_frame(std::array{std::as_writable_bytes(std::span(part))}, part.size());
      frame = to_text(batch.get_message());
    }
    if (input_.ConsumeIntegralInRange(0, 7) == 7) {
      frame[input_.ConsumeIntegralInRange<std::size_t>(0, std::min<std::size_t>(frame.size() - 1, 120))] =
          input_.ConsumeIntegral<char>();
    }
    frame_batch::unpack_message(make_frame(frame), [&](message_bytes&& bytes) { to.on_frame(std::move(bytes)); });
  }

  void run_handler_step() {
    if (running_.empty()) return;
    std::ranges::rotate(running_, running_.begin() + 1);
    server_call& call = *running_.back();
    const auto kind = input_.PickValueInArray({transfer::opcode::put, transfer::opcode::get, transfer::opcode::send,
                                               transfer::opcode::receive, transfer::opcode::fence});
    if (kind == transfer::opcode::receive)
      return has_client_stream(call.kind) ? call.read(stream_operations_.emplace_back()) : void();
    if (kind == transfer::opcode::fence) {
      running_.pop_back();
      return call.set_reply(input_.ConsumeBool() ? outcome::ok : outcome::failure,
                            encoded_bytes(std::string(pick_size(), 'a')));
    }
    if (transfers_.size() > 16 || (kind == transfer::opcode::send && !has_server_stream(call.kind))) return;
    const std::size_t index = input_.ConsumeBool() ? 1 : 0;
    transfers_.emplace_back().start(call, kind, index, std::vector<std::byte>(pick_size()));
  }

  void advance_clock() {
    clock_ += std::chrono::milliseconds(20);
    const int event = input_.ConsumeIntegralInRange(0, 31);
    if (event == 30) server_.session.shut_down();
    if (event == 31) server_.session.end();  // As `call::close_connection` does.
    if (client_.consume_expired_timer()) client_.calls.on_timer();
    if (server_.consume_expired_timer()) server_.session.on_timer();
  }

  FuzzedDataProvider& input_;
  time_point clock_{std::chrono::hours(1)};
  std::list<test_call> calls_;
  std::list<stream_write> stream_operations_;  // Of both sides.
  std::list<test_transfer> transfers_;
  std::vector<server_call*> running_;
  std::vector<server_call*> blocking_;  // Queued on a blocking handler's executor.
  remote_memory memory_{.checks_released_grants = false};
  test_link client_link_{memory_};
  test_link server_link_{memory_};
  test_server server_{clock_,
                      server_link_,
                      {.max_message_size = 300'000,
                       .max_calls_per_connection = 4,
                       .max_calls = 3,
                       .stream_grace = std::chrono::milliseconds(50)}};
  test_client client_{clock_};
  client_session& session_ = client_.attach(client_link_);
};

void run(FuzzedDataProvider& input) {
  if (input.ConsumeIntegralInRange(0, 3) == 3) {
    message value{};
    decoder().decode(input.ConsumeRemainingBytesAsString(), value);
    return;
  }
  call_pair pair(input);
  try {
    while (input.remaining_bytes() > 0) pair.step();
  } catch (const failure& cause) {
    require(cause.get_code() >= status::not_weft && cause.get_code() <= status::malformed_frame,
            "a protocol violation has an unexpected error code");
  }
}

}  // namespace
}  // namespace weft::simulation::calls

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  FuzzedDataProvider input(data, size);
  weft::simulation::calls::run(input);
  return 0;
}
