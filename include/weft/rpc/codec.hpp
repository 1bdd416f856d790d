#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <concepts>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>

namespace weft::rpc {

/// Defines how a `T` is encoded in a call. Specialise it for a type that weft cannot encode by itself, or to replace
/// weft's encoding of a type. A specialisation has two functions:
///
///     static std::string encode(const T& value);             // Throws a std::exception if it cannot.
///     static bool decode(std::string_view bytes, T& value);  // Returns false if the bytes are not a valid T.
///
/// If `T` is a request or a reply, the bytes are the whole message. If `T` is a field, they are sent as a
/// length-delimited protobuf field, and a missing field is `T()`.
template <class T>
struct codec {};

/// The `codec` for the message classes that `protoc` generates. It uses their own serialisation.
template <class T>
  requires requires(T message, std::string bytes) {
    { message.SerializeToString(&bytes) } -> std::same_as<bool>;
    { message.ParseFromArray("", 0) } -> std::same_as<bool>;
  }
struct codec<T> {
  static std::string encode(const T& message) {
    if (!message.IsInitialized())
      throw std::invalid_argument("missing required fields: " + message.InitializationErrorString());
    std::string bytes;
    if (!message.SerializeToString(&bytes)) throw std::length_error("encoded size exceeds protobuf's limit of 2 GiB");
    return bytes;
  }
  static bool decode(std::string_view bytes, T& message) {
    return bytes.size() <= std::numeric_limits<int>::max() &&
           message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
  }
  /// Decodes a further occurrence of a field, which protobuf merges into the earlier ones.
  static bool merge_message(std::string_view bytes, T& message) { return message.MergeFromString(std::string(bytes)); }
};

}  // namespace weft::rpc
