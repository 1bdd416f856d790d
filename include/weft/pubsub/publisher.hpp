#pragma once

#include <weft/address.hpp>
#include <weft/buffer_pool.hpp>
#include <weft/detail/pubsub_operations.hpp>
#include <weft/fabric.hpp>
#include <weft/pubsub/options.hpp>
#include <weft/pubsub/stats.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

namespace weft {

/// Sends publications to the subscribers of their topics. Each subscriber receives its publications once, in the order
/// in which they were published.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: safe, except for moving and destroying.
class publisher {
 public:
  /// The type of the executor for handlers that have no associated executor.
  using executor_type = boost::asio::any_io_executor;

  /// Starts accepting subscribers at `bind_address`. A wildcard address serves every NIC port.
  /// @throws setup_error The publisher cannot listen at the address, or an option is out of range.
  publisher(const fabric& fabric, const address& bind_address, const publisher_options& options = {})
      : handle_(fabric, fabric.get_executor(),
                detail::invoke_or_throw([&] { return make_core(fabric, bind_address, options); })) {}

  /// Starts accepting subscribers at `bind_address`. A wildcard address serves every NIC port.
  /// @param[out] ec If the publisher cannot listen at the address, or an option is out of range, `ec` holds the error,
  /// and the publisher is closed.
  publisher(const fabric& fabric, const address& bind_address, const publisher_options& options, error_code& ec)
      : handle_(fabric, fabric.get_executor(),
                detail::invoke_or_set_error(ec, [&] { return make_core(fabric, bind_address, options); })) {}

  /// Returns the executor for handlers that have no associated executor.
  [[nodiscard]] executor_type get_executor() const noexcept { return handle_.get_executor(); }

  /// Returns the address that the publisher listens on.
  [[nodiscard]] address local_address() const { return handle_.local_address(); }

  /// Publishes a copy of `buffers` on `topic`. It waits while a subscriber of that topic has a full queue and
  /// `overflow_policy::block_publisher`, and behind earlier publications that wait. One of more than 8 KiB also
  /// waits while such a subscriber's connection is saturated, which saves a copy.
  ///
  /// @par Completion signature
  /// `void(error_code)`. The publication has been sent or queued for every subscriber of the topic, if there is any.
  /// @par Errors
  /// - `message_size`: the publication is longer than `max_publication_size`.
  /// - `bad_address`: the buffers, if they have 64 KiB or more, are not readable memory.
  /// - `not_supported`: the buffers are in a region of CUDA memory.
  /// - `broken_pipe`: `async_shutdown` has been started.
  /// - `bad_descriptor`: the publisher has been closed.
  /// @par Cancellation
  /// All cancellation types work. A publication that fails or is cancelled reaches no subscriber.
  /// @par Buffers
  /// The buffers must stay valid until the operation completes.
  template <detail::const_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_publish(std::uint64_t topic, const Buffers& buffers, Token&& token = {}) {
    const auto start = [topic](core_type& core, detail::pubsub::publish_operation& op) {
      op.topic = topic;
      core.publish(op);
    };
    return handle_.launch<publish_op>(std::forward<Token>(token), start, buffers);
  }

  /// Publishes the first `size` bytes of `block` on `topic`, and waits as the other overload does.
  ///
  /// If the pool belongs to this fabric and has `remote_access::read`, a subscriber on this host reads the block in
  /// place, and an RDMA NIC reads it with no registration. The block returns to its pool when every such subscriber has
  /// destroyed its `publication` or has exited. A subscriber with `overflow_policy::drop_oldest` gets a copy.
  ///
  /// @par Completion signature
  /// `void(error_code)`
  /// @par Errors
  /// - `invalid_argument`: `block` is empty, or smaller than `size`.
  /// - `message_size`: `size` exceeds `max_publication_size`.
  /// - `broken_pipe`: `async_shutdown` has been started.
  /// - `bad_descriptor`: the publisher has been closed.
  /// @par Cancellation
  /// All cancellation types work. After a failure or a cancellation the block returns to its pool.
  template <class Token = boost::asio::deferred_t>
  auto async_publish(std::uint64_t topic, lease block, std::size_t size, Token&& token = {}) {
    auto start = [topic, size, block = std::move(block)](core_type& core,
                                                         detail::pubsub::publish_operation& op) mutable {
      op.topic = topic;
      op.size = size;
      op.block = detail::access::take_block(block);
      op.is_lease = true;
      core.publish(op);
    };
    return handle_.launch<publish_op>(std::forward<Token>(token), std::move(start));
  }

  /// Publishes a copy of `buffers` if that needs no wait, without suspending. Use it as
  /// `if (!source.try_publish(topic, buffer)) co_await source.async_publish(topic, buffer);`.
  ///
  /// @returns True, as if `async_publish` had succeeded. False, with nothing published, if that would wait or fail, or
  /// once the caller has kept the event loop for a time slice.
  template <detail::const_buffers Buffers>
  [[nodiscard]] bool try_publish(std::uint64_t topic, const Buffers& buffers) {
    core_type* const core = handle_.core().get();
    return core && detail::call_with_segments(buffers, [=](auto segments, std::size_t size) {
             return core->try_publish(topic, segments, size);
           });
  }

  /// Waits until at least `count` connected subscribers have a subscription.
  ///
  /// @par Completion signature
  /// `void(error_code)`
  /// @par Errors
  /// - `invalid_argument`: `count` exceeds `publisher_options::max_subscribers`.
  /// - `broken_pipe`: `async_shutdown` has been started.
  /// - `bad_descriptor`: the publisher has been closed.
  /// @par Cancellation
  /// All cancellation types work.
  template <class Token = boost::asio::deferred_t>
  auto async_wait_for_subscribers(std::size_t count, Token&& token = {}) {
    const auto start = [count](core_type& core, detail::pubsub::count_operation& op) {
      op.count = count;
      core.wait_for_subscribers(op);
    };
    return handle_.launch<detail::status_op<detail::pubsub::count_operation>>(std::forward<Token>(token), start);
  }

  /// Ends the stream: subscribers receive every earlier publication, and then `eof`. The publisher listens until the
  /// shutdown ends, which is at least `publisher_options::linger` after it has lost a subscriber, so that this one can
  /// connect again and get `eof` too.
  ///
  /// @par Completion signature
  /// `void(error_code)`. Every subscriber's process has everything, or its connection has ended, so this process may
  /// exit. A subscriber with `overflow_policy::drop_oldest` is awaited only for `publisher_options::linger`.
  /// @par Errors
  /// - `bad_descriptor`: the publisher has been closed.
  /// @par Cancellation
  /// A terminal cancellation ends the wait, but not the shutdown.
  template <class Token = boost::asio::deferred_t>
  auto async_shutdown(Token&& token = {}) {
    return handle_.launch<detail::plain_op>(std::forward<Token>(token), detail::shutdown_starter());
  }

  /// Completes all pending operations with `operation_aborted`.
  void cancel() { handle_.cancel(); }

  /// Aborts the pending operations and stops listening. Queued publications are delivered for up to
  /// `publisher_options::linger`. Subscribers then get no `eof`: they connect again, as they do after a crash.
  /// Destroying the publisher closes it in the same way.
  void close() noexcept { handle_.close(); }

  /// Returns a description of the latest operation that failed because of its arguments.
  [[nodiscard]] std::string error_text() const { return handle_.query(&core_type::get_error_text); }

  /// Returns the counters, with each subscriber's backlog and drops.
  [[nodiscard]] publisher_stats stats() const { return handle_.query(&core_type::stats); }

 private:
  using core_type = detail::pubsub::publisher_core;
  using publish_op = detail::status_op<detail::pubsub::publish_operation>;

  static std::shared_ptr<core_type> make_core(const fabric& fabric, const address& bind_address,
                                              const publisher_options& options) {
    return detail::pubsub::make_publisher_core(detail::access::core(fabric), detail::access::value(bind_address),
                                               options);
  }

  detail::io_handle<core_type> handle_;
};

}  // namespace weft
