// Encodes protobuf's wire format. A field's number is its 1-based position in its struct.

#pragma once

#if !__has_include(<protozero/basic_pbf_writer.hpp>)
#error "weft::rpc needs the headers of protozero (Debian: libprotozero-dev)"
#endif

#include <weft/detail/rpc/field_types.hpp>

#include <protozero/basic_pbf_writer.hpp>

#include <cstdint>
#include <cstring>
#include <exception>
#include <new>
#include <string>
#include <string_view>

template <>
struct protozero::buffer_customization<weft::detail::calls::encoded_bytes> {
  using bytes = weft::detail::calls::encoded_bytes;

  static std::size_t size(const bytes* buffer) noexcept { return buffer->size(); }
  static void append(bytes* buffer, const char* data, std::size_t count) { buffer->append({data, count}); }
  static void append_zeros(bytes* buffer, std::size_t count) { std::memset(buffer->extend(count), 0, count); }
  static void push_back(bytes* buffer, char byte) { *buffer->extend(1) = byte; }
  static void resize(bytes* buffer, std::size_t size) { buffer->truncate(size); }
  static void reserve_additional(bytes* buffer, std::size_t count) { buffer->reserve_additional(count); }
  static void erase_range(bytes* buffer, std::size_t first, std::size_t last) {
    std::memmove(buffer->data() + first, buffer->data() + last, buffer->size() - last);
    buffer->truncate(buffer->size() - (last - first));
  }
  static char* at_pos(bytes* buffer, std::size_t index) { return buffer->data() + index; }
};

namespace weft::detail::calls {

class encoder {
 public:
  /// Appends to `out`. Each `readable` and `writable` is added to `attachments`, or rejected if that is null.
  explicit encoder(encoded_bytes& out, node_vector<attachment>* attachments = nullptr) noexcept
      : out_(out), attachments_(attachments) {}

  /// Returns `bad_message`, `message_size` or `no_memory` if `value` cannot be encoded.
  template <class T>
  status encode(const T& value) try {
    if constexpr (kind_of<T> == kind::custom) {
      out_.append(std::string_view(rpc::codec<T>::encode(value)));
    } else {
      writer root_writer(out_);
      write_body(root_writer, value);
    }
    return result_;
  } catch (const std::bad_alloc&) {
    return set_error(status::no_memory, "out of memory");
  } catch (const std::exception& exception) {  // Thrown by a user's codec.
    return set_error(status::bad_message, exception.what());
  }

  /// Describes why `encode` failed.
  [[nodiscard]] encoded_bytes take_error_text() noexcept { return std::move(error_text_); }

 private:
  using writer = protozero::basic_pbf_writer<encoded_bytes>;
  using tag = protozero::pbf_tag_type;

  static constexpr std::size_t max_encoded_size = std::size_t{1} << 30U;

  template <class T>
  void write_body(writer& output, const T& value) {
    if constexpr (kind_of<T> == kind::structure) {
      [&]<std::size_t... Index>(std::index_sequence<Index...>) {
        (write_field(output, Index + 1, boost::pfr::get<Index>(value)), ...);
      }(std::make_index_sequence<field_count<T>>());
    } else if constexpr (kind_of<T> == kind::variant) {
      if (value.valueless_by_exception()) set_error(status::bad_message, "a std::variant is valueless");
      [&]<std::size_t... Index>(std::index_sequence<Index...>) {
        (write_alternative<Index>(output, value), ...);
      }(std::make_index_sequence<std::variant_size_v<T>>());
    } else if constexpr (kind_of<T> == kind::time) {
      if (const auto fields = time_converter<T>::to_fields(value)) return write_body(output, *fields);
      set_error(status::bad_message, is_timestamp<T> ? "a time point is outside the years 1 to 9999"
                                                     : "a duration exceeds limit 10,000 years");
    } else {
      write_field(output, 1, value);
    }
  }

  template <std::size_t Index, class T>
  void write_alternative(writer& output, const T& value) {
    if constexpr (alternative_number<Index, T> != 0) {
      if (value.index() == Index) write_value(output, alternative_number<Index, T>, std::get<Index>(value));
    }
  }

  template <class T>
  void write_field(writer& output, tag number, const T& value) {
    if constexpr (kind_of<T> == kind::optional) {
      if (value) write_value(output, number, *value);
    } else if constexpr (kind_of<T> == kind::map) {
      for (const auto& entry : value) {
        write_message(output, number, [&](writer& nested_output) {
          write_value(nested_output, 1, entry.first);
          write_value(nested_output, 2, entry.second);
        });
      }
    } else if constexpr (kind_of<T> != kind::sequence) {
      write_value(output, number, value);
    } else if constexpr (packable<typename T::value_type>) {
      write_packed(output, number, value);
    } else {
      for (const auto& element : value) write_value(output, number, element);
    }
  }

  // Also writes zero values, so that a `.proto` field with explicit presence or a default receives them.
  template <class T>
  void write_value(writer& output, tag number, const T& value) {
    if constexpr (kind_of<T> == kind::varint) {
      output.add_uint64(number, static_cast<std::uint64_t>(value));
    } else if constexpr (std::same_as<T, float>) {
      output.add_float(number, value);
    } else if constexpr (std::same_as<T, double>) {
      output.add_double(number, value);
    } else if constexpr (kind_of<T> == kind::bytes) {
      write_bytes(output, number, {reinterpret_cast<const char*>(value.data()), value.size()});
    } else if constexpr (kind_of<T> == kind::custom) {
      write_bytes(output, number, rpc::codec<T>::encode(value));
    } else if constexpr (kind_of<T> == kind::ticket) {
      write_bytes(output, number, value == ticket() ? std::string() : value.to_string());
    } else if constexpr (kind_of<T> == kind::memory) {
      const auto rights = std::same_as<T, rpc::readable> ? remote_access::read : remote_access::write;
      output.add_uint64(number, add_attachment(access::value(value), rights));
    } else {
      write_message(output, number, [&](writer& nested_output) { write_body(nested_output, value); });
    }
  }

  template <class T>
  void write_packed(writer& output, tag number, const T& values) {
    if (!check_size_limit(values.size())) return;
    if constexpr (std::same_as<typename T::value_type, float>) {
      output.add_packed_float(number, values.begin(), values.end());
    } else if constexpr (std::same_as<typename T::value_type, double>) {
      output.add_packed_double(number, values.begin(), values.end());
    } else {
      output.add_packed_uint64(number, values.begin(), values.end());
    }
  }

  void write_bytes(writer& output, tag number, std::string_view bytes) {
    if (check_size_limit(bytes.size())) output.add_bytes(number, bytes.empty() ? "" : bytes.data(), bytes.size());
  }

  template <class Write>
  void write_message(writer& output, tag number, Write write) {
    if (depth_ == max_nesting_depth) set_error(status::bad_message, "nesting depth exceeds limit 64");
    if (!check_size_limit(0)) return;
    const std::size_t initial_size = out_.size();
    ++depth_;
    {
      writer nested_output(output, number);
      write(nested_output);
    }
    --depth_;
    // protozero rolls back an empty submessage.
    if (out_.size() == initial_size) write_bytes(output, number, "");
  }

  [[gnu::cold, gnu::noinline]] status set_error(status error, const char* text) {
    error_text_ = encoded_bytes(text);
    return result_ = error;
  }

  bool check_size_limit(std::size_t size) {
    if (out_.size() + size > max_encoded_size) set_error(status::message_size, "encoded size exceeds limit 1 GiB");
    return result_ == status::ok;
  }

  /// Returns the 1-based attachment number, or 0 for empty memory.
  std::size_t add_attachment(const memory_reference& memory, remote_access rights) {
    if (memory.size == 0) return 0;
    // A handler cannot forward memory that it received from its client (`memory.call != 0`).
    if (!attachments_ || memory.call != 0 || attachments_->size() == max_attachment_count) {
      set_error(status::bad_message, "only a request can have a readable or writable, at most 1024, of local memory");
      return 0;
    }
    attachments_->push_back({memory.data, memory.size, rights});
    return attachments_->size();
  }

  encoded_bytes& out_;
  node_vector<attachment>* attachments_;
  int depth_ = 0;
  status result_ = status::ok;
  encoded_bytes error_text_;
};

}  // namespace weft::detail::calls
