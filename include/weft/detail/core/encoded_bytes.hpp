#pragma once

#include <weft/detail/core/nodes.hpp>

#include <cstddef>
#include <cstring>
#include <string_view>
#include <utility>

namespace weft::detail::calls {

/// A growable byte buffer on the thread's free lists. Each call moves its messages several times, which costs too much
/// with the small-string buffer of a `std::string`.
class encoded_bytes {
 public:
  encoded_bytes() = default;
  explicit encoded_bytes(std::string_view bytes) { append(bytes); }
  encoded_bytes(encoded_bytes&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)),
        size_(std::exchange(other.size_, 0)),
        capacity_(std::exchange(other.capacity_, 0)) {}
  encoded_bytes& operator=(encoded_bytes other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
    return *this;
  }
  [[gnu::always_inline]] ~encoded_bytes() {
    if (data_) deallocate(data_, capacity_);
  }

  [[nodiscard]] char* data() noexcept { return data_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] std::string_view get_view() const noexcept { return {data_, size_}; }

  /// Ensures that `count` more bytes fit, and that `data()` is not null.
  [[gnu::always_inline]] void reserve_additional(std::size_t count) {
    if (count >= capacity_ - size_) [[unlikely]] {
      grow(count);
    }
  }
  /// Adds `count` uninitialised bytes, and returns their address.
  [[gnu::always_inline]] char* extend(std::size_t count) {
    reserve_additional(count);
    return data_ + std::exchange(size_, size_ + count);
  }
  [[gnu::always_inline]] void append(std::string_view bytes) {
    if (!bytes.empty()) std::memcpy(extend(bytes.size()), bytes.data(), bytes.size());
  }
  void truncate(std::size_t max_size) noexcept { size_ = size_ < max_size ? size_ : max_size; }

  /// Returns an empty buffer that holds a typical message without growing.
  [[gnu::always_inline]] static encoded_bytes make_preallocated() {
    encoded_bytes bytes;
    bytes.data_ = static_cast<char*>(allocate_node(initial_capacity));
    bytes.capacity_ = initial_capacity;
    return bytes;
  }

 private:
  static constexpr std::size_t initial_capacity = 192;

  [[gnu::noinline]] static void deallocate(char* data, std::size_t capacity) noexcept {
    // A constant size selects its free list at compile time.
    capacity == initial_capacity ? free_node(data, initial_capacity) : free_node(data, capacity);
  }

  // The spare `initial_capacity` keeps the fields after a long one from copying it again.
  [[gnu::noinline]] void grow(std::size_t count) {
    const std::size_t capacity = size_ + (count > size_ ? count : size_) + initial_capacity;
    auto* const data = static_cast<char*>(allocate_node(capacity));
    if (data_) {
      std::memcpy(data, data_, size_);
      deallocate(data_, capacity_);
    }
    data_ = data;
    capacity_ = capacity;
  }

  char* data_ = nullptr;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

}  // namespace weft::detail::calls
