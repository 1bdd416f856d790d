#include "rpc/protocol/client_session.hpp"

#include "base/text.hpp"
#include "rpc/protocol/caller.hpp"

namespace weft::detail::calls {
namespace {

// A server whose handlers merely take longer than this is avoided for only one round trip, until its `pong`.
constexpr duration stall_timeout = std::chrono::milliseconds(10);

}  // namespace

client_session::client_session(caller& owner, link& connection_link, replica& target, std::size_t transport_rank)
    : owner_(owner), link_(connection_link), replica_(&target), transport_rank_(transport_rank) {
  frame_header hello(frame_type::hello);
  hello.add_version();
  hello.out(static_cast<std::uint32_t>(owner.get_options().max_message_size),
            owner.get_host().now().time_since_epoch().count());
  link_.send(hello);
}

void client_session::process_send_queue() {
  if (state_ == state::ended) return;
  if (!sender::is_linked()) send_queue_.schedule(*this);
  send_queue_.process_send_queue();
  if (state_ == state::closing && free_slots_.size() == slots_.size()) end(status::unavailable);
}

// True for a request above `max_message_size_`, so that `send_call` rejects it.
bool client_session::has_capacity_for(const client_call& call) const noexcept {
  return !call.is_long() || fragmented_request_bytes_ + call.size() <= max_message_size_ ||
         call.size() > max_message_size_;
}

client_call* client_session::get_next_call(const list<client_call, client_call>& short_calls,
                                           const list<client_call, client_call>& long_calls) const noexcept {
  client_call* const next = long_calls.front();
  return next && has_capacity_for(*next) ? next : short_calls.front();
}

client_call* client_session::get_next_call() const noexcept {
  if (!has_free_slot() || is_stalled()) return nullptr;
  if (client_call* const moved = get_next_call(moved_calls_[0], moved_calls_[1])) return moved;
  return get_next_call(owner_.get_short_calls(), owner_.get_long_calls());
}

void client_session::add_call(client_call& call) {
  moved_calls_[call.is_long() ? 1 : 0].push_back(call);
  process_send_queue();
}

void client_session::release_moved_calls() {
  for (auto& calls : moved_calls_) owner_.reclaim_calls(calls);
}

void client_session::send_next() {
  if (std::exchange(is_ping_pending_, false)) {
    link_.send_fields(frame_type::ping);
  } else if (client_call* const call = get_next_call()) {
    call->list_hook<client_call>::unlink();
    const bool needs_time = call->get_deadline() != never || owner_.get_balancer().get_sessions().size() > 1;
    send_call(*call, needs_time ? owner_.get_host().now() : never);
  }
  send_queue_.schedule(*this);
}

void client_session::send_call(client_call& call, time_point now) {
  const bool has_deadline = call.get_deadline() != never;
  if (call.size() > max_message_size_) return reject_long_request(call);
  if (has_deadline && now >= call.get_deadline()) return call.on_timeout();
  if (free_slots_.empty() && !try_add_slot()) return call.abort(status::no_memory);
  const std::uint32_t slot = free_slots_.back();
  free_slots_.pop_back();
  WEFT_ASSERT(!slots_[slot].call);
  slots_[slot] = {&call, never};
  if (owner_.get_balancer().get_sessions().size() > 1) {
    slots_[slot].send_time = now;
    silence_start_ = std::min(silence_start_, now);
  }
  if (call.is_long()) fragmented_request_bytes_ += call.size();
  call.send_first_frame(*this, slot, now, has_deadline && std::exchange(has_new_clock_, false));
}

void client_session::reject_long_request(client_call& call) {
  owner_.set_error_text(format_text("request size {} exceeds the server's max_message_size of {}", call.size(),
                                    format_byte_count(max_message_size_)));
  call.abort(status::message_size);
}

bool client_session::try_add_slot() noexcept try {
  if (slots_.size() == slots_.capacity()) slots_.reserve(2 * slots_.size() + 1);
  free_slots_.reserve(slots_.capacity());  // Keeps `free_slot` from allocating.
  free_slots_.push_back(static_cast<std::uint32_t>(slots_.size()));
  slots_.emplace_back();
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

void client_session::on_budget_freed() noexcept {
  for (const call_slot& slot : slots_) {
    if (slot.call && slot.call->has_reader()) slot.call->reschedule();
  }
}

void client_session::free_slot(std::uint32_t slot) noexcept {
  WEFT_ASSERT(slots_[slot].call && free_slots_.size() < free_slots_.capacity());
  const client_call& call = *std::exchange(slots_[slot].call, nullptr);
  if (call.is_long()) fragmented_request_bytes_ -= call.size();
  free_slots_.push_back(slot);
}

void client_session::on_frame(message_bytes&& frame) {
  if (state_ == state::ended) return;
  frame_reader in({frame.get(), frame.get_deleter().size});
  if (state_ == state::handshaking) return on_welcome(in);
  const auto type = in.read<frame_type>();
  if (silence_start_ != never) on_responsive();
  if (type == frame_type::pong) return;
  if (type == frame_type::closing || type == frame_type::closed) {
    retire("the server is shutting down");
    return type == frame_type::closed ? end(status::unavailable) : void();
  }
  const auto index = in.read<std::uint32_t>();
  if (index >= slots_.size() || !slots_[index].call) throw_protocol_violation("slot {} has no call", index);
  call_slot& slot = slots_[index];
  if (slot.send_time != never && (type == frame_type::reply || type == frame_type::opened))
    record_latency(slot, type, in);
  type == frame_type::reply ? slot.call->on_reply(in, frame) : slot.call->on_frame(type, in, frame);
}

void client_session::record_latency(call_slot& slot, frame_type type, frame_reader in) {
  const time_point now = owner_.get_host().now();
  const duration sample = now - std::exchange(slot.send_time, never);
  const bool is_refusal = type == frame_type::reply && in.read<outcome>() == outcome::overloaded;
  is_refusal ? latency_.add_refusal(sample) : latency_.add_sample(sample, now);
}

bool client_session::detect_stall(time_point now) {
  if (is_stalled() || silence_start_ == never || now - silence_start_ < stall_timeout) return false;
  stall_time_ = now;
  is_ping_pending_ = true;
  owner_.get_balancer().update_order();
  release_moved_calls();
  process_send_queue();
  return true;
}

void client_session::on_responsive() {
  silence_start_ = never;
  if (std::exchange(stall_time_, never) != never) owner_.on_stall_ended();
}

void client_session::on_welcome(frame_reader& in) {
  in.expect_version(frame_type::welcome);
  max_call_count_ = in.read<std::uint32_t>();
  max_message_size_ = in.read<std::uint32_t>();
  server_id_ = in.read<server_id>();
  if (server_id_ == server_id::unknown) throw_protocol_violation("the server's identifier is zero");
  if (!is_nonzero_up_to(max_call_count_, max_slot_count) || max_message_size_ < min_message_limit) {
    throw_protocol_violation("call limit {} or message size limit {} is out of range", max_call_count_,
                             max_message_size_);
  }
  large_value_budget_.set_limit(max_message_size_);
  state_ = state::ready;
  owner_.on_welcome(*this);
}

void client_session::retire(const std::string& reason) {
  if (is_ready()) owner_.withdraw_session(*this, status::unavailable, reason);
}

replica& client_session::stop_accepting_calls() {
  state_ = state::closing;
  release_moved_calls();
  return *std::exchange(replica_, nullptr);
}

void client_session::end(status reason) {
  if (std::exchange(state_, state::ended) == state::ended) return;
  for_each_call([&](client_call& call) { call.on_lost(reason); });
  link_.close();
}

}  // namespace weft::detail::calls
