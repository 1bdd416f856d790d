#pragma once

#include <weft/detail/core/list_hook.hpp>

#include <boost/intrusive/list.hpp>

#include "base/assert.hpp"

namespace weft::detail {

/// A FIFO list of objects that derive from `list_hook<Tag>`, which it does not own. Unlike `boost::intrusive::list`,
/// it allows an incomplete `T`, insertion of an element that is in another list, and removal during iteration.
template <class T, class Tag = void>
class list {
  using hook = list_hook<Tag>;
  using container =
      boost::intrusive::list<list_node, boost::intrusive::constant_time_size<false>,
                             boost::intrusive::member_hook<list_node, list_node::hook_type, &list_node::boost_hook>>;

 public:
  /// Stays valid when the current element is unlinked or destroyed.
  class iterator {
   public:
    explicit iterator(container::iterator current) noexcept : current_(current), next_(current) { ++next_; }
    T& operator*() const noexcept { return to_element(*current_); }
    iterator& operator++() noexcept { return *this = iterator(next_); }
    bool operator==(const iterator& other) const noexcept { return current_ == other.current_; }

   private:
    container::iterator current_;
    container::iterator next_;
  };

  [[nodiscard]] bool empty() const noexcept { return nodes_.begin() == nodes_.end(); }
  [[nodiscard]] bool has_one_element() const noexcept { return !empty() && &first() == &last(); }
  /// Null if the list is empty.
  [[nodiscard]] T* front() const noexcept { return empty() ? nullptr : &first(); }
  [[nodiscard]] T& first() const noexcept {
    WEFT_ASSERT(!empty());
    return to_element(nodes_.front());
  }
  [[nodiscard]] T& last() const noexcept {
    WEFT_ASSERT(!empty());
    return to_element(nodes_.back());
  }
  [[nodiscard]] iterator begin() const noexcept { return iterator(nodes_.begin()); }
  [[nodiscard]] iterator end() const noexcept { return iterator(nodes_.end()); }

  /// Faster than iteration, because `predicate` may not unlink an element.
  [[gnu::always_inline]] bool contains_if(auto predicate) const {
    for (list_node& node : nodes_) {
      if (predicate(to_element(node))) return true;
    }
    return false;
  }

  /// These first unlink `element` from any list that it is in.
  void push_back(T& element) noexcept {
    static_cast<hook&>(element).unlink();
    append(element);
  }
  void push_front(T& element) noexcept {
    static_cast<hook&>(element).unlink();
    prepend(element);
  }

  /// These require that `element` is in no list.
  void append(T& element) noexcept { nodes_.push_back(to_node(element, false)); }
  void prepend(T& element) noexcept { nodes_.push_front(to_node(element, false)); }

  /// As `element.unlink()`, but without its test: `element` must be in a list.
  static void erase(T& element) noexcept {
    auto* const node = to_node(element, true).boost_hook.this_ptr();
    list_node::hook_algorithms::unlink(node);
    // Boost tests only this pointer to tell whether a node is linked.
    list_node::hook_type::hooktags::node_traits::set_next(node, nullptr);
  }

  /// Returns null if the list is empty.
  T* pop_front() noexcept {
    T* const element = front();
    if (element) erase(*element);
    return element;
  }

  /// Moves all elements of `source` to the end of this list.
  void splice_back(list& source) noexcept { nodes_.splice(nodes_.end(), source.nodes_); }
  void clear() noexcept { nodes_.clear(); }

 private:
  static T& to_element(list_node& node) noexcept { return static_cast<T&>(static_cast<hook&>(node)); }
  static list_node& to_node(hook& element, bool expect_linked) noexcept {
    WEFT_ASSERT(element.is_linked() == expect_linked);
    return element;
  }

  mutable container nodes_;
};

}  // namespace weft::detail
