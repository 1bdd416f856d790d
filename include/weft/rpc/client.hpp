#pragma once

#include <weft/address.hpp>
#include <weft/detail/rpc/client_operations.hpp>
#include <weft/detail/rpc/method_checks.hpp>
#include <weft/fabric.hpp>
#include <weft/rpc/call_options.hpp>
#include <weft/rpc/client_stream.hpp>
#include <weft/rpc/method.hpp>
#include <weft/rpc/options.hpp>
#include <weft/rpc/reader.hpp>

#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace weft::rpc {

/// Makes calls to an `rpc::server`, or to several replicas of one, over one channel for each server. The client
/// connects on first use, and connects again if a connection is lost.
///
/// Each call goes to the better of two connected servers. If that server refuses it as `unavailable` or `overloaded`,
/// the call moves to another one. It tries each server at most once, and never runs twice. With several servers, or
/// without `wait_for_ready`, a call that still waits in the client at its deadline fails with its last refusal or with
/// `unavailable`, instead of `timed_out`.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: safe, except for moving and destroying.
class client {
 public:
  using executor_type = boost::asio::any_io_executor;

  /// Constructs a client for the server at the address `server`. The client connects on first use, so the server need
  /// not be running yet.
  /// @throws setup_error If an option is out of range, the code is `invalid_argument`.
  client(const fabric& fabric, const address& server, const client_options& options = {})
      : client(fabric, std::vector{server}, options) {}

  /// Constructs a client for the server at the address `server`. The client connects on first use, so the server need
  /// not be running yet.
  /// @param[out] ec If an option is out of range, `ec` is `invalid_argument`, and the client is closed.
  client(const fabric& fabric, const address& server, const client_options& options, error_code& ec)
      : client(fabric, std::vector{server}, options, ec) {}

  /// Constructs a client for the replicas at the addresses `servers`. Each address of a host name is a replica too.
  /// Addresses that lead to one server count once.
  /// @throws setup_error If `servers` is empty or an option is out of range, the code is `invalid_argument`.
  client(const fabric& fabric, const std::vector<address>& servers, const client_options& options = {})
      : handle_(fabric, fabric.get_executor(),
                detail::invoke_or_throw([&] { return make_core(fabric, servers, options); })) {}

  /// Constructs a client for the replicas at the addresses `servers`. Each address of a host name is a replica too.
  /// Addresses that lead to one server count once.
  /// @param[out] ec If `servers` is empty or an option is out of range, `ec` is `invalid_argument`, and the client is
  /// closed.
  client(const fabric& fabric, const std::vector<address>& servers, const client_options& options, error_code& ec)
      : handle_(fabric, fabric.get_executor(),
                detail::invoke_or_set_error(ec, [&] { return make_core(fabric, servers, options); })) {}

  [[nodiscard]] executor_type get_executor() const noexcept { return handle_.get_executor(); }

  /// Calls a method on the server, which runs it at most once. If the token is a `with_timeout`, its duration is sent
  /// to the server as the call's deadline. Asio's `cancel_after` cancels the call without sending one.
  ///
  /// @par Completion signature
  /// `void(error_code, Reply)`, or `void(error_code)` if `Reply` is `void`.
  /// @par Errors
  /// - `error::unavailable`, `error::overloaded` or `error::unknown_method`: the call has not run.
  /// - `weft::error::version_mismatch`: the server has another major protocol version, so nothing has run.
  /// - `weft::error::authentication_failed`: the TLS handshake has failed, so nothing has run.
  /// - `error::connection_lost`: the connection ended, and the call may have run.
  /// - `error::bad_message`: the request cannot be encoded or decoded as its type, so the call has not run.
  /// - `message_size`: the request is longer than the server's `max_message_size`, so the call has not run.
  /// - `bad_address`: a `readable` or `writable` of the request is not accessible memory. The call has not run,
  ///   unless a mapped file was truncated after it started.
  /// - `error::bad_reply`: the call has run, but its reply cannot be encoded or decoded as its type, or is longer than
  ///   the client's `max_message_size`.
  /// - A code of `failure_category()`: the server's handler threw a `failure`.
  /// - `error::handler_failed`: the server's handler threw something else.
  /// - `timed_out`: the caller's own deadline has passed. No other cause gives this error.
  /// - `bad_descriptor`: the client has been closed.
  ///
  /// After a failure, `error_text()` may have details.
  /// @par Cancellation
  /// Until the request has been sent, all cancellation types work. After that, only a terminal cancellation works. It
  /// cancels the server's handler, which may already have had any of its effects. If the server has access to the
  /// call's memory, it gets 30 ms to release the memory before the client revokes it.
  /// @par Buffers
  /// The request is encoded before this function returns. The memory of each `readable` and `writable` in it must stay
  /// valid until the call completes. Then, whatever the result, the server has no access to that memory.
  template <detail::calls::takes_request Signature, detail::calls::call_token Token = boost::asio::deferred_t>
  auto async_call(const method<Signature>& remote_method, const detail::calls::request_of<Signature>& request,
                  Token&& token = {}) {
    return launch_call(remote_method, request, nullptr, std::forward<Token>(token));
  }

  /// As above, with metadata. The options are encoded before this function returns. If they break their limits, the
  /// call fails with `invalid_argument` for a key's size, or with `message_size` for the total, and has not run.
  template <detail::calls::takes_request Signature, class Token = boost::asio::deferred_t>
  auto async_call(const method<Signature>& remote_method, const detail::calls::request_of<Signature>& request,
                  const call_options& options, Token&& token = {}) {
    return launch_call(remote_method, request, &options, std::forward<Token>(token));
  }

  /// As above, for a method without a request.
  template <class Reply, detail::calls::call_token Token = boost::asio::deferred_t>
  auto async_call(const method<Reply()>& remote_method, Token&& token = {}) {
    return launch_call(remote_method, {}, nullptr, std::forward<Token>(token));
  }

  /// As above, for a method without a request, and with metadata.
  template <class Reply, class Token = boost::asio::deferred_t>
  auto async_call(const method<Reply()>& remote_method, const call_options& options, Token&& token = {}) {
    return launch_call(remote_method, {}, &options, std::forward<Token>(token));
  }

  /// Calls a method that has a stream of values, and completes with the client's end of it. A `with_timeout` token
  /// limits only the opening, not the life of the stream.
  ///
  /// | Method | `Stream` |
  /// |---|---|
  /// | `stream<Out>(Request)` | `reader<Out>` |
  /// | `Reply(Request, stream<In>)` | `client_stream<Reply, In>` |
  /// | `stream<Out>(Request, stream<In>)` | `bidirectional_stream<Out, In>` |
  ///
  /// @par Completion signature
  /// `void(error_code, Stream)`. The operation completes when the server's handler starts.
  /// @par Errors
  /// - `error::unavailable`, `error::overloaded`, `error::unknown_method` or `error::bad_message`: the server's handler
  ///   has not run.
  /// - `weft::error::version_mismatch`: the server has another major protocol version, so nothing has run.
  /// - `weft::error::authentication_failed`: the TLS handshake has failed, so nothing has run.
  /// - `error::connection_lost`: the connection ended, and the server's handler may have run.
  /// - `message_size`: the request is longer than the server's `max_message_size`.
  /// - `timed_out`: the caller's own deadline has passed.
  /// - `bad_descriptor`: the client has been closed.
  ///
  /// An interceptor's exception fails the opening as a handler's would fail a call. If the server's handler itself
  /// fails, the stream's operations report that.
  /// @par Cancellation
  /// Until the request has been sent, all cancellation types work. After that, only a terminal cancellation works, and
  /// it cancels the server's handler.
  /// @par Buffers
  /// The request is encoded before this function returns. The memory of each `readable` and `writable` in it must stay
  /// valid until the opening has failed, a read or `async_finish` has reported the end, or the stream is closed.
  template <detail::calls::takes_request Signature, detail::calls::call_token Token = boost::asio::deferred_t>
  auto async_open(const method<Signature>& remote_method, const detail::calls::request_of<Signature>& request,
                  Token&& token = {}) {
    return launch_open(remote_method, request, nullptr, std::forward<Token>(token));
  }

  /// As above, with metadata, as for `async_call`.
  template <detail::calls::takes_request Signature, class Token = boost::asio::deferred_t>
  auto async_open(const method<Signature>& remote_method, const detail::calls::request_of<Signature>& request,
                  const call_options& options, Token&& token = {}) {
    return launch_open(remote_method, request, &options, std::forward<Token>(token));
  }

  /// As above, for a method without a request.
  template <class Reply, detail::calls::call_token Token = boost::asio::deferred_t>
  auto async_open(const method<Reply()>& remote_method, Token&& token = {}) {
    return launch_open(remote_method, {}, nullptr, std::forward<Token>(token));
  }

  /// As above, for a method without a request, and with metadata.
  template <class Reply, class Token = boost::asio::deferred_t>
  auto async_open(const method<Reply()>& remote_method, const call_options& options, Token&& token = {}) {
    return launch_open(remote_method, {}, &options, std::forward<Token>(token));
  }

  /// Cancels every pending `async_call` and `async_open` of this client, and every pending operation of its streams.
  void cancel() { handle_.cancel(); }

  /// Aborts every call and stream immediately, and closes the connections. Later calls fail with `bad_descriptor`.
  /// Destroying the client closes it in the same way.
  void close() noexcept { handle_.close(); }

  /// Returns a description of the latest failure that its error code does not fully explain, such as why the server is
  /// unavailable.
  [[nodiscard]] std::string error_text() const { return get_connection_info().error_text; }

  /// Returns the name of the provider that carries the latest connection, such as `verbs` or `tcp`. If the client is
  /// not connected, the name is empty.
  [[nodiscard]] std::string provider() const { return get_connection_info().provider; }

  /// Returns the identity in the certificate of the latest connection's server. It is empty without a certificate, or
  /// if the client is not connected.
  [[nodiscard]] std::string get_peer_identity() const { return get_connection_info().peer_identity; }

  /// Returns the traffic counts, summed over all the connections that the client has had.
  [[nodiscard]] traffic_stats stats() const { return handle_.query(&detail::calls::client_core::stats); }

 private:
  template <class Signature, class Token>
  auto launch_call(const method<Signature>& remote_method, const detail::calls::request_of<Signature>& request,
                   const call_options* options, Token&& token) {
    using traits = detail::calls::method_traits<Signature>;
    static_assert(!traits::is_valid || traits::kind == detail::calls::method_kind::unary,
                  "this method has a stream, so start it with async_open");
    using op_type = detail::calls::decoding_op<typename traits::output, detail::calls::call_op>;
    return launch<op_type>(remote_method, request, options, std::forward<Token>(token));
  }

  template <class Signature, class Token>
  auto launch_open(const method<Signature>& remote_method, const detail::calls::request_of<Signature>& request,
                   const call_options* options, Token&& token) {
    using traits = detail::calls::method_traits<Signature>;
    static_assert(!traits::is_valid || traits::kind != detail::calls::method_kind::unary,
                  "this method has no stream, so start it with async_call");
    using input = traits::input;
    using output = traits::output;
    using writing_stream = std::conditional_t<traits::has_server_stream, bidirectional_stream<output, input>,
                                              client_stream<output, input>>;
    using stream_type = std::conditional_t<traits::has_client_stream, writing_stream, reader<output>>;
    return launch<detail::calls::open_op<stream_type>>(remote_method, request, options, std::forward<Token>(token));
  }

  template <class Op, class Signature, class Token>
  auto launch(const method<Signature>& remote_method, const detail::calls::request_of<Signature>& request,
              const call_options* options, Token&& token) {
    detail::calls::check_method_types<Signature>();
    constexpr detail::calls::method_kind kind = detail::calls::method_traits<Signature>::kind;
    return detail::calls::launch_call<Op>(
        handle_, detail::calls::encode_request(remote_method.name, kind, request, options), std::forward<Token>(token));
  }

  static std::shared_ptr<detail::calls::client_core> make_core(const fabric& fabric,
                                                               const std::vector<address>& servers,
                                                               const client_options& options) {
    std::vector<detail::location> locations;
    for (const address& server : servers) locations.push_back(detail::access::value(server));
    return detail::calls::make_client_core(detail::access::core(fabric), locations, options);
  }

  [[nodiscard]] detail::connection_info get_connection_info() const {
    return handle_.query(&detail::calls::client_core::get_connection_info);
  }

  detail::io_handle<detail::calls::client_core> handle_;
};

}  // namespace weft::rpc
