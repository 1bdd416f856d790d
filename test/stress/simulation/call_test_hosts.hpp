// Hosts for both ends of the call protocol, without a channel and in virtual time. The simulation, the format tests and
// the fuzzer share them.

#pragma once

#include <cstdlib>
#include <deque>
#include <functional>
#include <list>
#include <map>

#include "memory/ticket.hpp"
#include "rpc/protocol/caller.hpp"
#include "rpc/protocol/server_session.hpp"

namespace weft::simulation::calls {

using namespace detail;
using namespace detail::calls;
using detail::calls::never;

inline void require(bool condition, const char* invariant) {
  if (!condition) throw std::logic_error(invariant);
}

inline message_bytes make_frame(std::string_view bytes) {
  message_bytes frame(static_cast<std::byte*>(allocate_node(bytes.size())), node_deleter{bytes.size()});
  std::ranges::copy(to_bytes(bytes), frame.get());
  return frame;
}

/// The grants of one connection's client, and its server's accesses in flight.
struct remote_memory {
  /// Applies the oldest access and returns it. No bytes are copied before this call.
  call_transfer& apply_oldest_access() {
    auto& op = static_cast<call_transfer&>(*accesses.pop_front());
    const auto grant = grants.find(op.target.grant);
    if (op.result == status::ok && grant == grants.end()) op.result = status::access_denied;
    while (op.result == status::ok && op.posted < op.size) {
      const auto [bytes, offset] = take_framed_segment(op);
      const segment remote_bytes = grant->second.subspan(offset, bytes.size());
      const bool is_put = op.kind == transfer::opcode::put;
      std::ranges::copy(is_put ? bytes : remote_bytes, (is_put ? remote_bytes : bytes).begin());
    }
    return op;
  }

  std::map<grant_id, segment> grants{};
  list<operation> accesses{};
  std::uint64_t grant_count = 0;
  bool can_register = true;
  bool checks_released_grants = true;  ///< Abort if an access is in flight to a grant that the server has released.
};

/// Queues up to four sent frames until `take_frame` removes them.
class test_link final : public detail::calls::link {
 public:
  explicit test_link(remote_memory& memory) noexcept : memory_(memory) {}

  std::string take_frame() {
    std::string frame = std::move(sent.front());
    sent.pop_front();
    is_writable_ = !is_closed;
    return frame;
  }

  void send(std::span<const segment> parts, std::size_t size) override {
    require(is_writable_ && size <= max_frame_size, "a frame exceeds max_frame_size, or the channel is not writable");
    std::string& frame = sent.emplace_back();
    for (const segment part : parts) frame += to_text(part);
    is_writable_ = sent.size() < 4;
  }

  void close() override {
    is_closed = true;
    is_writable_ = false;
  }

  grant_key expose(segment bytes, remote_access /*rights*/) override {
    return {memory_.grants.emplace(grant_id{++memory_.grant_count}, bytes).first->first,
            memory_.can_register ? 0 : grant_key::unregistered};
  }

  void drop_grant(grant_id grant, bool is_released) noexcept override {
    for (const operation& pending_access : memory_.accesses) {
      if (is_released && memory_.checks_released_grants &&
          static_cast<const remote_transfer&>(pending_access).target.grant == grant)
        std::abort();
    }
    if (memory_.grants.erase(grant) != 1) std::abort();
  }

  void expect_access() noexcept override {}
  void adopt_key(const attachment_entry& /*entry*/) override {}
  void remove_key(grant_id /*grant*/) noexcept override {}
  void access(remote_transfer& op) override { memory_.accesses.append(op); }
  void cancel(remote_transfer& op) override { op.result = status::aborted; }

  std::deque<std::string> sent;
  bool is_closed = false;

 private:
  remote_memory& memory_;
};

/// The common base of both hosts. It marks a completed operation by setting `is_in_progress`.
template <class Host>
class test_host : public Host {
 public:
  explicit test_host(const time_point& clock) noexcept : clock_(clock) {}

  /// Returns whether the timer has expired, and clears it if so.
  bool consume_expired_timer() noexcept {
    return expiry_time_ <= clock_ && std::exchange(expiry_time_, never) != never;
  }

  time_point now() override { return clock_; }
  void finish_operation(operation& op, status result) override {
    require(!std::exchange(op.is_in_progress, true), "an operation is completed twice");
    op.unlink();
    op.result = result;
  }

 private:
  void arm_call_timer(time_point expiry_time) override { expiry_time_ = expiry_time; }

  const time_point& clock_;
  time_point expiry_time_ = never;
};

class test_client final : public test_host<caller::host> {
 public:
  explicit test_client(const time_point& clock, const rpc::client_options& options = {.max_message_size = 100'000},
                       std::uint32_t seed = 1)
      : test_host(clock), calls(*this, options, seed) {}

  /// Adds an address, and completes its dial with `call_link`.
  client_session& attach(test_link& call_link) {
    calls.add_address({"10.0.0.1", ++address_count_}, false);
    calls.connect();
    return calls.attach(*std::exchange(dials, {}).back(), call_link);
  }

  void dial(replica& target) override { dials.push_back(&target); }
  void resolve(server_address& target) override { lookups.push_back(&target); }
  duration add_jitter(duration pause) override { return pause; }

  caller calls;
  std::vector<replica*> dials;
  std::vector<server_address*> lookups;

 private:
  std::uint16_t address_count_ = 0;
};

inline const std::map<method_kind, std::string_view> method_names{{method_kind::unary, "m"},
                                                                  {method_kind::server_stream, "s"},
                                                                  {method_kind::client_stream, "c"},
                                                                  {method_kind::bidirectional_stream, "b"}};

/// A server with the methods of `method_names`. The test runs their handlers.
class test_server final : public test_host<server_session::host> {
 public:
  test_server(const time_point& clock, detail::calls::link& call_link, const rpc::server_options& options)
      : test_host(clock), session(*this, call_link, options), max_calls_(options.max_calls) {}

  method_record* find_method(std::string_view name) override {
    const auto found = methods_.find(name);
    return found == methods_.end() ? nullptr : &found->second;
  }
  bool try_admit_call(std::size_t /*calls*/) override {
    if (calls == max_calls_) return false;
    ++calls;
    return true;
  }
  void release_call() noexcept override { --calls; }
  void dispatch(server_call& call) override { dispatched.push_back(&call); }
  void add_server_backlog(std::size_t delta) noexcept override { backlog_bytes += delta; }
  [[nodiscard]] std::size_t get_server_backlog() const noexcept override { return backlog_bytes; }
  void resume_handler(operation& resumption) override { resumption.is_in_progress = false; }
  void cancel_handler(server_call& /*call*/) override {}

  /// Dequeues the next dispatched call. Returns null if its handler must not run.
  server_call* begin_next_call() {
    server_call* const call = dispatched.front();
    dispatched.pop_front();
    return session.begin_call(*call) ? call : nullptr;
  }

  server_session session;
  std::deque<server_call*> dispatched;
  std::size_t calls = 0;
  std::size_t backlog_bytes = 0;

 private:
  static std::map<std::string_view, method_record> make_methods() {
    std::map<std::string_view, method_record> records;
    for (const auto& [kind, name] : method_names) records[name].kind = kind;
    return records;
  }

  std::map<std::string_view, method_record> methods_ = make_methods();
  std::size_t max_calls_;
};

/// A call or a stream opening, with `readable` and `writable` attached unless they are empty.
struct test_call : call_op {
  test_call() = default;
  test_call(const test_call&) = delete;
  test_call& operator=(const test_call&) = delete;
  ~test_call() { std::ignore = stream.release(); }

  void start(caller& call_client, bool opens_stream, std::string_view body, duration limit = duration::max()) {
    const method_kind kind = make_method_kind(sends_values, opens_stream);
    outgoing_request request{.bytes = encoded_bytes(method_names.at(kind)), .name_size = 1, .kind = kind};
    if (!metadata.empty()) append_metadata(request, metadata);
    request.bytes.append(body);
    if (!readable.empty()) request.attachments.push_back({readable.data(), readable.size(), remote_access::read});
    if (!writable.empty()) request.attachments.push_back({writable.data(), writable.size(), remote_access::write});
    call_client.start(*this, std::move(request), limit);
  }

  std::vector<std::byte> readable;
  std::vector<std::byte> writable;
  std::map<std::string, std::string> metadata;
  bool sends_values = false;  ///< Whether the method has a client stream. `opens_stream` gives it a server stream.
};

/// A handler's put, get or write.
struct test_transfer : call_transfer {
  void start(server_call& parent_call, opcode transfer_kind, std::size_t index, std::vector<std::byte> payload) {
    bytes = std::move(payload);
    view = bytes;
    kind = transfer_kind;
    call = parent_call.id;
    attachment_call_serial = parent_call.id.serial;
    attachment_index = index;
    if (transfer_kind == opcode::send) {
      value = encoded_bytes(to_text(bytes));
    } else {
      buffers = {&view, 1};
      size = view.size();
    }
    parent_call.start(*this);
  }

  std::vector<std::byte> bytes;
  segment view;
};

}  // namespace weft::simulation::calls
