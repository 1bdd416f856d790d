#pragma once

#include <weft/address.hpp>
#include <weft/detail/pubsub_operations.hpp>
#include <weft/fabric.hpp>
#include <weft/pubsub/options.hpp>
#include <weft/pubsub/publication.hpp>
#include <weft/pubsub/stats.hpp>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace weft {

/// Receives the publications of one `publisher` on the topics that it subscribes to. It connects on first use, and
/// keeps trying until the publisher runs. After a lost connection it connects and subscribes again.
///
/// Operations wait while the publisher is unreachable. They fail only if it gives an answer that a retry would not
/// change, and the next operation then connects again:
/// - `access_denied`: the publisher does not allow `overflow_policy::block_publisher`.
/// - `connection_refused`: the publisher has `max_subscribers`.
/// - `error::authentication_failed`, `error::version_mismatch`, `error::not_weft` or `error::malformed_frame`.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: safe, except for moving and destroying.
class subscriber {
 public:
  /// The type of the executor for handlers that have no associated executor.
  using executor_type = boost::asio::any_io_executor;

  /// Constructs a subscriber of the publisher at `source`.
  /// @throws setup_error If an option is out of range, the code is `invalid_argument`.
  subscriber(const fabric& fabric, const address& source, const subscriber_options& options = {})
      : subscriber(fabric, std::array{source}, options) {}

  /// Constructs a subscriber of the publisher at `source`.
  /// @param[out] ec If an option is out of range, `ec` is `invalid_argument`, and the subscriber is closed.
  subscriber(const fabric& fabric, const address& source, const subscriber_options& options, error_code& ec)
      : subscriber(fabric, std::array{source}, options, ec) {}

  /// Constructs a subscriber that opens a rail to each of 1 to 8 addresses of one publisher. While one rail is up,
  /// the loss of another loses nothing.
  /// @throws setup_error If an option or the number of addresses is out of range, the code is `invalid_argument`.
  template <detail::address_range Addresses>
  subscriber(const fabric& fabric, const Addresses& sources, const subscriber_options& options = {})
      : handle_(fabric, fabric.get_executor(),
                detail::invoke_or_throw([&] { return make_core(fabric, sources, options); })) {}

  /// Constructs a subscriber that opens a rail to each of 1 to 8 addresses of one publisher.
  /// @param[out] ec If an option or the number of addresses is out of range, `ec` is `invalid_argument`, and the
  /// subscriber is closed.
  template <detail::address_range Addresses>
  subscriber(const fabric& fabric, const Addresses& sources, const subscriber_options& options, error_code& ec)
      : handle_(fabric, fabric.get_executor(),
                detail::invoke_or_set_error(ec, [&] { return make_core(fabric, sources, options); })) {}

  /// Returns the executor for handlers that have no associated executor.
  [[nodiscard]] executor_type get_executor() const noexcept { return handle_.get_executor(); }

  /// Adds the topics from `first_topic` to `last_topic`, inclusive. A topic that is in several ranges arrives once.
  ///
  /// @par Completion signature
  /// `void(error_code)`. The publisher has the subscription, so every later publication in the range will arrive.
  /// @par Errors
  /// - `invalid_argument`: `first_topic` exceeds `last_topic`.
  /// - `no_buffer_space`: the subscriber would have more than `max_subscription_ranges`.
  /// - `eof`: the publisher has shut down.
  /// - `bad_descriptor`: the subscriber has been closed.
  /// - The publisher's refusal, as the class describes. The range is requested again on the next connection.
  /// @par Cancellation
  /// A terminal cancellation ends the wait. The range stays requested.
  template <class Token = boost::asio::deferred_t>
  auto async_subscribe(std::uint64_t first_topic, std::uint64_t last_topic, Token&& token = {}) {
    return detail::pubsub::launch_subscription_change(handle_, {first_topic, last_topic}, true,
                                                      std::forward<Token>(token));
  }

  /// Removes the topics from `first_topic` to `last_topic`, inclusive, whichever ranges have added them.
  ///
  /// @par Completion signature
  /// `void(error_code)`. No later publication in the range will arrive. Earlier ones still do.
  /// @par Errors
  /// - `invalid_argument`: `first_topic` exceeds `last_topic`.
  /// - `no_buffer_space`: splitting a range would exceed `max_subscription_ranges`.
  /// - `eof`: the publisher has shut down.
  /// - `bad_descriptor`: the subscriber has been closed.
  /// - The publisher's refusal, as the class describes.
  /// @par Cancellation
  /// A terminal cancellation ends the wait. The range stays removed.
  template <class Token = boost::asio::deferred_t>
  auto async_unsubscribe(std::uint64_t first_topic, std::uint64_t last_topic, Token&& token = {}) {
    return detail::pubsub::launch_subscription_change(handle_, {first_topic, last_topic}, false,
                                                      std::forward<Token>(token));
  }

  /// Receives the next publication. Receives complete in FIFO order.
  ///
  /// @par Completion signature
  /// `void(error_code, publication)`
  /// @par Errors
  /// - `eof`: the publisher has shut down, and every publication has been received or counted as dropped.
  /// - `connection_reset`: reported once before `eof`, if a connection was lost and no publication followed that could
  ///   mark the gap.
  /// - `bad_descriptor`: the subscriber has been closed.
  /// - The publisher's refusal, as the class describes.
  /// @par Cancellation
  /// All cancellation types work, and lose no publication.
  template <class Token = boost::asio::deferred_t>
  auto async_receive(Token&& token = {}) {
    using publication_op = detail::pubsub::publication_op;
    return handle_.launch<publication_op>(std::forward<Token>(token), [this](core_type& core, publication_op& op) {
      op.core = handle_.core();
      core.receive(op);
    });
  }

  /// Receives the next publication if it has arrived, without suspending.
  ///
  /// @returns `std::nullopt` if `async_receive` would wait, would follow a pending receive or would fail, or once the
  /// caller has kept the event loop for a time slice.
  [[nodiscard]] std::optional<publication> try_receive() {
    detail::pubsub::delivery taken;
    if (!handle_.core() || !handle_.core()->try_receive(taken)) return std::nullopt;
    return detail::pubsub::to_publication(std::move(taken));
  }

  /// Completes all pending operations with `operation_aborted`.
  void cancel() { handle_.cancel(); }

  /// Aborts the pending operations, discards unread publications and disconnects. Publications that have been received
  /// stay valid. Destroying the subscriber closes it in the same way.
  void close() noexcept { handle_.close(); }

  /// Returns a description of the latest failure, such as why the publisher is unreachable.
  [[nodiscard]] std::string error_text() const { return get_connection_info().error_text; }

  /// Returns the provider of the current connection, such as `verbs` or `shm`. Empty if there is no connection.
  [[nodiscard]] std::string provider() const { return get_connection_info().provider; }

  /// Returns the identity in the publisher's TLS certificate. Empty if there is no connection or no certificate.
  [[nodiscard]] std::string get_peer_identity() const { return get_connection_info().peer_identity; }

  /// Returns the state and counters of each rail of the current connection.
  [[nodiscard]] std::vector<rail_stats> rails() const { return handle_.query(&core_type::get_rail_stats); }

  /// Returns the counters.
  [[nodiscard]] subscriber_stats stats() const { return handle_.query(&core_type::stats); }

 private:
  using core_type = detail::pubsub::subscriber_core;

  template <class Addresses>
  static std::shared_ptr<core_type> make_core(const fabric& fabric, const Addresses& sources,
                                              const subscriber_options& options) {
    std::vector<detail::location> locations;
    for (const address& source : sources) locations.push_back(detail::access::value(source));
    return detail::pubsub::make_subscriber_core(detail::access::core(fabric), std::move(locations), options);
  }

  [[nodiscard]] detail::connection_info get_connection_info() const {
    return handle_.query(&core_type::get_connection_info);
  }

  detail::io_handle<core_type> handle_;
};

}  // namespace weft
