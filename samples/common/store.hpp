// An in-memory object store with size and count limits. Thread-safe.

#pragma once

#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>

namespace sample::objects {

/// A buffer that counts against the store's capacity for its lifetime, including during uploads and downloads.
class object {
 public:
  using shared_byte_counter = std::shared_ptr<std::atomic<std::size_t>>;

  explicit object(shared_byte_counter free_bytes) : free_bytes_(std::move(free_bytes)) {}
  object(const object&) = delete;
  object& operator=(const object&) = delete;
  ~object() {
    std::free(data_);
    *free_bytes_ += size_;
  }

  [[nodiscard]] std::span<char> bytes() const noexcept { return {data_, size_}; }

  /// Preserves the contents. Returns false, and changes nothing, if capacity or memory is insufficient.
  [[nodiscard]] bool resize(std::size_t size) noexcept {
    std::size_t available_bytes = *free_bytes_;
    do {
      if (size > available_bytes + size_) return false;
    } while (!free_bytes_->compare_exchange_weak(available_bytes, available_bytes + size_ - size));
    // Unlike a vector, realloc neither zeroes nor copies a large block.
    void* new_data = std::realloc(data_, size + 1);
    if (!new_data) {
      *free_bytes_ += size - size_;
      return false;
    }
    data_ = static_cast<char*>(new_data);
    size_ = size;
    return true;
  }

 private:
  shared_byte_counter free_bytes_;
  char* data_ = nullptr;
  std::size_t size_ = 0;
};

class store {
 public:
  struct limits {
    std::size_t max_object_size = std::size_t{1} << 30U;
    std::size_t capacity = std::size_t{4} << 30U;
    std::size_t max_object_count = 1'000'000;
  };

  explicit store(const limits& store_limits)
      : limits_(store_limits), free_bytes_(std::make_shared<std::atomic<std::size_t>>(store_limits.capacity)) {}

  [[nodiscard]] const limits& get_limits() const noexcept { return limits_; }

  /// Creates an empty object that is not in the store yet.
  [[nodiscard]] std::shared_ptr<object> create_object() const { return std::make_shared<object>(free_bytes_); }

  /// Replaces any object named `name`; readers keep the old one. Returns false if `max_object_count` is reached.
  [[nodiscard]] bool put(const std::string& name, std::shared_ptr<const object> contents) {
    const std::lock_guard lock(mutex_);
    if (objects_.size() >= limits_.max_object_count && !objects_.contains(name)) return false;
    objects_[name].swap(contents);
    return true;
  }

  /// Returns null if no object is named `name`.
  [[nodiscard]] std::shared_ptr<const object> find(const std::string& name) {
    const std::lock_guard lock(mutex_);
    const auto entry = objects_.find(name);
    return entry == objects_.end() ? nullptr : entry->second;
  }

  bool erase(const std::string& name) {
    const std::lock_guard lock(mutex_);
    return objects_.erase(name) > 0;
  }

 private:
  limits limits_;
  object::shared_byte_counter free_bytes_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const object>> objects_;
};

}  // namespace sample::objects
