// Reports a method's unusable types with one compile error, however often the method is used.

#pragma once

#include <weft/detail/rpc/field_types.hpp>
#include <weft/detail/rpc/method_traits.hpp>

#include <type_traits>
#include <utility>
#include <variant>

namespace weft::detail::calls {

/// Returns whether `T` is or contains a `readable` or `writable`. `Outer` lists the enclosing structs.
template <class T, class... Outer>
consteval bool contains_memory() {
  // NOLINTNEXTLINE(bugprone-branch-clone): the first branch must precede those that inspect the type.
  if constexpr (std::is_void_v<T> || one_of<T, Outer...>) {
    return false;
  } else if constexpr (kind_of<T> == kind::map) {
    return contains_memory<typename T::key_type, Outer...>() || contains_memory<typename T::mapped_type, Outer...>();
  } else if constexpr (kind_of<T> == kind::optional || kind_of<T> == kind::sequence) {
    return contains_memory<typename T::value_type, Outer...>();
  } else if constexpr (kind_of<T> == kind::structure) {
    return []<std::size_t... Index>(std::index_sequence<Index...>) {
      return (contains_memory<field_type<Index, T>, T, Outer...>() || ...);
    }(std::make_index_sequence<field_count<T>>());
  } else if constexpr (kind_of<T> != kind::custom && requires { std::variant_size<T>::value; }) {
    return []<std::size_t... Index>(std::index_sequence<Index...>) {
      return (contains_memory<std::variant_alternative_t<Index, T>, Outer...>() || ...);
    }(std::make_index_sequence<std::variant_size_v<T>>());
  } else {
    return kind_of<T> == kind::memory;
  }
}

template <class Signature, class Traits = method_traits<Signature>>
using unsupported_in_method = unsupported_in<typename Traits::request, typename Traits::input, typename Traits::output>;

template <class Signature>
concept encodable_method = method_traits<Signature>::is_valid && std::is_void_v<unsupported_in_method<Signature>>;

template <class Signature>
struct misplaced_memory {
  static constexpr bool is_in_reply_or_stream = contains_memory<typename method_traits<Signature>::input>() ||
                                                contains_memory<typename method_traits<Signature>::output>();
  static_assert(!is_in_reply_or_stream,
                "only a request can contain an rpc::readable or rpc::writable, and no reply or stream value");
};

/// `rpc::method` itself reports an invalid signature.
template <class Signature>
constexpr void check_method_types() noexcept {
  if constexpr (encodable_method<Signature>) {
    misplaced_memory<Signature> check [[maybe_unused]];
  } else if constexpr (method_traits<Signature>::is_valid) {
    unsupported_field<unsupported_in_method<Signature>> check [[maybe_unused]];
  }
}

}  // namespace weft::detail::calls
