#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <new>
#include <utility>

namespace weft::detail::calls {

/// Stores the handler that resumes a coroutine. A `move_only_function` would make five indirect calls to store the
/// handler, take it and invoke it; this makes one.
class suspended_coroutine {
 public:
  suspended_coroutine() = default;
  suspended_coroutine(suspended_coroutine&&) = delete;
  ~suspended_coroutine() { reset(); }

  [[nodiscard]] bool has_handler() const noexcept { return finish_ != nullptr; }

  /// Requires that no handler is stored.
  template <class Handler>
  void set_handler(Handler handler) noexcept {
    static_assert(sizeof(Handler) <= sizeof(storage_) && alignof(Handler) <= alignof(void*));
    new (storage_.data()) Handler(std::move(handler));
    finish_ = &finish<Handler>;
  }

  /// Requires a handler. The coroutine may store its next handler before this returns.
  void resume() { std::exchange(finish_, nullptr)(storage_.data(), true); }

  /// Destroys the handler, if any, which posts the destruction of the coroutine's frames.
  void reset() noexcept {
    if (finish_) std::exchange(finish_, nullptr)(storage_.data(), false);
  }

 private:
  template <class Handler>
  [[gnu::flatten]] static void finish(void* storage, bool should_invoke) {
    auto* const stored = std::launder(static_cast<Handler*>(storage));
    Handler handler(std::move(*stored));
    std::destroy_at(stored);
    if (should_invoke) std::move(handler)();
  }

  void (*finish_)(void* storage, bool should_invoke) = nullptr;
  alignas(void*) std::array<std::byte, 4 * sizeof(void*)> storage_;
};

}  // namespace weft::detail::calls
