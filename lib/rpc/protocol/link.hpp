#pragma once

#include "rpc/protocol/frames.hpp"

namespace weft::detail::calls {

/// The call protocol's interface to a channel. No function calls back into the protocol.
class link {
 public:
  [[nodiscard]] bool is_writable() const noexcept { return is_writable_; }
  /// Whether the latest frame waits in a batch. The owner of the link is notified when the batch has been sent.
  [[nodiscard]] bool has_batched_frames() const noexcept { return has_batched_frames_; }
  /// Copies and sends one frame. Requires `is_writable()`.
  virtual void send(std::span<const segment> parts, std::size_t size) = 0;
  /// Closes the channel after flushing the frames already sent.
  virtual void close() = 0;

  /// Whether `bytes` of the application's memory still lie within any file that they map.
  virtual bool can_copy(segment /*bytes*/) { return true; }

  // For a client.
  /// Returns a key with `grant_id::none` if the channel has ended.
  virtual grant_key expose(segment memory, remote_access rights) = 0;
  /// Revokes `grant` immediately. Unless the server has released it (`is_released`), this may close a bulk rail.
  virtual void drop_grant(grant_id grant, bool is_released) noexcept = 0;
  /// Precedes `drop_grant` for device memory, which then defers the handler of `op` instead of waiting for a copy.
  virtual void defer_for_grant(grant_id /*grant*/, operation& /*op*/) noexcept {}

  // For a server.
  /// Marks the current frame as a call with large attachments, so it does not count as latency-sensitive traffic.
  virtual void expect_access() noexcept = 0;
  virtual void adopt_key(const attachment_entry& entry) = 0;
  virtual void remove_key(grant_id grant) noexcept = 0;
  /// Starts `op`, which completes exactly once through `on_transferred`.
  virtual void access(remote_transfer& op) = 0;
  /// Returns `bad_address` if the local buffers of a put or get cannot be accessed.
  virtual status check_buffers(const transfer& /*op*/) { return status::ok; }
  virtual void cancel(remote_transfer& op) = 0;
  /// If `op` has device buffers, redirects them to host memory and sets `op.source`. `access` then only copies between
  /// the two.
  virtual status mirror_buffers(remote_transfer& /*op*/) { return status::ok; }

  /// Sends `header` followed by up to `fragment_size` bytes of payload.
  [[gnu::always_inline]] void send(frame_header& header, segment first = {}, segment second = {}) {
    if (second.empty() && first.size() <= header.get_free_bytes()) {
      // The channel is fastest with a single buffer.
      header.out.append(first);
      const segment frame = header.out.get_written();
      return send({&frame, 1}, frame.size());
    }
    const std::array parts{header.out.get_written(), first, second};
    send(parts, parts[0].size() + first.size() + second.size());
  }

  void send_fields(frame_type type, const auto&... fields) {
    frame_header header(type, fields...);
    send(header);
  }

 protected:
  ~link() = default;

  bool is_writable_ = true;
  bool has_batched_frames_ = false;
};

}  // namespace weft::detail::calls
