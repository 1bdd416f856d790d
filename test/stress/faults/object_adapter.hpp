// One interface for every type of weft object, so that the fault matrix is data and compiles once.

#pragma once

#include <weft/weft.hpp>

#include <boost/asio/cancellation_signal.hpp>

#include <chrono>
#include <functional>
#include <memory>
#include <string>

namespace weft::test::faults {

namespace asio = boost::asio;

/// A connected type includes its listener and requests. A type that can expose memory includes its grant.
enum class object_type { msg_endpoint, channel, stream, pubsub, rdm, plain_rdm, plain_rdm_zero_copy, buffer_pool };

constexpr bool is_connected(object_type type) { return type <= object_type::stream; }
constexpr bool is_rdm(object_type type) { return type >= object_type::rdm && type <= object_type::plain_rdm_zero_copy; }
/// Whether each side has an address, and is given the other's.
constexpr bool is_symmetric(object_type type) { return is_rdm(type) || type == object_type::pubsub; }
constexpr bool is_plain(object_type type) {
  return type == object_type::plain_rdm || type == object_type::plain_rdm_zero_copy;
}

enum class operation_type {
  open,    ///< The constructors, including the fabric's.
  expose,  ///< Synchronous, like `open`.
  accept,
  next_request,
  accept_request,
  connect,
  send,
  receive,
  receive_message,
  next_size,
  shutdown,
  flush,
  next_event,
  put,
  get,
  put_extents,
  get_extents,
  fence,  ///< After a put.
  fetch_add,
  compare_swap,
  revoke,
  acquire,
};

/// The only handler type. Moving it does not allocate.
struct completion {
  using cancellation_slot_type = asio::cancellation_slot;
  [[nodiscard]] cancellation_slot_type get_cancellation_slot() const noexcept { return slot; }

  void operator()(error_code ec, const auto&... /*results*/) const { (*function)(ec); }

  std::shared_ptr<std::function<void(error_code)>> function;
  asio::cancellation_slot slot{};
};

class object_adapter {
 public:
  /// `host` is the address to listen on or, for a connectionless type, to bind to.
  static std::unique_ptr<object_adapter> create(object_type type, const fabric& owner_fabric, const std::string& host,
                                                std::chrono::milliseconds peer_timeout);

  virtual ~object_adapter() = default;

  /// Starts listening, and returns the address for peers.
  virtual address listen() = 0;

  /// Sets the destination of connects, sends and remote accesses.
  virtual void set_peer_address(const address& peer) = 0;

  /// Creates the grant that `operation_type::revoke` revokes.
  virtual ticket expose(asio::mutable_buffer memory) = 0;

  /// Starts any asynchronous operation that the type supports. A connect or an accept replaces the connection.
  virtual void start(operation_type operation, asio::mutable_buffer memory, completion done) = 0;

  virtual void cancel() = 0;
  virtual void close() = 0;
  [[nodiscard]] virtual bool is_open() const = 0;
  [[nodiscard]] virtual bool uses_shared_memory() const { return false; }

  /// Makes operations block, for types that have no peer to stop.
  virtual void stall() {}

  ticket target;
};

}  // namespace weft::test::faults
