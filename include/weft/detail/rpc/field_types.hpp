// Classifies C++ types as kinds of protobuf field.

#pragma once

#include <weft/detail/rpc/time_fields.hpp>
#include <weft/rpc/codec.hpp>
#include <weft/rpc/memory.hpp>
#include <weft/ticket.hpp>

#include <boost/pfr/core.hpp>

#include <array>
#include <concepts>
#include <cstddef>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace weft::detail::calls {

inline constexpr int max_nesting_depth = 64;

enum class kind {
  unsupported,
  custom,
  varint,
  floating,
  bytes,
  ticket,
  memory,
  optional,
  map,
  sequence,
  variant,
  time,
  structure,
};

/// The number of fields of the aggregate `T`. Each element of a C array counts as one.
template <class T>
inline constexpr std::size_t field_count = boost::pfr::tuple_size_v<T>;

template <std::size_t Index, class T>
using field_type = std::remove_reference_t<decltype(boost::pfr::get<Index>(std::declval<T&>()))>;

template <std::size_t Index>
struct any_field {
  template <class T>
  operator T() const;  // NOLINT(google-explicit-constructor): converts to the type of any field.
};

/// Parenthesised initialisation has no brace elision, so it fails if `field_count` includes the elements of a C array.
template <class T>
inline constexpr bool has_c_array = []<std::size_t... Index>(std::index_sequence<Index...>) {
  return sizeof...(Index) > 1 && !std::is_constructible_v<T, any_field<Index>...>;
}(std::make_index_sequence<field_count<T>>());

template <class T>
inline constexpr bool is_optional = false;
template <class T>
inline constexpr bool is_optional<std::optional<T>> = true;

template <class T>
inline constexpr bool is_vector = false;
template <class T, class Allocator>
inline constexpr bool is_vector<std::vector<T, Allocator>> = true;

template <class T>
inline constexpr bool is_array = false;
template <class T, std::size_t Size>
inline constexpr bool is_array<std::array<T, Size>> = true;

template <class T>
inline constexpr bool is_variant = false;
template <class... Alternatives>
inline constexpr bool is_variant<std::variant<Alternatives...>> = true;

/// The field number of an alternative in its oneof, or 0 for a leading `std::monostate`, which sets no field.
template <std::size_t Index, class Variant>
inline constexpr std::size_t alternative_number =
    Index + (std::same_as<std::variant_alternative_t<0, Variant>, std::monostate> ? 0 : 1);

template <class T, class... Others>
concept one_of = (std::same_as<T, Others> || ...);

template <class T>
consteval kind classify_type() {
  if constexpr (requires { &rpc::codec<T>::decode; }) {
    return kind::custom;
  } else if constexpr ((std::integral<T> || std::is_enum_v<T>) && sizeof(T) <= 8) {
    return kind::varint;
  } else if constexpr (one_of<T, float, double>) {
    return kind::floating;
  } else if constexpr (std::same_as<T, std::string>) {
    return kind::bytes;
  } else if constexpr (std::same_as<T, ticket>) {
    return kind::ticket;
  } else if constexpr (one_of<T, rpc::readable, rpc::writable>) {
    return kind::memory;
  } else if constexpr (is_optional<T>) {
    return kind::optional;
  } else if constexpr (is_variant<T>) {
    return kind::variant;
  } else if constexpr (is_duration<T> || is_timestamp<T>) {
    return kind::time;
  } else if constexpr (requires(T map, typename T::key_type key) { map.insert_or_assign(key, map[key]); }) {
    return kind::map;
  } else if constexpr (is_vector<T> || is_array<T>) {
    return one_of<typename T::value_type, char, unsigned char, std::byte> ? kind::bytes : kind::sequence;
  } else if constexpr (std::is_class_v<T> && std::is_aggregate_v<T>) {
    return has_c_array<T> ? kind::unsupported : kind::structure;
  } else {
    return kind::unsupported;
  }
}

template <class T>
inline constexpr kind kind_of = std::is_const_v<T> ? kind::unsupported : classify_type<T>();

/// A type that occurs any number of times in a message. Protobuf cannot nest such fields, so an inner one is wrapped in
/// a submessage.
template <class T>
concept repeated_field = kind_of<T> == kind::optional || kind_of<T> == kind::map || kind_of<T> == kind::sequence;

template <class T>
concept packable = kind_of<T> == kind::varint || kind_of<T> == kind::floating;

template <class... Types>
struct first_not_void {
  using type = void;
};
template <class First, class... Rest>
struct first_not_void<First, Rest...> {
  using type = std::conditional_t<std::is_void_v<First>, typename first_not_void<Rest...>::type, First>;
};

/// Returns the `type_identity` of the first unsupported type within `T`, or of `void`. `Outer` lists the enclosing
/// structs, to terminate on recursive types.
template <class T, class... Outer>
consteval auto find_unsupported() {
  // NOLINTNEXTLINE(bugprone-branch-clone): the first branch must precede those that inspect the type.
  if constexpr (std::is_void_v<T> || one_of<T, Outer...>) {
    return std::type_identity<void>();
  } else if constexpr (kind_of<T> == kind::unsupported) {
    return std::type_identity<T>();
  } else if constexpr (kind_of<T> == kind::map) {
    return first_not_void<typename decltype(find_unsupported<typename T::key_type, Outer...>())::type,
                          typename decltype(find_unsupported<typename T::mapped_type, Outer...>())::type>();
  } else if constexpr (repeated_field<T>) {
    return find_unsupported<typename T::value_type, Outer...>();
  } else if constexpr (kind_of<T> == kind::variant) {
    return []<class... Alternatives>(std::type_identity<std::variant<Alternatives...>>) {
      return first_not_void<typename decltype(find_unsupported<Alternatives, Outer...>())::type...>();
    }(std::type_identity<T>());
  } else if constexpr (kind_of<T> == kind::structure) {
    return []<std::size_t... Index>(std::index_sequence<Index...>) {
      return first_not_void<typename decltype(find_unsupported<field_type<Index, T>, T, Outer...>())::type...>();
    }(std::make_index_sequence<field_count<T>>());
  } else {
    return std::type_identity<void>();
  }
}

template <class... Types>
using unsupported_in = typename first_not_void<typename decltype(find_unsupported<Types>())::type...>::type;

/// The compiler's diagnostic shows this template's name, with the unsupported `Type` as its argument.
template <class Type>
struct unsupported_field {
  static_assert(std::is_void_v<Type>,
                "weft::rpc cannot encode the type named above, or a C array in it; specialise weft::rpc::codec for it");
};

template <class... Types>
concept supported = std::is_void_v<unsupported_in<Types...>>;

}  // namespace weft::detail::calls
