#include "transport/overflow_rail.hpp"

namespace weft::detail {
namespace {

// A peer that closes the rail closes both connections, and the NIC may report that later than the kernel.
constexpr clock::duration overflow_loss_delay = std::chrono::milliseconds(500);

}  // namespace

overflow_rail::overflow_rail(engine& io_engine, rail& inner, std::size_t max_packet_size, owned<msg_rail> connection,
                             bool is_client)
    : packet_only_rail(inner),
      connection_(std::move(connection)),
      protocol_(max_packet_size),
      is_client_(is_client),
      loss_timer_(io_engine, [this] { on_loss_timer(); }) {}

void overflow_rail::run_guarded(const auto& step) {
  try {
    if (!is_closing_ && !has_failed()) step();
  } catch (const failure& cause) {
    if (!is_closing_) fail(cause.get_code(), cause.what());
  } catch (const std::bad_alloc&) {
    if (!is_closing_) packet_only_rail::on_lost(*inner_, status::no_memory);
  }
}

// If the server closed the connection, it could discard its last message of the handshake.
void overflow_rail::start(rail::observer& rail_observer) {
  packet_only_rail::start(rail_observer);
  if (!connection_) return;
  if (connection_->is_closed() || (is_client_ && !is_enabled_)) return close_connection();
  connection_->start(*this);
}

bool overflow_rail::reserve_overflow(std::size_t size) {
  is_reserved_ = is_enabled_ && connection_ && protocol_.can_divert_packet(size);
  return is_reserved_;
}

void overflow_rail::send(packet_ptr outgoing) {
  if (!std::exchange(is_reserved_, false)) {
    WEFT_ASSERT(!protocol_.has_unacknowledged_packets());
    protocol_.count_sent_packet();
    return packet_only_rail::send(std::move(outgoing));
  }
  for (packet_ptr& message : protocol_.divert_packet(outgoing->get_bytes())) connection_->send(std::move(message));
  get_counters().bytes_copied += outgoing->size;
  set_blocked(true);
}

bool overflow_rail::has_sends_in_flight() const noexcept {
  return inner_->has_sends_in_flight() ||
         (protocol_.has_unacknowledged_packets() && (!connection_ || connection_->has_sends_in_flight()));
}

// The probes also keep a firewall from dropping the state of the idle connection.
bool overflow_rail::probe_host(std::chrono::milliseconds timeout) {
  const bool is_connection_alive = !connection_ || connection_->probe_host(timeout);
  return inner_->probe_host(timeout) && is_connection_alive;
}

void overflow_rail::on_packet(rail& source, packet& received, bool may_retain) {
  if (&source != inner_.get()) {
    if (is_enabled_) run_guarded([&] { on_message(received.get_bytes()); });
    return;
  }
  if (has_failed()) return;
  protocol_.count_received_packet();
  deliver_packet(received, may_retain);
  run_guarded([this] { deliver_diverted_packets(); });
}

void overflow_rail::on_message(const_segment message) {
  const bool was_blocked = protocol_.has_unacknowledged_packets();
  protocol_.on_message(message);
  if (!was_blocked || protocol_.has_unacknowledged_packets()) return deliver_diverted_packets();
  set_blocked(false);
  packet_only_rail::on_ready(*inner_);
}

void overflow_rail::deliver_diverted_packets() {
  while (const packet_ptr next = protocol_.pop_next_packet()) {
    deliver_packet(*next, true);
    if (is_closing_) return;
  }
  send_acknowledgement();
}

void overflow_rail::send_acknowledgement() {
  if (!connection_ || !connection_->can_send()) return;
  if (packet_ptr message = protocol_.take_acknowledgement()) connection_->send(std::move(message));
}

void overflow_rail::on_ready(rail& source) {
  if (&source == inner_.get()) return packet_only_rail::on_ready(source);
  run_guarded([this] { send_acknowledgement(); });
}

void overflow_rail::on_lost(rail& source, status cause) {
  if (&source == inner_.get()) return packet_only_rail::on_lost(source, cause);
  close_connection();
}

// Without the connection, each later send could wait for the peer to poll. A new rail has a new connection.
void overflow_rail::close_connection() {
  connection_.reset();
  if (is_enabled_) loss_timer_.expire_after(overflow_loss_delay);
}

// If the peer has disconnected, `inner_` reports that after its last packet.
void overflow_rail::on_loss_timer() {
  if (inner_->poll_disconnection()) return;
  run_guarded([this] { fail(status::eof, "the TCP connection for overflow packets has been lost"); });
}

void overflow_rail::close() noexcept {
  is_closing_ = true;
  loss_timer_.cancel();
  inner_->close();
  connection_.reset();
}

}  // namespace weft::detail
