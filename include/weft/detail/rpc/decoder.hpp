// Decodes protobuf's wire format as libprotobuf does for proto3. A missing field is zero or empty. A field is skipped
// if its number is unknown or its wire type differs. If a field recurs, a scalar is replaced, a submessage is merged,
// and a sequence is extended.

#pragma once

#include <weft/detail/rpc/field_types.hpp>
#include <weft/detail/rpc/wire_reader.hpp>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>
#include <string_view>
#include <tuple>

namespace weft::detail::calls {

/// Makes `value` zero or empty, whatever the default member initialisers within it say.
template <class T>
void clear_value(T& value) {
  if constexpr (kind_of<T> == kind::structure) {
    [&]<std::size_t... Index>(std::index_sequence<Index...>) {
      (calls::clear_value(boost::pfr::get<Index>(value)), ...);
    }(std::make_index_sequence<field_count<T>>());
  } else if constexpr (kind_of<T> == kind::custom) {
    if constexpr (std::is_default_constructible_v<T> && std::is_move_assignable_v<T>) value = T();
  } else if constexpr (kind_of<T> == kind::variant) {
    calls::clear_value(value.template emplace<0>());
  } else if constexpr (is_array<T>) {
    for (auto& element : value) calls::clear_value(element);
  } else if constexpr (requires { value.clear(); }) {
    value.clear();
  } else {
    value = T();
  }
}

/// Returns the initial state for decoding a `T`. The state persists between the occurrences of a field. It is the
/// number of elements in a `std::array`, the number of occurrences of a custom type, the fields of a time, or the
/// states of a struct's fields or of a variant's current alternative.
template <class T>
constexpr auto make_decode_state() noexcept {
  if constexpr (kind_of<T> == kind::structure) {
    return []<std::size_t... Index>(std::index_sequence<Index...>) {
      return std::make_tuple(make_decode_state<field_type<Index, T>>()...);
    }(std::make_index_sequence<field_count<T>>());
  } else if constexpr (kind_of<T> == kind::optional) {
    return make_decode_state<typename T::value_type>();
  } else if constexpr (kind_of<T> == kind::variant) {
    return []<class... Alternatives>(std::type_identity<std::variant<Alternatives...>>) {
      return std::variant<decltype(make_decode_state<Alternatives>())...>();
    }(std::type_identity<T>());
  } else if constexpr (kind_of<T> == kind::time) {
    return time_fields{};
  } else {
    return std::size_t{0};
  }
}

template <class T>
using decode_state = decltype(make_decode_state<T>());

class decoder {
 public:
  /// For a request, `call` is the call's serial number and `attachments` are its attachments.
  explicit decoder(std::uint64_t call = 0, std::span<const attachment> attachments = {}) noexcept
      : call_(call), attachments_(attachments) {}

  /// Returns false if `bytes` is not a valid encoding of `T`, or if an allocation or a user's codec throws.
  template <class T>
  bool decode(std::string_view bytes, T& value) try {
    // Bounds memory use: an element of two bytes on the wire can have any size in memory.
    memory_budget_ = (std::size_t{16} << 20U) + 16 * bytes.size();
    if constexpr (kind_of<T> == kind::custom) {
      return rpc::codec<T>::decode(bytes, value);
    } else {
      calls::clear_value(value);
      decode_state<T> state{};
      read_body(wire_reader(bytes), value, state);
      return true;
    }
  } catch (...) {
    return false;
  }

 private:
  template <class T>
  static constexpr wire_type get_wire_type() noexcept {
    if (kind_of<T> == kind::varint || kind_of<T> == kind::memory) return wire_type::varint;
    if (kind_of<T> == kind::floating) return sizeof(T) == 4 ? wire_type::fixed32 : wire_type::fixed64;
    return wire_type::length_delimited;
  }

  template <class T>
  void read_body(wire_reader input, T& value, decode_state<T>& state) {
    read_fields(input, [&](field_tag tag) {
      if constexpr (kind_of<T> == kind::structure) {
        return [&]<std::size_t... Index>(std::index_sequence<Index...>) {
          return ((tag.number == Index + 1 &&
                   try_read_field(input, tag.type, boost::pfr::get<Index>(value), std::get<Index>(state))) ||
                  ...);
        }(std::make_index_sequence<field_count<T>>());
      } else if constexpr (kind_of<T> == kind::variant) {
        return [&]<std::size_t... Index>(std::index_sequence<Index...>) {
          return (try_read_alternative<Index>(input, tag, value, state) || ...);
        }(std::make_index_sequence<std::variant_size_v<T>>());
      } else {
        return tag.number == 1 && try_read_field(input, tag.type, value, state);
      }
    });
  }

  template <class T>
    requires(kind_of<T> == kind::time)
  void read_body(wire_reader input, T& value, decode_state<T>& fields) {
    decode_state<time_fields> state{};
    read_body(input, fields, state);
    const std::optional<T> converted = time_converter<T>::from_fields(fields);
    require_valid(converted.has_value());
    value = *converted;
  }

  /// Another alternative than the current one replaces it.
  template <std::size_t Index, class T>
  bool try_read_alternative(wire_reader& input, field_tag tag, T& value, decode_state<T>& state) {
    if (tag.number != alternative_number<Index, T> || tag.type != get_wire_type<std::variant_alternative_t<Index, T>>())
      return false;
    if (value.index() != Index) {
      calls::clear_value(value.template emplace<Index>());
      state.template emplace<Index>();
    }
    read_value(input, std::get<Index>(value), std::get<Index>(state));
    return true;
  }

  /// Skips each field for which `try_read` returns false.
  template <class TryRead>
  void read_fields(wire_reader& input, TryRead try_read) const {
    while (!input.empty()) {
      const field_tag tag = input.read_tag();
      if (!try_read(tag)) input.skip_value(tag, max_nesting_depth - depth_);
    }
  }

  /// Returns false, having read nothing, if a field of type `T` cannot have the wire type `type`.
  template <class T>
  bool try_read_field(wire_reader& input, wire_type type, T& value, decode_state<T>& state) {
    if constexpr (kind_of<T> == kind::optional) {
      if (type != get_wire_type<typename T::value_type>()) return false;
      if (!value) calls::clear_value(value.emplace());
      read_value(input, *value, state);
    } else if constexpr (kind_of<T> == kind::map) {
      if (type != wire_type::length_delimited) return false;
      read_entry(input, value);
    } else if constexpr (kind_of<T> == kind::sequence) {
      if (type == get_wire_type<typename T::value_type>()) {
        read_element(input, value, state);
      } else if (type == wire_type::length_delimited) {  // Packed numbers.
        for (wire_reader packed(input.read_length_delimited()); !packed.empty();) read_element(packed, value, state);
      } else {
        return false;
      }
    } else {
      return try_read_value(input, type, value, state);
    }
    return true;
  }

  template <class Map>
  void read_entry(wire_reader& input, Map& map) {
    constexpr std::size_t node_overhead = 32;
    consume_memory_budget(sizeof(typename Map::value_type) + node_overhead);
    typename Map::key_type key{};
    typename Map::mapped_type mapped{};
    calls::clear_value(key);
    calls::clear_value(mapped);
    decode_state<typename Map::key_type> key_state{};
    decode_state<typename Map::mapped_type> mapped_state{};
    read_message(input, [&](wire_reader entry) {
      read_fields(entry, [&](field_tag tag) {
        return (tag.number == 1 && try_read_value(entry, tag.type, key, key_state)) ||
               (tag.number == 2 && try_read_value(entry, tag.type, mapped, mapped_state));
      });
    });
    map.insert_or_assign(std::move(key), std::move(mapped));
  }

  template <class T>
  void read_element(wire_reader& input, T& values, std::size_t& element_count) {
    decode_state<typename T::value_type> state{};
    if constexpr (is_array<T>) {
      require_valid(element_count < values.size());
      read_value(input, values[element_count++], state);
    } else {
      consume_memory_budget(sizeof(typename T::value_type));
      typename T::value_type element{};
      calls::clear_value(element);
      read_value(input, element, state);
      values.push_back(std::move(element));
    }
  }

  template <class T>
  bool try_read_value(wire_reader& input, wire_type type, T& value, decode_state<T>& state) {
    if (type != get_wire_type<T>()) return false;
    read_value(input, value, state);
    return true;
  }

  template <class T>
  void read_value(wire_reader& input, T& value, [[maybe_unused]] decode_state<T>& state) {
    if constexpr (kind_of<T> == kind::varint) {
      value = convert_varint<T>(input.read_varint());
    } else if constexpr (kind_of<T> == kind::floating) {
      value = input.read_fixed<T>();
    } else if constexpr (kind_of<T> == kind::bytes) {
      assign_bytes(input.read_length_delimited(), value, state);
    } else if constexpr (kind_of<T> == kind::custom) {
      require_valid(decode_custom(input.read_length_delimited(), value, state++ > 0));
    } else if constexpr (kind_of<T> == kind::ticket) {
      const std::string_view text = input.read_length_delimited();
      error_code ec;
      value = text.empty() ? ticket() : ticket::parse(text, ec);
      require_valid(!ec);
    } else if constexpr (kind_of<T> == kind::memory) {
      const auto rights = std::same_as<T, rpc::readable> ? remote_access::read : remote_access::write;
      value = access::make<T>(find_attachment(input.read_varint(), rights));
    } else {
      read_message(input, [&](wire_reader nested_input) { read_body(nested_input, value, state); });
    }
  }

  template <class Read>
  void read_message(wire_reader& input, Read read) {
    require_valid(++depth_ <= max_nesting_depth);
    read(wire_reader(input.read_length_delimited()));
    --depth_;
  }

  template <class T>
  static bool decode_custom(std::string_view bytes, T& value, bool is_recurrence) {
    if constexpr (requires { rpc::codec<T>::merge_message(bytes, value); }) {
      if (is_recurrence) return rpc::codec<T>::merge_message(bytes, value);
    } else {
      if (is_recurrence) calls::clear_value(value);
    }
    return rpc::codec<T>::decode(bytes, value);
  }

  template <class T>
  static void assign_bytes(std::string_view bytes, T& value, [[maybe_unused]] std::size_t& element_count) {
    const auto* const first = reinterpret_cast<const typename T::value_type*>(bytes.data());
    if constexpr (is_array<T>) {
      require_valid(bytes.size() <= value.size());
      std::fill_n(value.begin(), std::exchange(element_count, bytes.size()), typename T::value_type{});
      std::copy_n(first, bytes.size(), value.begin());
    } else {
      value.assign(first, first + bytes.size());
    }
  }

  /// Truncates `number` for a 32-bit `T`, as protobuf does. A narrower `T` is an `int32` whose value must be in range.
  template <class T>
  static T convert_varint(std::uint64_t number) {
    if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(convert_varint<std::underlying_type_t<T>>(number));
    } else {
      if constexpr (sizeof(T) < 4 && !std::same_as<T, bool>) {
        // `char` is signed on x86-64 and unsigned on aarch64, so it has the range of both.
        using lower_limits = std::numeric_limits<std::conditional_t<std::same_as<T, char>, signed char, T>>;
        using upper_limits = std::numeric_limits<std::conditional_t<std::same_as<T, char>, unsigned char, T>>;
        const auto value = static_cast<std::int32_t>(number);
        require_valid(value >= +lower_limits::min() && value <= +upper_limits::max());
      }
      return static_cast<T>(number);
    }
  }

  [[nodiscard]] memory_reference find_attachment(std::uint64_t number, remote_access rights) const {
    if (number == 0) return {};
    require_valid(number <= attachments_.size() && attachments_[number - 1].rights == rights);
    return {nullptr, attachments_[number - 1].size, call_, number - 1};
  }

  void consume_memory_budget(std::size_t size) {
    require_valid(size <= memory_budget_);
    memory_budget_ -= size;
  }

  std::uint64_t call_;
  std::span<const attachment> attachments_;
  std::size_t memory_budget_ = 0;
  int depth_ = 0;
};

}  // namespace weft::detail::calls
