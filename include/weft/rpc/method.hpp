#pragma once

#include <weft/detail/check_toolchain.hpp>
#include <weft/detail/rpc/method_traits.hpp>

#include <string_view>

namespace weft::rpc {

/// Marks any number of values of type `T`, one after another, in the signature of a `method`.
template <class T>
struct stream {
  stream() = delete;
};

/// Names a remote method and its types, for both the client and the server. For example:
/// `inline constexpr rpc::method<sum(operands)> add{"math.add"};`
///
/// | `Signature` | The client sends | The server sends |
/// |---|---|---|
/// | `Reply(Request)`, `Reply()` | a request | a reply |
/// | `stream<Out>(Request)`, `stream<Out>()` | a request | values |
/// | `Reply(Request, stream<In>)` | a request, then values | a reply |
/// | `stream<Out>(Request, stream<In>)` | a request, then values | values |
///
/// `Reply` may be `void`. A call identifies its method by name only, so the two sides may have different versions of
/// the types.
template <class Signature>
struct method {
  static_assert(detail::calls::method_traits<Signature>::is_valid,
                "a method is Reply(), Reply(Request) or Reply(Request, rpc::stream<In>), where Reply may be void or "
                "rpc::stream<Out>; Request is no stream, and may be an empty struct");

  std::string_view name;  ///< The name by which the server finds the method's handler, from 1 to 255 bytes.
};

}  // namespace weft::rpc
