#pragma once

#include <functional>
#include <string>

#include "base/descriptor.hpp"
#include "engine/engine.hpp"

namespace weft::detail {

/// The time limit for a client's part of a handshake.
inline constexpr std::chrono::seconds handshake_timeout{10};

/// Monitors a provider's listening socket for clients that do not use libfabric, such as health checks and port scans.
///
/// The provider accepts one per poll without reporting it, and never closes a silent one. This class keeps the queue
/// polled while connections are in the backlog, and disconnects clients that send no request.
class silent_client_monitor final : private wait_source::background_work {
 public:
  /// Receives the number of disconnected clients and a log message.
  using reporter = std::function<void(std::size_t count, const std::string& text)>;

  /// `queue` watches the socket at `listen_address`, and must not sleep again after this object is destroyed.
  silent_client_monitor(engine& owner, wait_source& queue, const ofi::socket_address& listen_address, reporter report);
  ~silent_client_monitor() { queue_.set_background_work(nullptr); }

 private:
  bool has_pending_work() override;
  void on_busy() override;
  void check_backlog();
  void disconnect_silent_clients();
  void schedule_scan(clock::time_point deadline);
  std::vector<int> list_sockets();

  wait_source& queue_;
  ofi::socket_address address_;
  reporter report_;
  int listener_ = -1;
  descriptor reserved_descriptor_;  // Closed temporarily to list the sockets when descriptors are exhausted.
  clock::time_point next_scan_time_;
  timer scan_timer_;
  timer check_timer_;  // For a busy queue, which never calls `has_pending_work`.
};

}  // namespace weft::detail
