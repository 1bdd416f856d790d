#pragma once

#include "channel/device/device_initiator.hpp"
#include "channel/device/device_target.hpp"

namespace weft::detail::device {

/// The device transfers of one connection, in both roles. It exists only once either side has used device memory.
class device_link final : public protocol::device_transport, private protocol::completion_sink {
 public:
  device_link(engine& io_engine, protocol::session& session, const connection_info& info,
              device_target::window_exposer expose_window);

  bool try_start(protocol::job& transfer_job, const remote_range& target, std::uint64_t offset) override {
    return initiator_.try_start(transfer_job, target, offset);
  }
  void on_frame(const_segment payload) override;
  void on_pull_progress() noexcept override { initiator_.on_pull_progress(); }
  bool try_end_copies(status cause) noexcept override;
  /// All rails are closed. Afterwards the destructor needs no lock.
  void on_session_ended() noexcept;

 private:
  void complete(operation& op, status result) override;
  void make_progress();

  task progress_task_{[this] { make_progress(); }};
  link_context context_;
  device_initiator initiator_{context_};
  device_target target_;
};

}  // namespace weft::detail::device
