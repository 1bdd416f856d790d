// How a rail finds a dead peer without the help of the peer's event loop.

#include <rdma/fi_rma.h>

#include "ofi/quirks/provider_sockets.hpp"
#include "transport/msg/msg_rail.hpp"

namespace weft::detail {

bool msg_rail::poll_disconnection() {
  while (socket_ < 0 && !is_broken_ && domain_.get_event_queue().read()) {
  }
  return has_peer_disconnected();
}

bool msg_rail::probe_host(std::chrono::milliseconds timeout) {
  using namespace std::chrono_literals;
  if (is_broken_) return true;
  const auto interval = std::clamp(std::chrono::floor<std::chrono::seconds>(timeout / 4), 1s, 3600s);
  const std::chrono::milliseconds limit = std::max<std::chrono::milliseconds>(timeout, 3 * interval);
  if (const auto socket = ofi::get_tcp_socket_info(socket_)) {
    ofi::enable_keepalive(socket_, interval, interval);
    // The probes of a closed receive window back off to two minutes, so idle time then proves nothing.
    return socket->idle_time < limit || (socket->is_peer_window_closed && socket->unanswered_count < 2);
  }
  if (!get_traits().completes_writes_early) return true;

  // A NIC acknowledges an empty write, which uses none of the peer's receives, and would retry it for minutes. The
  // probe is the only empty packet, and its buffer holds its start time.
  clock::time_point start_time = clock::now();
  const auto is_probe = [&](const packet& posted) {
    if (posted.size == 0) std::memcpy(&start_time, posted.data, sizeof start_time);
    return posted.size == 0;
  };
  if (posted_.any_of(is_probe)) {
    if (clock::now() - start_time < limit) return true;
    drain();  // The event loop may not have run since the probe completed.
    return !posted_.any_of(is_probe);
  }
  if (sends_in_flight_ >= max_packets_in_flight) return true;
  packet_ptr probe = packet_ptr::allocate_on_heap(sizeof start_time);
  std::memcpy(probe->data, &start_time, sizeof start_time);
  probe->size = 0;
  probe->handler = &send_handler_;
  const fi_rma_iov target{};
  const fi_msg_rma write{
      .rma_iov = &target, .rma_iov_count = 1, .context = static_cast<completion_context*>(probe.get())};
  if (fi_writemsg(handle_.get(), &write, FI_COMPLETION) != 0) return true;
  ++sends_in_flight_;
  posted_.push_back(std::move(probe));
  completions_->wake();
  return true;
}

}  // namespace weft::detail
