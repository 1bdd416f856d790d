#pragma once

#include <atomic>
#include <utility>

namespace weft::detail {

/// A list that any thread may traverse or append to, without a lock.
template <class T>
class append_only_list {
 public:
  append_only_list() = default;
  append_only_list(append_only_list&&) = delete;
  ~append_only_list() {
    for (node* next = first_; next;) delete std::exchange(next, next->next.load());
  }

  [[nodiscard]] bool empty() const noexcept { return first_.load(std::memory_order_relaxed) == nullptr; }

  /// Requires that the list is not empty.
  [[nodiscard]] T& front() const noexcept { return first_.load()->value; }

  void push_back(T value) {
    node* const added = new node{std::move(value)};
    std::atomic<node*>* link = &first_;
    for (node* found = nullptr; !link->compare_exchange_strong(found, added); found = nullptr) link = &found->next;
  }

  /// Calls `visit` on each element in order, until it returns false. Returns whether it never did.
  template <class Visit>
  bool visit_while(Visit visit) {
    for (node* next = first_; next; next = next->next) {
      if (!visit(next->value)) return false;
    }
    return true;
  }

 private:
  struct node {
    T value;
    std::atomic<node*> next = nullptr;
  };

  std::atomic<node*> first_ = nullptr;
};

}  // namespace weft::detail
