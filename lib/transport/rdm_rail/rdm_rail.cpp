#include "transport/rdm_rail/rdm_rail.hpp"

namespace weft::detail::rdm {
namespace {

using namespace std::chrono_literals;

constexpr std::uint32_t max_packets_in_flight = 16;
// After this idle time, a peer that polls on a timer has started to back off.
constexpr clock::duration doorbell_idle_threshold = 250us;
// The TCP disconnection can overtake the peer's last messages on the provider.
constexpr clock::duration drain_timeout = 10ms;

}  // namespace

rdm_rail::rdm_rail(engine& io_engine, msg_ep_ptr bootstrap, side local_side, std::size_t path, open_handler on_open)
    : copying_link(io_engine, static_cast<msg_rail&>(*bootstrap).get_connection_info()),
      bootstrap_(static_cast<msg_rail*>(bootstrap.release())),
      side_(local_side),
      path_index_(path),
      on_open_(std::move(on_open)),
      deadline_timer_(io_engine, [this] { run_guarded([this] { on_deadline(); }); }) {
  capabilities_.max_sends = max_packets_in_flight;
  capabilities_.opens_bulk_rail = true;
  bootstrap_->start(*this);
  if (side_ == side::client) engine_.defer(setup_task_);
}

void rdm_rail::start(rail::observer& rail_observer) {
  observer_ = &rail_observer;
  engine_.defer(resume_task_);
}

void rdm_rail::send(packet_ptr outgoing) {
  ++sends_in_flight_;
  path_->send(std::move(outgoing), trailer::type::packet);
  ring_doorbell();
}

void rdm_rail::enable_overflow() {
  if (overflow_ || is_closed()) return;
  overflow_ = std::make_unique<bootstrap_overflow>(*path_, *bootstrap_, static_cast<peer_path::owner&>(*this));
}

void rdm_rail::ring_doorbell() {
  if (!has_doorbell_) return;
  const auto now = clock::now();
  endpoint_->get_ep().get_completion_queue().expect_traffic(now);
  if (now - std::exchange(last_post_time_, now) < doorbell_idle_threshold || !bootstrap_->can_send()) return;
  bootstrap_->send(control_message{control_message::type::doorbell}.encode());
}

void rdm_rail::expect_traffic() noexcept {
  if (endpoint_) endpoint_->get_ep().get_completion_queue().expect_traffic();
  if (direct_) direct_->get_ep().get_completion_queue().expect_traffic();
}

void rdm_rail::on_sent(trailer::type kind) {
  if (overflow_) overflow_->on_progress();
  if (kind != trailer::type::packet) return;
  --sends_in_flight_;
  observer_->on_ready(*this);
}

void rdm_rail::on_message(packet& incoming, trailer::type kind, bool may_retain) {
  if (is_peer_disconnected_) restart_drain_timer();
  switch (kind) {
    case trailer::type::packet:
      return observer_->on_packet(*this, incoming, may_retain);
    case trailer::type::access:
      return access_->on_message(incoming.get_bytes());
    default:
      throw_rail_protocol_error(format_text("message type {} is unknown", std::to_underlying(kind)));
  }
}

void rdm_rail::queue_access(rail_number number, rma_transfer& op) {
  access_->start(number, op);
  access_->send_all();
  ring_doorbell();
}

void rdm_rail::on_bulk_closed(const direct_rail& bulk) noexcept {
  if (direct_ == &bulk) direct_ = nullptr;
}

void rdm_rail::on_bulk_closed(const copying_rail& bulk) noexcept {
  access_->cancel(bulk.get_number());
  if (copying_bulk_ == &bulk) copying_bulk_ = nullptr;
}

void rdm_rail::close_bulk() noexcept {
  if (direct_) direct_->close();
  if (copying_bulk_) copying_bulk_->close();
}

void rdm_rail::on_packet(rail& /*source*/, packet& incoming, bool /*may_retain*/) {
  run_guarded([&] {
    if (!on_open_ && bootstrap_overflow::is_overflow_message(incoming.get_bytes())) {
      enable_overflow();  // The session may not have attached this rail yet.
      expect_traffic();
      return overflow_->on_message(incoming.get_bytes());
    }
    const control_message message = control_message::decode(incoming.get_bytes());
    if (message.kind == control_message::type::doorbell) return expect_traffic();
    message.rail == rail_number::main ? on_main_control_message(message) : on_bulk_control_message(message);
  });
}

void rdm_rail::on_lost(rail& /*source*/, status cause) {
  run_guarded([&] {
    if (cause == status::message_size)
      throw_rail_protocol_error(format_text("a control message exceeds {} bytes", control_message::max_size));
    on_failure({status::eof, {}});
  });
}

void rdm_rail::on_failure(const failure& cause) {
  if (cause.get_code() != status::eof || on_open_) return report_failure(cause);
  if (std::exchange(is_peer_disconnected_, true)) return;
  path_->stop_sending();
  if (overflow_) overflow_->stop_sending();
  pending_direct_.reset();
  restart_drain_timer();
}

void rdm_rail::restart_drain_timer() {
  eof_task_.cancel();
  deadline_timer_.expire_after(drain_timeout);
  expect_traffic();
}

void rdm_rail::run_guarded(const std::function<void()>& step) {
  try {
    step();
  } catch (const failure& cause) {
    report_failure(cause);
  } catch (const std::bad_alloc&) {
    report_failure({status::no_memory, "cannot allocate a packet"});
  }
}

void rdm_rail::report_failure(const failure& cause) {
  if (is_closed()) return;
  if (on_open_) {
    const failure disconnected(status::connection_refused, "the peer disconnected during the handshake");
    return std::exchange(on_open_, nullptr)(cause.get_code() == status::eof ? &disconnected : &cause);
  }
  if (cause.get_code() != status::eof) ++meter_.errors;
  info_.error_text = cause.what();
  observer_->on_lost(*this, cause.get_code());
}

void rdm_rail::close() noexcept {
  if (is_closed()) return;
  close_bulk();
  pending_direct_.reset();
  if (overflow_) overflow_->stop_sending();
  if (path_) path_->close();
  has_doorbell_ = false;
  deadline_timer_.cancel();
  for (task* deferred : {&setup_task_, &resume_task_, &eof_task_}) deferred->cancel();
  bootstrap_.reset();
  meter_.detach();
}

}  // namespace weft::detail::rdm
