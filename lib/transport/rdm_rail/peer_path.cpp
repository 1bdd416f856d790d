#include "transport/rdm_rail/peer_path.hpp"

namespace weft::detail::rdm {
namespace {

constexpr std::size_t max_posted_sends = 16;
// On one host, psm3 completes a short send at once, and spins inside `fi_send` while the peer's queue is full.
constexpr std::uint8_t max_sends_to_silent_peer = 32;
// A probe is lost if it uses a connection that the peer's provider has just closed.
constexpr auto probe_interval = std::chrono::milliseconds(100);

}  // namespace

peer_path::peer_path(rail_endpoint& endpoint, owner& path_owner)
    : endpoint_(endpoint),
      ep_(endpoint.get_ep()),
      owner_(path_owner),
      token_(endpoint.add_member(*this)),
      retry_timer_(ep_.get_engine(), [this] { process_send_queue(); }),
      probe_timer_(ep_.get_engine(), [this] { start_probing(); }) {}

void peer_path::set_peer(location address, rail_token token) {
  peer_ = std::move(address);
  peer_token_ = token;
  // Once the route holds the address, closing another rail no longer closes the provider's connection.
  route_.emplace(ep_.get_address_vector(), peer_).get_fabric_address();
  ep_.get_completion_queue().expect_traffic();
}

void peer_path::start_probing() {
  is_probing_ = true;
  probe_timer_.expire_after(probe_interval);
  if (posted_count_ == 0) send_probe(trailer::type::probe);
}

void peer_path::send_probe(trailer::type kind) {
  if (!backlog_.empty()) return;
  packet_ptr empty = allocate(0);
  empty->size = 0;
  send(std::move(empty), kind);
}

void peer_path::on_probe(trailer::type kind) {
  if (kind == trailer::type::probe) {
    has_been_probed_ = true;
    if (route_ && !is_delivering_) send_probe(trailer::type::probe_reply);
  } else if (std::exchange(is_probing_, false)) {
    probe_timer_.cancel();
    owner_.on_connected();
  } else {
    return;
  }
  ep_.on_connection();
}

packet_ptr peer_path::allocate(std::size_t size) {
  size += trailer::size;
  if (ep_.get_packet_pool().is_registered() && is_sending_) {
    if (packet_ptr slot = ep_.get_packet_pool().try_acquire(size)) return slot;
  }
  return packet_ptr::allocate_on_heap(size);
}

void peer_path::send(packet_ptr outgoing, trailer::type kind) {
  if (!is_sending_) return;
  const trailer message_trailer{peer_token_, next_sequence_, kind};
  if (!message_trailer.is_probe()) ++next_sequence_;
  message_trailer.write_after(*outgoing);
  if (is_divertible_) {
    received_since_send_ = 0;
    owner_.on_queued();
  }
  if (backlog_.empty() && post(outgoing)) return;
  backlog_.push_back(std::move(outgoing));
  ++backlog_size_;
}

void peer_path::process_send_queue() {
  for (; !backlog_.empty(); --backlog_size_) {
    packet_ptr next = backlog_.pop_front();
    if (!post(next)) return backlog_.push_front(std::move(next));
  }
}

void peer_path::begin_diversion() {
  if (std::exchange(is_diverted_, true)) return;
  packet_list copies;
  posted_.for_each([&](const packet& posted) {
    packet_ptr copy = packet_ptr::allocate_on_heap(posted.size + trailer::size);
    std::copy_n(posted.data, posted.size + trailer::size, copy->data);
    copy->size = posted.size;
    copies.push_front(std::move(copy));
  });
  for (; !copies.empty(); ++backlog_size_) backlog_.push_front(copies.pop_front());
  endpoint_.orphan_sends(posted_);
  posted_count_ = 0;
}

packet_ptr peer_path::take_diverted() noexcept {
  if (backlog_.empty()) return {};
  --backlog_size_;
  return backlog_.pop_front();
}

void peer_path::end_diversion() {
  is_diverted_ = false;
  sent_since_receive_ = 0;
  process_send_queue();
}

void peer_path::on_peer_activity(const trailer& message_trailer) {
  if (std::exchange(sent_since_receive_, 0) == max_sends_to_silent_peer) process_send_queue();
  if (!message_trailer.is_probe() && ++received_since_send_ >= max_sends_to_silent_peer / 2)
    send_probe(trailer::type::probe_reply);
}

// Takes ownership of `outgoing` and returns true, unless it must be retried. Posts to a dead peer are rejected
// indefinitely; the bootstrap connection detects that case.
bool peer_path::post(packet_ptr& outgoing) {
  if (!is_sending_ || is_diverted_ || sent_since_receive_ == max_sends_to_silent_peer) return false;
  if (posted_count_ > 0 && (posted_count_ == max_posted_sends || !endpoint_.has_free_send_slot())) return false;
  long result = -FI_EAGAIN;
  try {
    ep_.make_postable(outgoing, trailer::size);
    outgoing->handler = this;
    if (route_->has_been_reached() || owner_.is_peer_connected()) {
      result = route_->try_post([&](fi_addr_t peer) {
        return fi_send(&ep_.native_handle(), outgoing->data, outgoing->size + trailer::size, outgoing->descriptor, peer,
                       static_cast<completion_context*>(outgoing.get()));
      });
    }
  } catch (const failure&) {  // NOLINT(bugprone-empty-catch): slot exhaustion is transient, so retry
  }
  ep_.get_completion_queue().wake();
  if (result != 0 && result != -FI_EAGAIN && !trailer::read_after(*outgoing).is_probe()) {
    // Treated as posted, because the provider may have retained the buffer despite the error.
    is_sending_ = false;
    ep_.get_engine().defer(failure_task_);
  } else if (result != 0) {
    if (!retry_timer_.is_set()) retry_timer_.expire_after(retry_delay_ = next_retry_delay(retry_delay_));
    return false;
  }
  retry_delay_ = {};
  if (is_divertible_ && !trailer::read_after(*outgoing).is_probe()) ++sent_since_receive_;
  if (posted_count_++ > 0) endpoint_.acquire_send_slot();
  posted_.push_back(std::move(outgoing));
  return true;
}

void peer_path::on_completion(completion_context& context, const completion& entry) {
  const trailer message_trailer = trailer::read_after(*packet_list::remove(static_cast<packet&>(context)));
  if (--posted_count_ > 0) endpoint_.release_send_slot();
  if (entry.result != status::ok) route_->on_failure();
  if (!backlog_.empty()) process_send_queue();
  if (message_trailer.is_probe()) return;
  entry.result == status::ok ? owner_.on_sent(message_trailer.kind) : owner_.on_failure({status::eof, {}});
}

void peer_path::on_message(packet& incoming, const trailer& message_trailer, bool may_retain) {
  try {
    if (is_divertible_) on_peer_activity(message_trailer);
    if (message_trailer.is_probe()) return on_probe(message_trailer.kind);
    if (is_divertible_ && resequencer_.is_duplicate(message_trailer)) return;
    if (!is_delivering_ || !resequencer_.try_accept(message_trailer))
      return resequencer_.buffer_message(incoming, message_trailer);
    owner_.on_message(incoming, message_trailer.kind, may_retain);
  } catch (const failure& cause) {
    return owner_.on_failure(cause);
  } catch (const std::bad_alloc&) {
    return owner_.on_failure({status::no_memory, "cannot allocate a packet"});
  }
  if (resequencer_.has_buffered()) resume_delivery();
}

void peer_path::resume_delivery() {
  is_delivering_ = true;
  try {
    while (const auto next = resequencer_.pop_next()) owner_.on_message(*next->bytes, next->kind, true);
  } catch (const failure& cause) {
    owner_.on_failure(cause);
  } catch (const std::bad_alloc&) {
    owner_.on_failure({status::no_memory, "cannot allocate a packet"});
  }
}

void peer_path::stop_sending() noexcept {
  is_sending_ = is_probing_ = false;
  retry_timer_.cancel();
  probe_timer_.cancel();
  failure_task_.cancel();
  backlog_.clear();
  backlog_size_ = 0;
}

void peer_path::close() noexcept {
  if (token_ == rail_token::none) return;
  stop_sending();
  resequencer_.clear();
  route_.reset();
  endpoint_.remove_member(std::exchange(token_, rail_token::none));
  endpoint_.orphan_sends(posted_);
}

}  // namespace weft::detail::rdm
