#include "transport/msg/msg_rail.hpp"

#include <poll.h>

#include "base/format.hpp"
#include "ofi/quirks/deferred_copy.hpp"
#include "ofi/quirks/socket_write_guard.hpp"
#include "transport/rail_memory.hpp"

namespace weft::detail {
namespace {

// An idle rail holds 32 KiB of pinned memory, or 64 KiB of heap that is mostly untouched.
constexpr std::size_t idle_receive_memory = std::size_t{32} << 10U;
constexpr std::uint16_t pinned_packet_size = 8128;

constexpr std::uint8_t nic_receive_count = 4;
// An injection has no completion, so a periodic normal send verifies that the provider is not accumulating them.
constexpr std::uint32_t injections_per_send = 32;
constexpr std::size_t inject_size_limit = 256;  // In bytes. Small, so that outstanding injections hold few frames.

}  // namespace

std::uint16_t msg_rail::get_packet_size(const ofi::traits& traits) noexcept {
  return traits.pins_memory() ? pinned_packet_size : std::uint16_t{packet::default_capacity};
}

std::uint8_t msg_rail::get_initial_receive_count(const ofi::traits& traits) noexcept {
  return traits.needs_posted_receives ? nic_receive_count : 0;
}

msg_rail::msg_rail(engine& owner, const ofi::provider& provider, const fi_info& entry, std::string local_private_data,
                   std::size_t packet_size, rail_kind kind)
    : msg_ep(owner, provider, entry, std::move(local_private_data), ofi::queue_depth - max_packets_in_flight),
      receive_size_(packet_size),
      min_receives_(get_traits().needs_posted_receives || 4 * packet_size <= idle_receive_memory ? nic_receive_count
                                                                                                 : 2),
      target_receives_(min_receives_) {
  capabilities_ = {get_traits().pins_memory(), get_traits().completes_writes_early,
                   get_initial_receive_count(get_traits())};
  if (get_traits().needs_posted_receives) capabilities_.max_sends = max_packets_in_flight;
  capabilities_.sends_payloads_directly =
      kind == rail_kind::main && !is_registered_ && get_traits().ignores_failed_writes && ofi::guard_socket_writes();
  if (kind != rail_kind::main) meter_kind_ = traffic_meter::kind::auxiliary;
  if (kind != rail_kind::bulk) return;
  capabilities_.packs_extents = !is_registered_ && !get_traits().needs_posted_receives;
  capabilities_.max_sends = ofi::queue_depth;
  target_receives_ = min_receives_ = capabilities_.packs_extents ? 1 : 0;
}

void msg_rail::on_opened() {
  transmit_queue_.open(*this);
  if (!get_traits().hides_failed_injections) max_inject_size_ = std::min(get_limits().inject, inject_size_limit);
  if (min_receives_ == 0) return;
  packet_slots_ = get_packet_pool().find_packet_slots(receive_size_);
  if (max_inject_size_ == 0) send_slots_ = packet_slots_;
  quota_slot_size_ = receive_size_;
  quota_slot_count_ = min_receives_;
  get_packet_pool().increase_packet_quota(quota_slot_size_, quota_slot_count_);
  try {
    while (receive_count_ < min_receives_ && !is_broken_) {
      packet& slot = *get_packet_pool().acquire(receive_size_, packet_pool::slot_usage::packet).release();
      ++receive_count_;
      add_receive(slot);
    }
  } catch (const std::bad_alloc&) {
    throw failure(status::no_memory, format_text("cannot allocate a packet of {} bytes", receive_size_));
  }
  if (is_broken_) throw failure(status::io_error, format_text("provider {} failed to post a receive", info_.provider));
}

void msg_rail::start(rail::observer& rail_observer) {
  observer_ = &rail_observer;
  set_observer(*this);
  if (!early_packets_.empty()) return engine_.defer(ready_task_);
  if (receive_state_ == receive_state::queueing) receive_state_ = receive_state::delivering;
}

void msg_rail::stop() noexcept {
  struct null_observer final : rail::observer {
    void on_packet(rail& /*source*/, packet& /*received*/, bool /*may_retain*/) override {}
    void on_ready(rail& /*source*/) override {}
    void on_transferred(rail& /*source*/, transfer& /*op*/) override {}
    void on_lost(rail& /*source*/, status /*cause*/) override {}
    void on_closed(rail& /*source*/) override {}
  };
  static constinit null_observer no_observer;  // For the sends that are still in flight.
  observer_ = &no_observer;
  if (receive_state_ == receive_state::delivering) receive_state_ = receive_state::queueing;
  receives_posted_ = static_cast<std::uint16_t>(receive_count_);
}

void msg_rail::deliver_early_packets() {
  while (!early_packets_.empty()) deliver(early_packets_.pop_front());
  if (is_closed()) return;
  if (receive_state_ == receive_state::queueing) receive_state_ = receive_state::delivering;
  last_injection_poll_ = 0;
  observer_->on_ready(*this);
}

[[gnu::always_inline]] inline packet* msg_rail::try_allocate_receive() noexcept {
  packet* const slot = packet_slots_ ? packet_slots_->try_take_packet() : nullptr;
  return slot ? slot : try_allocate(receive_size_);
}

packet* msg_rail::try_allocate(std::size_t size) noexcept {
  try {
    return (is_registered_ ? get_packet_pool().try_acquire(size) : packet_ptr::allocate_on_heap(size)).release();
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

// Takes over the caller's reference to `slot`.
[[gnu::always_inline]] inline void msg_rail::add_receive(packet& slot) {
  slot.handler = &receive_handler_;
  // Post only the requested size, so that an oversized packet is an error regardless of the slot's capacity.
  slot.size = static_cast<std::uint32_t>(receive_size_);
  ++receives_posted_;
  if (!unposted_receives_.empty()) [[unlikely]] {
    return unposted_receives_.push_back(packet_ptr::adopt(slot));
  }
  post_receive(slot);
}

// Moves the caller's reference to `posted_`, or else to the front of `unposted_receives_` and returns false.
[[gnu::always_inline]] inline bool msg_rail::post_receive(packet& slot) {
  const long result = fi_recv(handle_.get(), slot.data, slot.size, slot.descriptor, FI_ADDR_UNSPEC,
                              static_cast<completion_context*>(&slot));
  if (result != 0) [[unlikely]] {
    unposted_receives_.push_front(packet_ptr::adopt(slot));
    on_post_failed(transfer::opcode::receive, result, 0);
    return false;
  }
  posted_.push_back(packet_ptr::adopt(slot));
  return true;
}

// The peer is not told of this receive, so its packets always leave one for a doorbell.
void msg_rail::post_doorbell_receive(packet_ptr slot) {
  if (is_broken_) return;
  add_receive(*slot.release());
  --receives_posted_;
}

void msg_rail::configure_receives(std::size_t size, std::size_t count) {
  if (is_broken_) return;
  // A peer may request larger packets only if packets are not registered.
  receive_size_ = is_registered_ ? std::min(size, packet_pool::max_slot_size) : size;
  packet_slots_ = get_packet_pool().find_packet_slots(receive_size_);
  target_receives_ = static_cast<std::uint32_t>(std::clamp<std::size_t>(count, min_receives_, ofi::queue_depth));
  while (receive_count_ < target_receives_ && !is_broken_) {
    packet* const slot = try_allocate_receive();
    if (!slot) return;
    ++receive_count_;
    add_receive(*slot);
  }
}

[[gnu::always_inline]] inline void msg_rail::deliver(packet_ptr received) {
  WEFT_ASSERT(receive_count_ > 0);
  // Post the next receive first, so that a response to this packet can advertise it.
  if (receive_count_ > target_receives_) [[unlikely]] {
    --receive_count_;
    if (overflow_ && !std::exchange(overflow_->has_doorbell_receive, true)) {
      observer_->on_packet(*this, *received, false);
      return post_doorbell_receive(std::move(received));
    }
  } else if (packet* const next = try_allocate_receive()) [[likely]] {
    add_receive(*next);
  } else {
    return deliver_and_reuse(*received);
  }
  observer_->on_packet(*this, *received, true);
}

void msg_rail::deliver_and_reuse(packet& received) {
  --receive_count_;
  observer_->on_packet(*this, received, false);
  if (is_closed()) return;
  if (receive_count_ < target_receives_) {
    if (received.capacity < receive_size_) return disconnect(status::no_memory);
    ++receive_count_;
    add_receive(*packet_ptr::share(received).release());
  }
  observer_->on_ready(*this);
}

[[gnu::always_inline]] inline void msg_rail::on_received(packet& slot, const completion& entry) {
  if (entry.size < slot.size) [[likely]] {
    slot.size = static_cast<std::uint32_t>(entry.size);
  }
  if (entry.result != status::ok || receive_state_ != receive_state::delivering) return queue_or_drop(slot, entry);
  WEFT_ASSERT(early_packets_.empty());
  if (entry.size == overflow_layout::address_size && overflow_) [[unlikely]] {
    return on_doorbell(packet_list::remove(slot));
  }
  deliver(packet_list::remove(slot));
}

void msg_rail::queue_or_drop(packet& slot, const completion& entry) {
  packet_ptr received = packet_list::remove(slot);
  if (entry.result != status::ok) {
    receive_state_ = receive_state::failed;
    return on_error(transfer::opcode::receive, entry);
  }
  if (receive_state_ == receive_state::queueing) early_packets_.push_back(std::move(received));
}

packet_ptr msg_rail::allocate(std::size_t size) {
  if (is_registered_ && size <= packet_pool::max_slot_size && !is_broken_) {
    if (packet_ptr slot = get_packet_pool().try_acquire(size)) return slot;
  }
  return packet_ptr::allocate_on_heap(size);
}

packet* msg_rail::try_allocate_reserved(std::size_t size) noexcept {
  if (is_broken_ || last_injection_poll_ == completions_->get_poll_count()) return nullptr;
  // The size of other packets, so that no further size class is needed.
  return try_allocate(std::max(size, is_registered_ ? receive_size_ : packet::default_capacity));
}

void msg_rail::commit(packet& reserved) {
  WEFT_ASSERT(sends_in_flight_ == 0 && backlog_.empty() && !committed_);
  if (is_broken_) return void(packet_ptr::adopt(reserved));
  completions_->wake();
  if (try_inject(reserved)) return void(packet_ptr::adopt(reserved));
  sends_in_flight_ = 1;
  std::construct_at(&committed_, packet_ptr::adopt(reserved));
  if (const long result = post_send(reserved, commit_handler_); result != 0) on_commit_failed(result);
}

void msg_rail::on_commit_failed(long result) {
  backlog_.push_back(std::move(committed_));
  is_ready_expected_ = true;
  on_send_post_failed(result);
}

void msg_rail::send(packet_ptr outgoing) {
  if (is_broken_) return;
  if (overflow_ && overflow_->is_reserved) return append_to_overflow(*outgoing);
  completions_->wake();
  if (sends_in_flight_ == 0 && try_inject(*outgoing)) return;
  ++sends_in_flight_;
  is_ready_expected_ = true;
  const bool is_blocked = !backlog_.empty();
  backlog_.push_back(std::move(outgoing));
  if (!is_blocked) post_first_of_backlog();
}

[[gnu::always_inline]] inline bool msg_rail::try_inject(const packet& outgoing) {
  if (outgoing.size > max_inject_size_ || ++injection_count_ % injections_per_send == 0 ||
      fi_inject(handle_.get(), outgoing.data, outgoing.size, FI_ADDR_UNSPEC) != 0)
    return false;
  last_injection_poll_ = completions_->get_poll_count();
  return true;
}

std::size_t msg_rail::send_with_payload(packet_ptr outgoing, const_segment payload) {
  // The provider copies a packet of up to its inject size before it writes to the socket.
  if (outgoing->size <= get_limits().inject) return rail::send_with_payload(std::move(outgoing), payload);
  const segment storage = outgoing->get_bytes().last(payload.size());
  // A provider that uses io_uring bypasses the wrappers, and would send the unwritten storage.
  if (!has_wrapped_writes_) std::ranges::copy(payload, storage.begin());
  ofi::deferred_copy copy(payload, storage);
  send(packet_ptr::share(*outgoing));  // `storage` must outlive `copy`, even if the rail drops the packet.
  const std::size_t sent_size = copy.finish();
  return std::exchange(has_wrapped_writes_, has_wrapped_writes_ || sent_size > 0) ? sent_size : 0;
}

// An injected packet counts as in flight until the queue is polled or the ready handlers have run.
bool msg_rail::defers_packets() {
  if (sends_in_flight_ > 0) return is_ready_expected_ = true;
  if (last_injection_poll_ != completions_->get_poll_count()) return false;
  engine_.defer_after_handlers(ready_task_);
  return true;
}

[[gnu::always_inline]] inline long msg_rail::post_send(packet& outgoing,
                                                       detail::completion_handler& send_handler) noexcept {
  outgoing.handler = &send_handler;
  return fi_send(handle_.get(), outgoing.data, outgoing.size, outgoing.descriptor, FI_ADDR_UNSPEC,
                 static_cast<completion_context*>(&outgoing));
}

bool msg_rail::post_first_of_backlog() {
  packet_ptr next = backlog_.pop_front();
  if (is_broken_ || (!next->owner_class && is_registered_ && !copy_to_slot(next))) {
    backlog_.push_front(std::move(next));
    return false;
  }
  if (const long result = post_send(*next, send_handler_); result != 0) {
    backlog_.push_front(std::move(next));
    on_send_post_failed(result);
    return false;
  }
  posted_.push_back(std::move(next));
  return true;
}

void msg_rail::on_send_post_failed(long result) {
  // A queue that this rail has filled itself waits for the peer, so no timeout applies.
  const bool is_sending =
      committed_ || posted_.any_of([&](const packet& posted) { return posted.handler == &send_handler_; });
  if (is_sending || transmit_queue_.get_post_count() > 0) on_posted(transfer::opcode::send);
  on_post_failed(transfer::opcode::send, result, 0);
}

bool msg_rail::copy_to_slot(packet_ptr& outgoing) {
  try {
    make_postable(outgoing);
    return true;
  } catch (const failure& cause) {
    // Other connections hold the remaining slots only briefly.
    if (std::exchange(last_release_count_, get_registrar().release_count) != get_registrar().release_count)
      on_posted(transfer::opcode::send);
    if (schedule_retry(transfer::opcode::send)) return false;
    info_.error_text = cause.what();
    has_faulted_ = true;
    on_post_failed(transfer::opcode::send, -FI_ENOMEM, 0);
    return false;
  }
}

[[gnu::always_inline]] inline void msg_rail::on_sent(packet& slot, const completion& entry) {
  packet_list::remove(slot);
  finish_send(entry);
}

[[gnu::always_inline]] inline void msg_rail::on_committed_sent(packet& slot, const completion& entry) {
  WEFT_ASSERT(committed_.get() == &slot);
  std::ignore = committed_.release();
  packet_ptr::adopt(slot);
  finish_send(entry);
}

[[gnu::always_inline]] inline void msg_rail::finish_send(const completion& entry) {
  if (entry.result != status::ok) return on_error(transfer::opcode::send, entry);
  WEFT_ASSERT(sends_in_flight_ > 0);
  --sends_in_flight_;
  ++get_registrar().release_count;
  if (is_ready_expected_) report_ready();
}

void msg_rail::report_ready() {
  is_ready_expected_ = sends_in_flight_ > 0;
  post_backlog();
  observer_->on_ready(*this);
}

void msg_rail::post_backlog() {
  while (!backlog_.empty() && post_first_of_backlog()) {
    on_posted(transfer::opcode::send);
    completions_->wake();
  }
}

void msg_rail::retry_posts() {
  while (!unposted_receives_.empty() && !is_broken_ && post_receive(*unposted_receives_.pop_front().release())) {
    on_posted(transfer::opcode::receive);
    completions_->wake();
  }
  post_backlog();
  transmit_queue_.post_waiting();
}

std::optional<registered_memory> msg_rail::register_memory(segment chunk, segment buffer,
                                                           registration_purpose purpose) {
  return is_broken_ ? std::nullopt : register_for_rail(*this, chunk, buffer, purpose);
}

void msg_rail::start_access(rma_transfer& op) {
  if (op.kind == transfer::opcode::get) prepare_destination(op.buffers);
  transmit_queue_.push(op);
}

rma_address msg_rail::expose(const persistent_memory& grant) {
  if (is_closed()) throw failure(status::not_connected, "cannot expose memory: the connection has ended");
  // A main rail carries no remote access.
  if (meter_kind_ == traffic_meter::kind::auxiliary && includes(grant.purpose, ofi::access_flags::remote_write))
    prepare_destination({&grant.bytes, 1});
  return get_registrar().expose(grant);
}

bool msg_rail::has_peer_disconnected() const noexcept {
  pollfd poll_request{.fd = socket_, .events = POLLRDHUP};
  return is_broken_ || ::poll(&poll_request, 1, 0) > 0;
}

template <class Field>
std::optional<Field> msg_rail::query_socket(Field ofi::tcp_socket_info::* field) const noexcept {
  const auto info = is_connected() && socket_ >= 0 ? ofi::get_tcp_socket_info(socket_) : std::nullopt;
  return info ? std::optional((*info).*field) : std::nullopt;
}

std::optional<std::chrono::milliseconds> msg_rail::get_time_since_receive() const noexcept {
  return query_socket(&ofi::tcp_socket_info::time_since_last_data);
}

std::optional<std::chrono::milliseconds> msg_rail::get_idle_time() const noexcept {
  return query_socket(&ofi::tcp_socket_info::idle_time);
}

std::optional<std::chrono::microseconds> msg_rail::get_min_round_trip() const noexcept {
  return query_socket(&ofi::tcp_socket_info::min_round_trip_time);
}

void msg_rail::on_disconnected(msg_ep& /*endpoint*/, status cause) {
  // Received packets are still valid, but their slots can no longer be replaced.
  while (!early_packets_.empty() && observer_) {
    const packet_ptr received = early_packets_.pop_front();
    observer_->on_packet(*this, *received, true);
  }
  if (observer_) observer_->on_lost(*this, cause);
}

void msg_rail::close() noexcept {
  msg_ep::close();
  observer_ = nullptr;
  early_packets_.clear();
}

void msg_rail::on_closing() noexcept {
  ready_task_.cancel();
  if (overflow_) {
    overflow_->poll_timer.cancel();
    overflow_->retry_timer.cancel();
    overflow_->writer.reset();
  }
  list<operation> abandoned;  // The channel owns these, and completes them itself.
  transmit_queue_.abandon(abandoned);
  send_slots_ = nullptr;
  if (committed_) orphan(std::move(committed_));
  while (!posted_.empty()) orphan(posted_.pop_front());
  backlog_.clear();
  unposted_receives_.clear();
  if (quota_slot_size_ > 0) get_packet_pool().decrease_packet_quota(quota_slot_size_, quota_slot_count_);
}

}  // namespace weft::detail
