// What a session needs to know about device memory. lib/channel/device does the rest.

#pragma once

#include <weft/detail/core/channel_core.hpp>

#include <memory>

#include "base/bytes.hpp"

namespace weft::detail::protocol {

class job;

class completion_sink {
 public:
  /// Completes an operation, which must be unlinked.
  virtual void complete(operation& op, status result) = 0;

 protected:
  ~completion_sink() = default;
};

/// A put or get that moves a part of a device transfer. `is_overhead` distinguishes it.
struct internal_access : remote_transfer {
  internal_access() noexcept { is_overhead = true; }

  bool has_device_buffers = false;  ///< If so, it fails with `not_supported` unless a NIC can access them.
};

/// A receive of an owned message, on behalf of one into device memory. `is_overhead` distinguishes it. A message that
/// is not claimed early goes directly to `device_buffers`, and `bytes` then stays null.
///
/// Once the message is claimed, those buffers hold its only copy, so a cancellation does not end the receive. It still
/// succeeds, unless the sender withdraws the message.
struct internal_receive : receive_operation {
  std::span<const segment> device_buffers;
  std::size_t capacity = 0;
  std::shared_ptr<void> lifetime;  ///< Its result is processed when no copy into `device_buffers` shares this.
  std::size_t claimed_size = 0;    ///< Set by a cancellation while the receive waits only for the sender's commit.
};

/// Performs the jobs that have device memory on either side. No function starts or cancels an operation of the session.
class device_transport {
 public:
  /// Performs `transfer_job` on the grant of `target`, at `offset`. Returns false if it involves no device memory.
  virtual bool try_start(job& transfer_job, const remote_range& target, std::uint64_t offset) = 0;
  /// Throws `failure`.
  virtual void on_frame(const_segment payload) = 0;
  /// A `partial_pull` may have finished.
  virtual void on_pull_progress() noexcept = 0;
  /// Every job must finish as soon as its internal accesses and its copies have. Returns false if a copy is still
  /// running, and `session::on_device_copies_ended` then follows.
  virtual bool try_end_copies(status cause) noexcept = 0;

 protected:
  ~device_transport() = default;
};

}  // namespace weft::detail::protocol
