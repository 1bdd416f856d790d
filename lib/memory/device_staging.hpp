// Messages in device memory, for code that handles only host memory. Everything here requires the fabric's lock.

#pragma once

#include <weft/detail/core/channel_core.hpp>

#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "base/bytes.hpp"
#include "engine/engine.hpp"
#include "memory/device_copy.hpp"

namespace weft::detail {

/// Host memory that stands in for a transfer's buffers.
class host_mirror {
 public:
  /// Redirects `op.buffers` to a mirror of their first `size` bytes, with one buffer for each if `keeps_boundaries`.
  /// Throws `failure`.
  host_mirror(transfer& op, device_usage usage, std::size_t size, bool keeps_boundaries = false);
  host_mirror(const host_mirror&) = delete;
  host_mirror& operator=(const host_mirror&) = delete;

  /// Copies the first `size` bytes, from or to the original buffers.
  [[nodiscard]] std::unique_ptr<device_copy> start_copy(engine& owner, copy_direction direction, std::size_t size,
                                                        std::function<void()> on_finished) const;

 private:
  device_usage usage_;
  std::span<const segment> original_buffers_;
  message_bytes bytes_;
  std::vector<segment> buffers_;
};

/// Allocates memory to stage `size` bytes. Throws `failure`.
message_bytes allocate_staging_buffer(std::size_t size);

/// A send that the peer gets from a grant. The grant's offsets are those of the message.
struct granted_message {
  std::span<const segment> buffers;
  std::size_t size = 0;
  device_usage usage;
  std::function<void(const failure&)> on_copy_error;
  buffer_cursor cursor{};
};

/// Keeps sends in order while those from device memory are copied to the host.
class device_send_queue final : private closable {
 public:
  class consumer {
   public:
    /// Continues a send. It has host buffers, or else `op.remote.key` is the grant from which the peer must get it.
    /// `op.remote.address` is then 1 if it has several buffers, which no key can cover.
    virtual void submit_send(transfer& op) = 0;
    virtual void fail_send(transfer& op, const failure& cause) = 0;
    /// Cancels a submitted send.
    virtual void cancel_send(transfer& /*op*/) {}
    /// Every send has been submitted.
    virtual void on_sends_submitted() {}

   protected:
    ~consumer() = default;
  };

  struct settings {
    /// A longer send is shortened, as on a stream.
    std::size_t max_staged_size = std::numeric_limits<std::size_t>::max();
    /// A longer send gets a grant instead of a copy.
    std::size_t max_copied_size = std::numeric_limits<std::size_t>::max();
  };

  device_send_queue(engine& io_engine, consumer& next, settings limits);
  ~device_send_queue() override;

  [[nodiscard]] bool empty() const noexcept { return waiting_.empty(); }
  /// `op` must have been started.
  void push(transfer& op);
  /// Returns false unless `op` is the first send. The caller can complete any other, which only unlinks it.
  bool cancel(operation& op);
  void cancel_all() noexcept;
  /// As `cancel_all`, for good. Afterwards the destructor needs no lock.
  void close() noexcept;

 private:
  class staged_send;

  void submit_waiting();
  void stage_first(transfer& op, device_usage usage);
  void on_copied();
  void force_close() noexcept override { close(); }

  engine& engine_;
  consumer& consumer_;
  const settings settings_;
  device_table& devices_;
  list<operation> waiting_;
  std::unique_ptr<device_copy> copy_;  // Of the first waiting send.
  bool is_first_cancelled_ = false;
  list<staged_send, staged_send> staged_sends_;
  std::size_t staged_size_ = 0;
  task submit_task_{[this] { submit_waiting(); }};
};

}  // namespace weft::detail
