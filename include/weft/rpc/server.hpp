#pragma once

#include <weft/address.hpp>
#include <weft/detail/listener_operations.hpp>
#include <weft/detail/rpc/handlers.hpp>
#include <weft/fabric.hpp>
#include <weft/prometheus.hpp>
#include <weft/rpc/options.hpp>
#include <weft/rpc/stats.hpp>

#include <boost/asio/execution/executor.hpp>
#include <boost/asio/is_executor.hpp>

#include <memory>
#include <new>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

namespace weft::rpc {

/// Listens for clients, and runs a handler for each of their calls.
///
/// A handler runs on the executor of its connection's fabric, and each coroutine has a strand of its own. If one thread
/// runs that fabric's `io_context`, or the fabric was constructed with a strand, no two of its handlers run
/// concurrently. While a client does not read its replies, the server may pause the strands of that client's calls.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: safe, except for moving and destroying.
class server {
 public:
  using executor_type = boost::asio::any_io_executor;

  /// Starts listening at `bind_address`. The server accepts no call until `async_run` has been started.
  /// @throws setup_error The server cannot listen at the address, or an option is out of range.
  server(const fabric& fabric, const address& bind_address, const server_options& options = {})
      : handle_(fabric, fabric.get_executor(),
                detail::invoke_or_throw([&] { return make_core(fabric, bind_address, options); })) {}

  /// Starts listening at `bind_address`. The server accepts no call until `async_run` has been started.
  /// @param[out] ec If the server cannot listen at the address, or an option is out of range, `ec` holds the error, and
  /// the server is closed.
  server(const fabric& fabric, const address& bind_address, const server_options& options, error_code& ec)
      : handle_(fabric, fabric.get_executor(),
                detail::invoke_or_set_error(ec, [&] { return make_core(fabric, bind_address, options); })) {}

  [[nodiscard]] executor_type get_executor() const noexcept { return handle_.get_executor(); }

  /// Sets the handler that serves a method. The handler is kept until the server and all its calls have ended. Its
  /// signature depends on the method's:
  ///
  /// | Method | Handler |
  /// |---|---|
  /// | `Reply(Request)` | `Reply (call&, Request)`, or `awaitable<Reply> (call&, Request)` |
  /// | `stream<Out>(Request)` | `awaitable<void> (call&, Request, writer<Out>)` |
  /// | `Reply(Request, stream<In>)` | `awaitable<Reply> (call&, Request, reader<In>)` |
  /// | `stream<Out>(Request, stream<In>)` | `awaitable<void> (call&, Request, reader<In>, writer<Out>)` |
  ///
  /// If the method has no request, the handler has no such parameter. If a handler throws, only its own call fails. The
  /// caller gets the code and text of a `failure`, or `error::handler_failed` for any other exception.
  /// @throws setup_error If the method already has a handler, or its name is not 1 to 255 bytes long, the code is
  /// `invalid_argument`.
  template <class Signature, class Handler>
  void handle(const method<Signature>& remote_method, Handler handler) {
    add_method(detail::calls::make_method_handler<Signature>(remote_method.name, std::move(handler),
                                                             detail::calls::no_executor()));
  }

  /// Sets a blocking handler: a plain function that is posted to `executor`, such as a thread pool's, so that the event
  /// loop keeps running. The request is decoded and the reply is encoded there too. The method must have no stream.
  ///
  /// A call that is cancelled or expires while it waits in the executor is not started. A running handler learns of
  /// that from `call::get_stop_token`. `async_run` completes only when the executor has run or destroyed each job.
  /// @throws setup_error As for the other overload.
  template <class Signature, class Executor, class Handler>
  void handle(const method<Signature>& remote_method, Executor executor, Handler handler) {
    constexpr bool is_executor =
        boost::asio::execution::is_executor<Executor>::value || boost::asio::is_executor<Executor>::value;
    static_assert(is_executor, "the second argument of handle must be an executor, such as pool.get_executor()");
    if constexpr (is_executor)
      add_method(detail::calls::make_method_handler<Signature>(remote_method.name, std::move(handler), executor));
  }

  /// Adds a function `void (call&)` that runs before the request is decoded, for each later call or stream that is
  /// about to start its handler. It throws a `failure` to reject the call, which then reaches no further interceptor
  /// and no handler. Interceptors run in the order in which they were added, on the executor of the connection's
  /// fabric.
  template <class Interceptor>
  void add_interceptor(Interceptor interceptor) {
    constexpr bool is_valid = requires(call& view) { requires std::is_void_v<decltype(interceptor(view))>; };
    static_assert(is_valid, "an interceptor takes (rpc::call&), returns void, and throws rpc::failure to reject");
    if constexpr (is_valid) {
      if (handle_.core()) handle_.core()->add_interceptor(std::move(interceptor));
    }
  }

  /// Adds a function `void (const call_record&)` that runs once for each call or stream that ends later,
  /// whether or not it reached a handler. It runs on the executor of the connection's fabric, and before
  /// `async_run` completes. If it throws, the exception is logged.
  template <class Observer>
  void add_completion_observer(Observer observer) {
    constexpr bool is_valid =
        requires(const call_record& record) { requires std::is_void_v<decltype(observer(record))>; };
    static_assert(is_valid, "a completion observer takes (const rpc::call_record&) and returns void");
    if constexpr (is_valid) {
      auto notify = [observer = std::move(observer)](const detail::calls::completed_call& completed) mutable {
        std::optional<call_record> record;
        try {
          record.emplace(detail::calls::make_call_record(completed));
        } catch (const std::bad_alloc&) {
          return false;
        }
        observer(std::as_const(*record));
        return true;
      };
      const auto dispatch = [](const detail::fabric_core& core, auto function) {
        auto& reactor = detail::asio_reactor::from_core(core);
        reactor.uses_loop_executor() ? function() : reactor.get_executor().execute(std::move(function));
      };
      if (handle_.core()) handle_.core()->add_observer({std::move(notify), dispatch});
    }
  }

  /// Serves calls, and completes when the server has shut down or closed, and its last handler has ended. What the
  /// handlers use may then be destroyed. No client can make the operation fail.
  ///
  /// @par Completion signature
  /// `void(error_code)`
  /// @par Errors
  /// - `operation_aborted`: the server was closed before it had shut down.
  /// - `bad_descriptor`: the server was already closed.
  /// @par Cancellation
  /// Only a terminal cancellation works. It closes the server, and the operation still waits for the handlers.
  template <class Token = boost::asio::deferred_t>
  auto async_run(Token&& token = {}) {
    return handle_.launch<detail::plain_op>(std::forward<Token>(token),
                                            [](auto& core, detail::operation& op) { core.run(op); });
  }

  /// Shuts the server down gracefully: releases the port, notifies the clients, and accepts no new call. A call that
  /// was already sent but has not arrived fails with `error::unavailable`. After
  /// `server_options::stream_grace`, so does one whose request is still incomplete, and streams are cancelled.
  ///
  /// @par Completion signature
  /// `void(error_code)`. The operation completes when all calls in progress have been replied to. If the server is
  /// closed, it completes when the last handler has ended.
  /// @par Errors
  /// - `operation_aborted`: the wait was cancelled, or the server was closed meanwhile.
  /// - `bad_descriptor`: the server was already closed.
  /// @par Cancellation
  /// All cancellation types work. A cancellation ends only the wait, and the shutdown continues. To end the remaining
  /// calls, use `close`.
  template <class Token = boost::asio::deferred_t>
  auto async_shutdown(Token&& token = {}) {
    return handle_.launch<detail::plain_op>(std::forward<Token>(token), detail::shutdown_starter());
  }

  /// Closes every connection, and cancels every handler. The clients' calls fail with `error::connection_lost`. A
  /// cancelled coroutine still runs to its end, and `async_run` waits for that. Destroying the server closes it in the
  /// same way.
  void close() noexcept { handle_.close(); }

  /// Distributes new connections over `fabrics`, round-robin. Each fabric's threads run the handlers for its
  /// connections, so handlers may then run concurrently.
  /// @throws setup_error Not all of `fabrics` have the `tls_options` of the server's fabric.
  void spread_over(const std::vector<fabric>& fabrics) {
    detail::invoke_or_throw([&] { detail::spread_over(handle_, fabrics); });
  }

  /// Returns the bound address, with the actual port.
  [[nodiscard]] address local_address() const { return handle_.local_address(); }

  /// Returns the counts of calls, errors and latencies for each method. To export them, pass them to `to_prometheus`,
  /// or put them in `prometheus_metrics::servers`.
  [[nodiscard]] server_stats stats() const { return handle_.query(&detail::calls::server_core::stats); }

 private:
  static std::shared_ptr<detail::calls::server_core> make_core(const fabric& fabric, const address& bind_address,
                                                               const server_options& options) {
    return detail::calls::make_server_core(detail::access::core(fabric), detail::access::value(bind_address), options);
  }

  void add_method(std::unique_ptr<detail::calls::method_core> entry) {
    if (handle_.core()) detail::invoke_or_throw([&] { handle_.core()->add_method(std::move(entry)); });
  }

  detail::io_handle<detail::calls::server_core> handle_;
};

}  // namespace weft::rpc
