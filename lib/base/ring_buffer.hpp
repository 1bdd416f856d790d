#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

namespace weft::detail {

/// A contiguous FIFO queue. Unlike `std::deque`, it does not allocate until the first insertion.
template <class T>
class ring_buffer {
 public:
  [[nodiscard]] bool empty() const noexcept { return first_ == end_; }
  [[nodiscard]] std::size_t size() const noexcept { return end_ - first_; }

  T& operator[](std::size_t index) const noexcept { return slots_[(first_ + index) & (capacity_ - 1)]; }
  [[nodiscard]] T& front() const noexcept { return (*this)[0]; }
  [[nodiscard]] T& back() const noexcept { return slots_[(end_ - 1) & (capacity_ - 1)]; }

  /// Makes sure that the next `push_back` cannot throw.
  void reserve_one() {
    if (size() == capacity_) grow();
  }

  void push_back(T value) {
    reserve_one();
    slots_[end_++ & (capacity_ - 1)] = std::move(value);
  }

  template <class... Arguments>
  T& emplace_back(Arguments&&... arguments) {
    reserve_one();
    T* const slot = &slots_[end_++ & (capacity_ - 1)];
    static_assert(std::is_trivially_destructible_v<T>);
    return *new (slot) T{std::forward<Arguments>(arguments)...};
  }

  T pop_front() noexcept { return std::move(slots_[first_++ & (capacity_ - 1)]); }

  /// Also frees the memory.
  void clear() noexcept { *this = ring_buffer(); }

 private:
  [[gnu::noinline]] void grow() {
    const std::size_t capacity = std::max<std::size_t>(2 * capacity_, 4);
    auto new_slots = std::make_unique<T[]>(capacity);
    for (std::size_t index = 0; index < capacity_; ++index) new_slots[index] = std::move((*this)[index]);
    slots_ = std::move(new_slots);
    first_ = 0;
    end_ = std::exchange(capacity_, capacity);
  }

  std::unique_ptr<T[]> slots_;
  std::size_t capacity_ = 0;
  std::size_t first_ = 0;
  std::size_t end_ = 0;
};

}  // namespace weft::detail
