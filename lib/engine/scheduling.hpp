#pragma once

#include <boost/intrusive/set_hook.hpp>

#include <array>
#include <chrono>
#include <functional>
#include <new>
#include <type_traits>
#include <utility>

#include "base/list.hpp"

namespace weft::detail {

using clock = std::chrono::steady_clock;

class engine;

/// A function that the engine calls under its lock, after the current call stack has unwound.
class task : public list_hook<task> {
 public:
  /// Every connection has several tasks, so `function` may capture only one pointer.
  template <class Function>
    requires(sizeof(Function) == sizeof(void*) && std::is_trivially_copyable_v<Function>)
  explicit task(Function function) noexcept : call_([](void* closure) { (*static_cast<Function*>(closure))(); }) {
    new (closure_.data()) Function(function);
  }

  void cancel() noexcept { unlink(); }

  static void run_first(list<task, task>& tasks) {
    task& next = tasks.first();
    list<task, task>::erase(next);
    next.call_(next.closure_.data());
  }

  static void run_all(list<task, task>& tasks) {
    while (!tasks.empty()) [[unlikely]] {
      run_first(tasks);
    }
  }

 private:
  void (*call_)(void*);
  alignas(void*) std::array<std::byte, sizeof(void*)> closure_;
};

/// A function that the engine calls under its lock at a deadline. It never keeps the event loop running.
class timer final : public boost::intrusive::set_base_hook<boost::intrusive::optimize_size<true>> {
 public:
  timer(engine& owner, std::function<void()> function) : engine_(owner), function_(std::move(function)) {}
  timer(const timer&) = delete;
  timer& operator=(const timer&) = delete;
  ~timer() { cancel(); }

  /// Replaces any earlier deadline.
  void expire_at(clock::time_point deadline);
  void expire_after(clock::duration delay) { expire_at(clock::now() + delay); }
  void cancel() noexcept;

  [[nodiscard]] bool is_set() const noexcept { return is_linked(); }

  friend bool operator<(const timer& left, const timer& right) noexcept { return left.deadline_ < right.deadline_; }

 private:
  friend engine;

  engine& engine_;
  std::function<void()> function_;
  clock::time_point deadline_;
};

/// An open object that must be closed if the event loop is destroyed first.
class closable : public list_hook<closable> {
 public:
  virtual ~closable() = default;
  /// Closes immediately, and completes every pending operation.
  virtual void force_close() noexcept = 0;
};

}  // namespace weft::detail
