#include "application.hpp"

#include <algorithm>

namespace weft::simulation {
namespace {

constexpr std::size_t word_size = sizeof(std::uint64_t);
constexpr std::size_t exposed_words = 20'000;

}  // namespace

simulated_application::simulated_application(simulator& event_loop, node& local_node, workload config)
    : accesses_left(config.accesses),
      memory(exposed_words),
      grant(local_node.expose(std::as_writable_bytes(std::span(memory)))),
      simulator_(event_loop),
      node_(local_node),
      workload_(config) {
  node_.on_complete = [this](operation& op) { on_complete(op); };
  node_.on_notification = [this](std::uint64_t value) { on_notification(value); };
  node_.notification_limit = 1 + simulator_.random_below(4);
}

void simulated_application::start(simulated_application& peer) {
  peer_ = &peer;
  for (std::size_t index = 0; index < workload_.concurrent_sends; ++index)
    schedule_action(&simulated_application::send_next);
  for (std::size_t index = 0; index < workload_.concurrent_receives; ++index)
    schedule_action(&simulated_application::receive_next);
  schedule_action(&simulated_application::access_next);
}

void simulated_application::schedule_action(void (simulated_application::*action)()) {
  simulator_.schedule_after(simulator_.random_duration(workload_.max_delay), [this, action] {
    if (!closed) (this->*action)();
  });
}

// Creates an operation whose buffers are random slices of `storage`, and may schedule its cancellation.
template <class Op>
Op& simulated_application::create_operation(std::string storage, std::function<void(Op&, std::string&)> continuation) {
  const auto op = std::make_shared<Op>();
  op->id = operation_id{++last_id_};
  pending_operation& entry = pending_[op.get()];
  entry.op = op;
  entry.storage = std::move(storage);
  entry.continuation = [continuation](pending_operation& finished) {
    continuation(static_cast<Op&>(*finished.op), finished.storage);
  };
  if constexpr (std::is_base_of_v<transfer, Op> && !std::is_same_v<Op, atomic_transfer>) {
    segment remaining = std::as_writable_bytes(std::span(entry.storage));
    for (std::size_t split_count = simulator_.one_in(3) ? simulator_.random_log_uniform(12) : 0; split_count > 0;
         --split_count) {
      entry.slices.push_back(remaining.first(simulator_.random_log_uniform(remaining.size())));
      remaining = remaining.subspan(entry.slices.back().size());
    }
    entry.slices.push_back(remaining);
    op->buffers = entry.slices;
    op->size = entry.storage.size();
  }
  if (std::is_same_v<Op, transfer> && simulator_.one_in(3)) {
    op->id = operation_id::none;  // A send without a cancellation slot.
  } else if ((workload_.cancels_receives || !std::is_same_v<Op, receive_operation>) &&
             simulator_.one_in(workload_.cancels_one_in)) {
    simulator_.schedule_after(simulator_.random_duration(20ms), [this, id = op->id, key = op.get()] {
      const auto found = pending_.find(key);
      const bool is_pending = found != pending_.end() && key->id == id && !found->second.completed;
      if (is_pending) found->second.cancelled_at = std::min(found->second.cancelled_at, simulator_.now());
      node_.protocol.cancel(id, is_pending ? key : nullptr);
    });
  }
  return *op;
}

void simulated_application::on_complete(operation& op) {
  pending_operation& entry = pending_.at(&op);
  require(!std::exchange(entry.completed, true), "an operation completes once");
  require(!node_.references_memory(std::as_writable_bytes(std::span(entry.storage))),
          "a completed operation's buffers are free");
  require(simulator_.now() - 100ms <= entry.cancelled_at, "a cancelled operation ends within 100 ms");
  simulator_.schedule_after(simulator_.random_duration(workload_.max_delay), [this, &op] {
    pending_operation& finished = pending_.at(&op);
    finished.continuation(finished);
    pending_.erase(&op);
  });
}

void simulated_application::send_next() {
  if (sends.size() < workload_.sends) {
    const std::size_t size = simulator_.random_size(workload_.max_message_size);
    send_record& record = sends.emplace_back(simulator_.random_bytes(size));
    return node_.protocol.send(
        create_operation<transfer>(record.bytes, [this, &record](transfer& op, std::string& /*storage*/) {
          record.result = op.result;
          if (op.result == status::ok) record.bytes.resize(op.transferred);
          schedule_action(&simulated_application::send_next);
        }));
  }
  if (std::exchange(shutting_down_, true)) return;
  node_.protocol.shutdown(&create_operation<operation>({}, [this](operation& op, std::string& /*storage*/) {
    shutdown_result = op.result;
    close_if_done();
  }));
}

void simulated_application::receive_next() {
  const negotiated_parameters& parameters = node_.protocol.get_parameters();
  require(node_.protocol.available() <= parameters.local.window + peer_->workload_.max_message_size,
          "unread bytes are bounded");

  auto mode = parameters.kind == framing::bytes
                  ? receive_operation::receive_mode::fill_buffers
                  : static_cast<receive_operation::receive_mode>(simulator_.random_below(3));
  const std::size_t max_size = peer_->workload_.max_message_size;
  const std::size_t capacity = simulator_.one_in(4) ? 1 + simulator_.random_log_uniform(max_size) : max_size + 1;
  auto& op = create_operation<receive_operation>(
      std::string(mode == receive_operation::receive_mode::fill_buffers ? capacity : 0, '?'),
      [this](receive_operation& finished, std::string& storage) { on_received(finished, storage); });
  op.mode = mode;
  node_.protocol.receive(op);
}

void simulated_application::on_received(receive_operation& op, const std::string& storage) {
  node_.protocol.take_result(op);
  if (op.result == status::ok && op.mode != receive_operation::receive_mode::next_size) {
    require(std::exchange(last_received_, op.id) < op.id, "receives match in order");
  }
  if (op.result == status::ok && op.mode == receive_operation::receive_mode::owned_message) {
    received.emplace_back(to_text({op.bytes.get(), op.transferred}));
  } else if (op.result == status::ok && op.mode == receive_operation::receive_mode::fill_buffers) {
    received.push_back(storage.substr(0, op.transferred));
  } else if (op.result != status::ok && op.result != status::aborted && op.result != status::message_size) {
    receive_end_status = op.result;
    return close_if_done();
  }
  schedule_action(&simulated_application::receive_next);
}

void simulated_application::set_target(remote_transfer& op, transfer::opcode kind, std::size_t offset) const {
  op.kind = kind;
  op.target = {.grant = peer_->grant, .size = exposed_words * word_size, .rights = remote_access::read_write};
  op.offset = offset;
  if (kind == transfer::opcode::fetch_add || !simulator_.one_in(5)) return;
  op.target.base = {node::raw_base_address, std::to_underlying(std::exchange(op.target.grant, grant_id::none))};
}

void simulated_application::access_next() {
  if (accesses_left == 0) return close_if_done();
  --accesses_left;
  simulator_.one_in(2) ? start_fetch_add() : put_and_check();
}

bool simulated_application::should_continue(status result) {
  require(result != status::access_denied || peer_->revoking, "only a revoked grant is refused");
  if (result != status::ok) schedule_action(&simulated_application::access_next);
  return result == status::ok && !closed;
}

void simulated_application::put_and_check() {
  const std::size_t size = simulator_.random_size((exposed_words - 1) * word_size);
  const std::size_t offset = word_size + simulator_.random_below((exposed_words - 1) * word_size - size + 1);
  auto& put = create_operation<remote_transfer>(
      simulator_.random_bytes(size), [=, this](remote_transfer& op, std::string& data) {
        if (op.result == status::ok) node_.puts_succeeded.insert(node_.puts_completed);
        if (op.result == status::ok && op.notification) notified_puts.insert(*op.notification);
        ++node_.puts_completed;
        if (!should_continue(op.result)) return;
        require(to_text(std::as_bytes(std::span(peer_->memory))).substr(offset, size) == data,
                "a completed put's data is in the target memory");
        auto& get = create_operation<remote_transfer>(std::string(size, '?'),
                                                      [data, this](remote_transfer& finished, std::string& read_data) {
                                                        if (!should_continue(finished.result)) return;
                                                        require(read_data == data, "a get reads what was put");
                                                        schedule_action(&simulated_application::access_next);
                                                      });
        set_target(get, transfer::opcode::get, offset);
        if (simulator_.one_in(2)) scatter_at_random(get);
        node_.protocol.access(get);
      });
  set_target(put, transfer::opcode::put, offset);
  std::tie(put_id_, put_offset_, put_data_) = std::tie(put.id, offset, pending_.at(&put).storage);
  if (put.target.grant != grant_id::none && simulator_.one_in(2)) put.notification = std::to_underlying(put.id);
  if (simulator_.one_in(2)) scatter_at_random(put);
  node_.protocol.access(put);
  if (simulator_.one_in(3)) fence_after(put);
}

void simulated_application::on_notification(std::uint64_t value) {
  require(received_notifications.empty() || *received_notifications.rbegin() < value,
          "notifications arrive once, in order");
  received_notifications.insert(value);
  // A later put may have overwritten the data.
  require(operation_id{value} != peer_->put_id_ ||
              to_text(std::as_bytes(std::span(memory))).substr(peer_->put_offset_).starts_with(peer_->put_data_),
          "a notified put's data is in the target memory");
  simulator_.schedule_after(simulator_.random_duration(5ms), [this] { node_.read_notifications(grant); });
}

// Splits the transfer into shuffled extents that map the same bytes to the same offsets.
void simulated_application::scatter_at_random(remote_transfer& op) {
  std::vector<extent> extents;
  const std::size_t max_extent_size = 1 + op.size / 2000 + simulator_.random_log_uniform(op.size);
  for (std::size_t local_offset = 0; local_offset < op.size; local_offset += extents.back().size) {
    extents.push_back({local_offset, op.offset + local_offset,
                       std::min(op.size - local_offset, simulator_.random_below(max_extent_size + 1))});
  }
  for (extent& element : extents) std::swap(element, extents[simulator_.random_below(extents.size())]);
  pending_operation& entry = pending_.at(&op);
  op.buffers = entry.slices = {std::as_writable_bytes(std::span(entry.storage))};
  op.offset = 0;
  plan_extents(op, extents);
}

void simulated_application::fence_after(remote_transfer& put) {
  auto& fence = create_operation<remote_transfer>(
      {}, [this, key = &put, id = put.id](remote_transfer& op, std::string& /*storage*/) {
        const auto found = pending_.find(key);
        require(op.result != status::ok || found == pending_.end() || key->id != id || found->second.completed,
                "a fence ends after the accesses before it");
      });
  fence.kind = transfer::opcode::fence;
  node_.protocol.access(fence);
}

void simulated_application::start_fetch_add() {
  auto& op = create_operation<atomic_transfer>({}, [this](atomic_transfer& finished, std::string& /*storage*/) {
    if (!should_continue(finished.result)) return;
    const std::uint64_t previous_value = finished.words[atomic_transfer::previous];
    require(previous_value >= adds_confirmed++ && previous_value < adds_started, "an atomic is applied once");
    schedule_action(&simulated_application::access_next);
  });
  op.words[atomic_transfer::operand] = 1;
  set_target(op, transfer::opcode::fetch_add, 0);
  ++adds_started;
  node_.protocol.access(op);
}

void simulated_application::revoke() {
  if (node_.ended || revoking) return;
  revoking = true;
  node_.revoke(grant);
}

void simulated_application::drop() {
  if (node_.ended) return;
  revoking = true;
  node_.drop(grant);
}

void simulated_application::close_if_done() {
  if (receive_end_status && shutdown_result && accesses_left == 0) {
    const bool sends_done =
        std::ranges::all_of(sends, [](const send_record& element) { return element.result.has_value(); });
    sends_done ? close() : simulator_.schedule_after(1ms, [this] { close_if_done(); });
  }
}

void simulated_application::close() {
  closed = true;
  record_cancellation();
  node_.protocol.close();
}

void simulated_application::cancel_all() {
  record_cancellation();
  node_.protocol.cancel_all();
}

void simulated_application::record_cancellation() {
  for (auto& [op, entry] : pending_) entry.cancelled_at = std::min(entry.cancelled_at, simulator_.now());
}

}  // namespace weft::simulation
