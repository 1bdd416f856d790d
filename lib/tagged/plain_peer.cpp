#include "tagged/plain_peer.hpp"

#include <rdma/fi_tagged.h>

#include "base/format.hpp"
#include "memory/ticket.hpp"

namespace weft::detail::tagged {

plain_peer::plain_peer(endpoint& parent, rdm::rdm_ep& ep, peer_handle handle)
    : peer_entry(std::move(handle)),
      parent_(parent),
      ep_(ep),
      route_(ep.get_address_vector(), identity->address),
      transfers_(ep, *this,
                 {.depth = 64,
                  .mode = parent.get_options().zero_copy ? buffer_mode::borrowed : buffer_mode::copied,
                  .is_connected = false}),
      retry_timer_(ep.get_engine(), [this] { retry_posts(); }) {
  transfers_.open(*this);
}

plain_peer::~plain_peer() {
  list<operation> unfinished;
  transfers_.abandon(unfinished);
  while (operation* op = unfinished.front()) parent_.complete(static_cast<transfer&>(*op), status::aborted);
}

void plain_peer::complete(transfer& op, status result) {
  parent_.complete(op, result);
  parent_.schedule_removal(*this);
}

void plain_peer::submit(transfer& op) {
  try {
    if (op.kind == transfer::opcode::fence) throw failure(status::not_supported, "a flush needs introductions");
    if (op.kind == transfer::opcode::send) {
      ep_.check_tag(static_cast<tagged_transfer&>(op).tag);
      if (try_inject(static_cast<tagged_transfer&>(op))) return;
    } else {
      const auto& access = static_cast<remote_transfer&>(op);
      op.remote = {access.target.base.address + access.target.offset + access.offset, access.target.base.key};
    }
  } catch (const failure& cause) {
    parent_.report(cause.what());
    return complete(op, cause.get_code());
  }
  transfers_.push(op);
}

// An injection saves a completion and its system calls. But nothing reports when it has left the shared queue, so a
// silent peer gets only a few.
bool plain_peer::try_inject(tagged_transfer& op) {
  constexpr std::size_t max_injections = 8;
  std::array<std::byte, 256> storage;
  if (op.size > std::min(storage.size(), ep_.get_limits().inject) || injection_count_ >= max_injections ||
      !ep_.get_traits().orders_sends || !transfers_.is_empty() || !is_ready(transfers_, op)) {
    return false;
  }
  position start;
  gather(op.buffers, start, std::span(storage).first(op.size));
  const long result =
      try_post([&](fi_addr_t peer) { return fi_tinject(&ep_.native_handle(), storage.data(), op.size, peer, op.tag); });
  ep_.get_completion_queue().wake();
  if (!record_result(result)) return false;
  ++injection_count_;
  ep_.get_counters().bytes_copied += op.transferred = op.size;
  complete(op, status::ok);
  return true;
}

bool plain_peer::is_ready(const work_queue& queue, const transfer& op) {
  constexpr std::size_t max_chunks_in_flight = 16;
  if (queue.get_post_count() == 0) return !blocked_since_ || !retry_timer_.is_set();
  // If the provider keeps no order, each message is delivered before the next is posted.
  if (op.kind == transfer::opcode::send) return ep_.get_traits().orders_sends;
  return !is_divisible(op) || queue.get_post_count() < max_chunks_in_flight;
}

bool plain_peer::post(const work_queue& /*queue*/, work_request& request) {
  staging& stage = *request.staged;
  const transfer& op = *request.op;
  const bool is_send = op.kind == transfer::opcode::send;
  const bool may_access_process = is_send ? op.size > ep_.get_rdm_traits().eager_size : !is_atomic(op);
  if (may_access_process && route_.is_in_other_pid_namespace()) {
    throw failure(status::not_supported,
                  "the peer is in another pid namespace, and provider shm would access another process; set "
                  "FI_SHM_DISABLE_CMA=1 on both sides, or use introductions");
  }
  completion_context* const context = &request;
  return record_result(try_post([&](fi_addr_t peer) {
    if (!is_send) return stage.post(ep_.native_handle(), peer, op, context);
    const std::uint64_t tag = static_cast<const tagged_transfer&>(op).tag;
    const fi_msg_tagged message{
        stage.get_iovs(), stage.get_descriptors(), stage.get_iov_count(), peer, tag, 0, context, 0};
    return fi_tsendmsg(&ep_.native_handle(), &message,
                       stage.get_flags() | (ep_.get_traits().orders_sends ? 0 : FI_DELIVERY_COMPLETE));
  }));
}

bool plain_peer::may_wait(const work_queue& /*queue*/, const transfer& /*op*/, const failure& cause) {
  parent_.report(cause.what());
  return false;
}

// Any error counts as an absent peer: an unreachable network, for example, may come up.
bool plain_peer::record_result(long result) {
  if (result != 0) {
    schedule_retry();
    return false;
  }
  if (std::exchange(blocked_since_, std::nullopt)) ep_.on_connection();
  has_warned_ = false;
  retry_delay_ = {};
  return true;
}

void plain_peer::schedule_retry() {
  if (!blocked_since_) blocked_since_ = clock::now();
  if (retry_timer_.is_set()) return;
  retry_delay_ = std::clamp<clock::duration>(retry_delay_ + retry_delay_ / 2, std::chrono::microseconds(50),
                                             std::chrono::milliseconds(200));
  retry_timer_.expire_after(retry_delay_);
}

void plain_peer::retry_posts() {
  if (std::exchange(is_broken_, false)) {
    ep_.get_rdm_traits().keeps_broken_connections ? route_.reconnect() : ep_.get_completion_queue().make_progress(1);
    ep_.get_completion_queue().wake();
  }
  route_.release_if_dead();
  transfers_.post_waiting();
  if (!blocked_since_ || clock::now() - *blocked_since_ < std::chrono::seconds(3) || is_idle() ||
      std::exchange(has_warned_, true)) {
    return;
  }
  parent_.report(format_text(
      "still waiting for {} from {} on provider {}: it has not started, is not running, uses another provider, or has "
      "no route to that address",
      identity->address.to_string(), ep_.local_address().to_string(), ep_.get_provider_name()));
}

void plain_peer::on_failed(work_queue& queue, transfer& op, const completion& entry) {
  const bool is_specific_error = entry.result == status::access_denied || entry.result == status::bad_address;
  queue.fail(op, is_specific_error ? entry.result : status::connection_reset);
  route_.on_failure();
  is_broken_ = !ep_.get_rdm_traits().maps_peers;
  if (is_broken_) schedule_retry();
  transfers_.post_waiting();
}

bool plain_peer::try_cancel(transfer& op, cancel_mode mode) {
  if ((op.posted > 0 || op.in_flight_posts > 0) && mode != cancel_mode::terminal) return true;
  if (!transfers_.try_remove(op)) return false;
  complete(op, status::aborted);
  transfers_.post_waiting();
  return true;
}

bool plain_peer::try_cancel_all() {
  bool is_complete = true;
  for (const list<operation>* queue : {&transfers_.get_active(), &transfers_.get_waiting()}) {
    for (operation& queued : *queue) {
      auto& op = static_cast<transfer&>(queued);
      transfers_.try_remove(op) ? complete(op, status::aborted) : void(is_complete = false);
    }
  }
  return is_complete;
}

}  // namespace weft::detail::tagged
