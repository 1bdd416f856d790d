// Splits a method's signature into its types.

#pragma once

#include <weft/detail/core/rpc_core.hpp>

#include <type_traits>

namespace weft::rpc {
template <class T>
struct stream;
}  // namespace weft::rpc

namespace weft::detail::calls {

/// The request of a method without a parameter.
struct no_request {};

template <class T>
struct stream_traits {
  using value_type = T;
  static constexpr bool is_stream = false;
};
template <class T>
struct stream_traits<rpc::stream<T>> {
  using value_type = T;
  static constexpr bool is_stream = true;
};

template <class Result, class Request, class Parameter = void>
struct method_types {
  static constexpr bool has_client_stream = stream_traits<Parameter>::is_stream;
  static constexpr bool has_server_stream = stream_traits<Result>::is_stream;
  static constexpr method_kind kind = calls::make_method_kind(has_client_stream, has_server_stream);

  using request = Request;
  using input = stream_traits<Parameter>::value_type;  ///< The client's values, or `void`.
  using output = stream_traits<Result>::value_type;    ///< The reply, or the server's values.
  using reply = std::conditional_t<has_server_stream, void, Result>;

  static constexpr bool has_request = !std::is_same_v<Request, no_request>;
  static constexpr bool is_valid = !stream_traits<Request>::is_stream &&
                                   !(has_client_stream && std::is_void_v<input>) &&
                                   !(has_server_stream && std::is_void_v<output>);
};

template <class Signature>
struct method_traits : method_types<void, no_request> {
  static constexpr bool is_valid = false;
};
template <class Result>
struct method_traits<Result()> : method_types<Result, no_request> {};
template <class Result, class Request>
struct method_traits<Result(Request)> : method_types<Result, Request> {};
template <class Result, class Request, class T>
struct method_traits<Result(Request, rpc::stream<T>)> : method_types<Result, Request, rpc::stream<T>> {};

template <class Signature>
using request_of = method_traits<Signature>::request;

template <class Signature>
concept takes_request = method_traits<Signature>::has_request;

}  // namespace weft::detail::calls
