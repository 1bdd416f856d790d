#include "pubsub/subscriber_link.hpp"

#include "ofi/resources.hpp"
#include "pubsub/dispatcher.hpp"
#include "transport/msg/listener.hpp"

namespace weft::detail::pubsub {

subscriber_link::subscriber_link(engine& owner_engine, const protocol::negotiated_parameters& parameters,
                                 std::shared_ptr<dispatcher> owner)
    : message_link(owner_engine, parameters),
      outbound_session(owner->routes, owner->options),
      dispatcher_(std::move(owner)),
      timer_(owner_engine, [this] { on_timeout(); }),
      stall_timer_(owner_engine, [this] { on_stall_check(); }) {
  pending_flush.link = this;
}

void subscriber_link::on_established() {
  message_link::on_established();
  if (find_pool_exchange()) shared_pools_ = &owner_engine_.use_service<pool_table>();
  timer_.expire_after(std::max<clock::duration>(get_session().get_parameters().local.peer_timeout, handshake_timeout));
  dispatcher_->add_link(*this);
}

bool subscriber_link::try_admit() {
  if (dispatcher_->admitted_count >= dispatcher_->options.max_subscribers) return false;
  ++dispatcher_->admitted_count;
  is_counted_as_admitted_ = true;
  if (state_ == link_state::open) timer_.cancel();
  return true;
}

void subscriber_link::on_message(shared_bytes /*owner*/, const_segment message) {
  const bool was_refused = is_refused();
  on_frame(message);
  if (is_refused() && !was_refused) ++dispatcher_->totals.refused_subscriber_count;
}

bool subscriber_link::try_send_directly(std::uint64_t topic, std::span<const segment> buffers, std::size_t size) {
  if (!is_writable() || !can_bypass_queue(size)) return false;
  try {
    outgoing_.begin_frame({frame_type::batch}, record_header{static_cast<std::uint32_t>(size), topic});
    for (const segment buffer : buffers) outgoing_.append(buffer);
  } catch (const std::bad_alloc&) {
    outgoing_.clear();
    return false;
  }
  if (!try_send_outgoing()) return false;
  record_frame(single_header_size + size);
  return true;
}

// Filling the queue of a saturated channel gains nothing, and costs a copy through memory that is not in the CPU's
// cache. A long payload is always copied, so one copy may overlap the previous transfer.
bool subscriber_link::should_wait_for_channel(std::size_t size) {
  constexpr std::chrono::milliseconds stall_timeout{10};
  if (!is_blocking() || is_writable() || (size > max_inline_size && !has_unsent()) ||
      sent_cost_at_stall_ == get_sent_cost())
    return false;
  if (!stall_timer_.is_set()) {
    sent_cost_at_check_ = get_sent_cost();
    stall_timer_.expire_after(stall_timeout);
  }
  return true;
}

void subscriber_link::on_stall_check() noexcept {
  sent_cost_at_stall_ = sent_cost_at_check_;
  schedule_processing();
}

void subscriber_link::flush_queue() noexcept {
  flush();
  update_counts();
}

pool_lookup subscriber_link::export_lease(const queue_entry& entry) {
  shm::pool_exchange* const rail_pools = exporter_ ? nullptr : find_pool_exchange();
  if (rail_pools && can_map(entry.bytes) && ofi::has_spare_descriptors()) {
    try {
      exporter_ =
          lease_exporter::create(owner_engine_, *rail_pools, get_info().remote, [this] { schedule_processing(); });
    } catch (const failure& cause) {
      shared_pools_ = nullptr;
      owner_engine_.log(log_level::info,
                        format_text("leases are copied for {}: {}", get_info().remote.to_string(), cause.what()));
    }
  }
  const pool_lookup lookup = exporter_ ? exporter_->export_lease(entry.owner, entry.bytes) : pool_lookup();
  if (lookup.reference) mapped_bytes_ += entry.bytes.size();
  return lookup;
}

void subscriber_link::release_lease(std::uint64_t id) {
  if (!exporter_) throw_malformed("lease {} is released, but none has been mapped", id);
  exporter_->release(id);
}

void subscriber_link::begin_shutdown() noexcept {
  begin_drain(true);
  start_linger(link_state::shutting_down);
}

void subscriber_link::begin_close() noexcept {
  begin_drain(false);
  start_linger(link_state::closing);
}

void subscriber_link::start_linger(link_state next) noexcept {
  state_ = next;
  timer_.expire_after(get_linger({.linger = dispatcher_->options.linger}));
  // Now, because a process that closes its publisher may not run the event loop again.
  flush_queue();
  schedule_processing();
}

void subscriber_link::on_timeout() {
  has_linger_expired_ = true;
  if (state_ == link_state::shutting_down && is_admitted()) return schedule_processing();
  close();
}

void subscriber_link::on_progress() {
  const bool is_flushed = is_writable() && !has_unsent();
  if (is_flushed && (is_refused() || state_ == link_state::closing)) close();
  update_counts();
  dispatcher_->advance();
}

void subscriber_link::on_lost(status cause, const std::string& /*reason*/) {
  const bool is_orderly = cause == status::eof || cause == status::aborted;
  // After an orderly end of the stream, the subscriber's application may still receive the leases.
  if (exporter_) std::exchange(exporter_, nullptr)->detach(state_ == link_state::open || !is_orderly);
  if (std::exchange(is_counted_as_admitted_, false)) {
    --dispatcher_->admitted_count;
    if (!is_orderly) dispatcher_->on_subscriber_lost(*this);
  }
  dispatcher_->totals.dropped_count += get_dropped_count();
  state_ = link_state::lost;
  stop();
  timer_.cancel();
  stall_timer_.cancel();
  pending_flush.unlink();
  list_hook<subscriber_link>::unlink();
}

void subscriber_link::update_counts() noexcept {
  if (const bool is_subscribed = get_range_count() > 0;
      std::exchange(is_counted_as_subscribed_, is_subscribed) != is_subscribed)
    is_subscribed ? ++dispatcher_->subscribed_count : --dispatcher_->subscribed_count;
  // The event loop keeps running for publications that must not be lost.
  const bool has_work = state_ != link_state::lost && (is_blocking() || state_ == link_state::closing) &&
                        (has_unsent() || !is_writable());
  if (std::exchange(is_counted_as_work_, has_work) != has_work)
    has_work ? owner_engine_.work_started() : owner_engine_.work_finished();
}

subscription_stats subscriber_link::get_subscription_stats() const {
  subscription_stats stats{.remote_address = get_info().remote.to_string(),
                           .peer_identity = get_info().peer_identity,
                           .range_count = get_range_count(),
                           .backlog_bytes = get_queued_bytes(),
                           .dropped_count = get_dropped_count(),
                           .mapped_count = exporter_ ? exporter_->get_held_count() : 0,
                           .traffic = get_stats()};
  stats.traffic.bytes_zero_copy += mapped_bytes_;
  return stats;
}

}  // namespace weft::detail::pubsub
