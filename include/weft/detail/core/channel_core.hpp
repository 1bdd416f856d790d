#pragma once

#include <weft/channel_options.hpp>
#include <weft/detail/core/connection_core.hpp>
#include <weft/detail/core/listener_core.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace weft::detail {

/// Whether a connection carries messages or a byte stream. Both ends must use the same value.
enum class framing : std::uint8_t { messages, bytes };

struct node_deleter {
  void operator()(std::byte* memory) const noexcept { free_node(memory, size); }
  std::size_t size = 0;
};

/// The storage of a `message`.
using message_bytes = std::unique_ptr<std::byte, node_deleter>;

struct receive_operation;

/// The compiled implementation of a `channel` or `stream`.
///
/// A receive becomes ready when data is available, but consumes the data only immediately before its handler runs, so a
/// cancellation in between loses no data.
class channel_core : public connection_core {
 public:
  virtual void connect(operation& op, std::vector<location> peers) = 0;
  virtual void send(transfer& op) = 0;
  virtual void receive(receive_operation& op) = 0;
  /// These do nothing unless they succeed at once. `size` is the total size of `buffers`.
  virtual bool try_send(std::span<const segment> buffers, std::size_t size) = 0;
  /// Returns the message's size, or `no_message`. GCC returns an `optional` through memory, which stalls the caller.
  virtual std::size_t try_receive(std::span<const segment> buffers, std::size_t size) = 0;
  static constexpr std::size_t no_message = SIZE_MAX;
  /// Fills in the result of a receive that has `needs_dispatch` set. The poll loop does this for other receives.
  /// Returns false if a device copy still uses its buffers. It then becomes ready again, possibly before this returns.
  virtual bool try_take_result(receive_operation& op) = 0;
  /// Releases a receive that is destroyed before `try_take_result`.
  virtual void abandon(receive_operation& op) noexcept = 0;

  virtual void shutdown(operation& op) = 0;
  /// Shuts down the selected directions without waiting.
  virtual status shutdown_now(bool stop_sending, bool stop_receiving) = 0;
  /// Closes immediately, without lingering and without sending a close frame.
  virtual void abort() noexcept = 0;

  /// The number of bytes that a read would return without waiting for the peer application.
  virtual std::size_t available() = 0;
  virtual std::vector<rail_stats> get_rail_stats() = 0;
};

struct receive_operation : transfer {
  enum class receive_mode : std::uint8_t {
    owned_message,  ///< The next message, returned in `bytes`.
    fill_buffers,   ///< The next message, or some bytes of a stream, copied to `buffers`.
    next_size,
  };

  receive_operation() = default;
  [[gnu::always_inline]] ~receive_operation() {
    if (channel) channel->abandon(*this);
  }

  std::shared_ptr<channel_core> channel;  ///< Set from initiation until `try_take_result`, if `needs_dispatch`.
  message_bytes bytes;
  receive_mode mode = receive_mode::fill_buffers;
};

std::shared_ptr<channel_core> make_channel_core(const std::shared_ptr<fabric_core>& fabric, framing kind,
                                                const channel_options& options);

/// Throws `failure`.
std::shared_ptr<listener_core> make_channel_listener_core(const std::shared_ptr<fabric_core>& fabric,
                                                          const location& listen_address, framing kind,
                                                          const channel_options& options);

}  // namespace weft::detail
