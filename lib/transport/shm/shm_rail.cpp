#include "transport/shm/shm_rail.hpp"

#include <sys/socket.h>

#include "transport/shm/descriptor_passing.hpp"
#include "transport/shm/mapping.hpp"

namespace weft::detail::shm {
namespace {

// A ring's pages are freed after it has carried `max_untrimmed_bytes` and then been idle for `trim_idle_time`.
constexpr std::uint64_t max_untrimmed_bytes = std::uint64_t{8} << 10U;
constexpr auto trim_idle_time = std::chrono::milliseconds(500);

// Packets up to this size use the capacity with the fastest free list, and touch only its first page.
constexpr std::size_t max_short_packet_size = 1024;

connection_info make_shm_info(connection_info info) {
  info.provider = info.nic = provider_name;
  info.limits.needs_registration = false;
  info.error_text.clear();
  return info;
}

std::shared_ptr<message_queues> make_queues(mapped_pages memory, side local_side) {
  const layout view(memory.get_bytes().data());
  const side peer_side = get_opposite_side(local_side);
  return std::make_shared<message_queues>(message_queues{.outgoing = message_writer(view.get_queue(local_side)),
                                                         .incoming = message_reader(view.get_queue(peer_side)),
                                                         .mapping = std::make_shared<mapped_pages>(std::move(memory))});
}

}  // namespace

shm_rail::shm_rail(engine& io_engine, link_resources resources, connection_info replaced_info)
    : copying_link(io_engine, make_shm_info(std::move(replaced_info))),
      poller_(io_engine.use_service<poller>()),
      socket_(std::move(resources.socket)),
      layout_(resources.memory.get_bytes().data()),
      local_side_(resources.local_side),
      local_state_(layout_.get_state(local_side_)),
      peer_state_(layout_.get_state(get_opposite_side(local_side_))),
      outgoing_(layout_.get_ring(local_side_, ring_kind::packets)),
      incoming_(layout_.get_ring(get_opposite_side(local_side_), ring_kind::packets)),
      ready_task_([this] {
        sent_in_poll_ = 0;
        observer_->on_ready(*this);
      }),
      queues_(make_queues(std::move(resources.memory), local_side_)),
      pools_(io_engine, socket_, info_.remote),
      access_(layout_, local_side_, *this, pools_, meter_),
      trim_timer_(io_engine, [this] { trim(); }) {
  capabilities_.max_sends = 1;
  incoming_messages_ = &queues_->incoming;
  poller_.watch(socket_, *this);
  meter_.attach(poller_.get_port());
}

[[gnu::always_inline]] inline void shm_rail::keep_awake() noexcept {
  if (!link::is_linked() && !is_inherited()) local_state_.is_asleep.store(0, std::memory_order_relaxed);
  poller_.wake(*this);
}

[[gnu::always_inline]] inline void shm_rail::wake() noexcept {
  keep_awake();
  poller_.request_full_poll();
}

// Pairs with the fence in `try_sleep`: either this side sees `is_asleep`, or the peer sees the written record.
[[gnu::always_inline]] inline void shm_rail::wake_peer() noexcept {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (peer_state_.is_asleep.load(std::memory_order_relaxed) != 0) [[unlikely]] {
    send_wake_up();
  }
}

void shm_rail::send_wake_up() noexcept {
  // Errors are ignored: a full socket also wakes the peer, and a broken one is detected by `on_readable`.
  if (peer_state_.is_asleep.exchange(0) != 0) ::send(socket_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void shm_rail::start(observer& rail_observer) {
  observer_ = &rail_observer;
  wake();
}

void shm_rail::send(packet_ptr outgoing) {
  if (is_closed()) return;
  end_batch();  // A frame must not overtake earlier messages.
  if (backlog_.empty() && !is_inherited() && outgoing_.write(outgoing->get_bytes())) [[likely]] {
    wake_peer();
    sent_in_poll_ = poller_.get_poll_count();
  } else {
    backlog_.push_back(std::move(outgoing));
    ++sends_in_flight_;
  }
  wake();
}

// After a send, frames are deferred until the next poll or until the ready handlers have run, to coalesce a burst.
bool shm_rail::defers_packets() {
  if (sends_in_flight_ > 0) return true;
  if (sent_in_poll_ != poller_.get_poll_count()) return false;
  engine_.defer_after_handlers(ready_task_);
  return true;
}

// A fence stalls until the message has left the store buffer. So only the first message after a poll has one, and later
// messages share that of `end_batch`. Until then they find a sleeping peer without a fence, unless they race with it.
void shm_rail::notify_queued_message() noexcept {
  keep_awake();
  const bool is_first = std::exchange(queued_in_poll_, poller_.get_poll_count()) != poller_.get_poll_count();
  if (is_first || peer_state_.is_asleep.load(std::memory_order_relaxed) != 0) [[likely]] {
    return wake_peer();
  }
  if (queues_->outgoing.is_batch_open()) return;
  queues_->outgoing.begin_batch();
  engine_.work_started();
  engine_.defer_after_handlers(end_batch_task_);
}

void shm_rail::end_batch() noexcept {
  if (!queues_->outgoing.is_batch_open()) return;
  end_batch_task_.cancel();
  engine_.work_finished();
  if (is_inherited()) return queues_->outgoing.abandon_batch();
  queues_->outgoing.end_batch();
  wake_peer();
}

bool shm_rail::send_backlog() {
  const std::uint32_t previous_count = sends_in_flight_;
  for (; !backlog_.empty() && outgoing_.write(backlog_.front().get_bytes()); --sends_in_flight_) backlog_.pop_front();
  if (sends_in_flight_ == previous_count) return false;
  engine_.defer(ready_task_);
  return true;
}

// One packet per poll, because checking for the next would delay this packet's handler.
[[gnu::always_inline]] inline bool shm_rail::receive_packet() {
  const auto record = incoming_.peek();
  if (!record) return false;
  const std::size_t size = record->size();
  if (size > packet_size) throw_record_too_long(size, packet_size);
  // The protocol parses a private copy, which the peer cannot modify.
  const packet_ptr incoming =
      packet_ptr::allocate_on_heap(size <= max_short_packet_size ? packet::default_capacity : size);
  incoming->size = static_cast<std::uint32_t>(size);
  std::memcpy(incoming->data, record->data(), size);
  incoming_.pop(*record);
  if (incoming_.test_and_clear_freed_space()) wake_peer();
  observer_->on_packet(*this, *incoming, true);
  return true;
}

bool shm_rail::receive_message() {
  try {
    return !is_inherited() && observer_->on_queued_message();
  } catch (...) {
    report_current_exception();
    return true;
  }
}

bool shm_rail::poll() {
  if (is_inherited()) [[unlikely]] {
    report_failure(status::eof, inherited_error_text);
    return true;
  }
  try {
    const bool is_active = (incoming_.has_record() || has_slow_path_work()) && poll_rings();
    // Last, so that no other check delays the message's handler.
    if (is_closed() || (queues_->incoming.has_new_record() && observer_->on_queued_message())) return true;
    if (is_active || is_closed()) return true;
    if (!is_peer_disconnected_) return false;
    report_failure(status::eof, {});
  } catch (...) {
    report_current_exception();
  }
  return true;
}

[[gnu::always_inline]] inline bool shm_rail::has_slow_path_work() const {
  return !backlog_.empty() || requested_bulk_rails_ > 0 || access_.has_work();
}

bool shm_rail::poll_rings() {
  const bool has_packet = receive_packet();
  const bool is_active = is_closed() || (has_slow_path_work() && poll_slow_path()) || has_packet;
  if (is_active) poller_.request_full_poll();
  return is_active;
}

// Any step after the first two may close the rail. Later steps then find no accesses.
bool shm_rail::poll_slow_path() {
  const std::uint64_t previous_written = get_total_written();
  bool is_active = send_backlog();
  is_active |= access_.serve_requests();
  is_active |= requested_bulk_rails_ > 0 && try_open_bulk_rail();
  is_active |= access_.receive_replies();
  is_active |= access_.send_requests();
  // Serving a request writes a reply, so space freed in the request ring needs no separate wake-up.
  if ((access_.replies_in.test_and_clear_freed_space() || get_total_written() != previous_written) && !is_closed())
    wake_peer();
  return is_active;
}

std::uint64_t shm_rail::get_total_written() const noexcept {
  return outgoing_.get_position() + access_.requests_out.get_position() + access_.replies_out.get_position();
}

void shm_rail::report_failure(status cause, std::string text) {
  if (is_closed()) return;
  if (cause != status::eof) ++meter_.errors;
  info_.error_text = std::move(text);
  observer_->on_lost(*this, cause);
}

void shm_rail::report_current_exception() {
  try {
    throw;
  } catch (const failure& cause) {
    report_failure(cause.get_code(), cause.what());
  } catch (const std::bad_alloc&) {
    report_failure(status::no_memory, {});
  }
}

bool shm_rail::try_sleep() {
  if (is_inherited()) return false;
  local_state_.is_asleep.store(1, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (poll()) {
    local_state_.is_asleep.store(0, std::memory_order_relaxed);
    return false;
  }
  for (ring_reader* reader : {&incoming_, &access_.requests_in, &access_.replies_in}) reader->publish();
  queues_->incoming.publish();
  if (!trim_timer_.is_set()) schedule_trim();
  return true;
}

void shm_rail::on_readable() {
  if (is_closed()) return;
  if (is_inherited()) return observer_ ? wake() : void();
  std::array<std::byte, 64> bytes;
  descriptor file;
  const ssize_t count = receive_with_descriptor(socket_, bytes, file);
  bool is_usable = count > 0 || (count < 0 && errno == EAGAIN);
  try {
    if (count > 0) pools_.on_received(std::span(bytes).first(static_cast<std::size_t>(count)), std::move(file));
  } catch (...) {
    if (observer_) return report_current_exception();
    is_usable = false;
  }
  if (!is_usable) {
    // The records that remain in the rings are still delivered.
    is_peer_disconnected_ = true;
    poller_.unwatch(socket_);
  }
  if (observer_) wake();
}

void shm_rail::for_each_writer(auto visit) {
  visit(outgoing_, trim_states_[0]);
  visit(access_.requests_out, trim_states_[1]);
  visit(access_.replies_out, trim_states_[2]);
  visit(queues_->outgoing, trim_states_[3]);
}

void shm_rail::schedule_trim() {
  bool is_due = false;
  for_each_writer([&](const auto& writer, trim_state& state) {
    state.scheduled_at = writer.get_position();
    is_due |= state.scheduled_at - state.trimmed_at > max_untrimmed_bytes;
  });
  if (is_due) trim_timer_.expire_after(trim_idle_time);
}

// Heartbeats continue on an idle channel, so idle means at most `max_untrimmed_bytes` since `scheduled_at`.
void shm_rail::trim() {
  if (is_inherited()) return;
  for_each_writer([](const auto& writer, trim_state& state) {
    const std::uint64_t position = writer.get_position();
    if (position == state.trimmed_at || position - state.scheduled_at > max_untrimmed_bytes || !writer.is_drained())
      return;
    discard_pages(writer.get_bytes());
    state.trimmed_at = position;
  });
  access_.trim();
  schedule_trim();
}

void shm_rail::queue_access(rail_number number, rma_transfer& op) {
  access_.start(number, op);
  wake();
}

void shm_rail::open_bulk_rail() noexcept {
  ++requested_bulk_rails_;
  wake();
}

// The client announces its new bulk rail in a packet, which wakes the server.
bool shm_rail::try_open_bulk_rail() {
  const rail_number next = local_side_ == side::client ? rail_number{std::to_underlying(latest_bulk_) + 1}
                                                       : peer_state_.bulk.load(std::memory_order_acquire);
  if (next <= latest_bulk_) return false;
  auto bulk = std::make_unique<copying_rail>(*this, next);
  --requested_bulk_rails_;
  latest_bulk_ = next;
  if (copying_bulk_) copying_bulk_->close();
  set_bulk_rail(bulk.get());
  on_bulk_(next, std::move(bulk));
  return true;
}

void shm_rail::on_bulk_closed(const copying_rail& bulk) noexcept {
  access_.cancel(bulk.get_number());
  if (copying_bulk_ == &bulk) set_bulk_rail(nullptr);
}

void shm_rail::set_bulk_rail(copying_rail* current) noexcept {
  copying_bulk_ = current;
  if (!is_inherited()) local_state_.bulk = current ? current->get_number() : rail_number::main;
  // Pairs with the fence in `copy_guarded`: the application may overwrite the memory that the peer is reading.
  std::atomic_thread_fence(std::memory_order_release);
}

void shm_rail::close() noexcept {
  if (is_closed()) return;
  if (copying_bulk_) copying_bulk_->close();
  requested_bulk_rails_ = 0;
  end_batch();
  backlog_.clear();
  pools_.clear();
  ready_task_.cancel();
  trim_timer_.cancel();
  link::unlink();
  if (is_inherited()) {
    poller_.remove_observer(socket_);
  } else {
    poller_.unwatch(socket_);
    // A child process may have inherited the socket, so closing it would not give the peer an end of file.
    ::shutdown(socket_.get(), SHUT_RDWR);
  }
  socket_ = {};
  meter_.detach();
}

}  // namespace weft::detail::shm
