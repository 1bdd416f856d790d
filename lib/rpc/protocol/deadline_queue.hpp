#pragma once

#include <weft/detail/core/rpc_core.hpp>

#include <boost/intrusive/set.hpp>

#include "base/list.hpp"

namespace weft::detail::calls {

inline constexpr time_point never = time_point::max();

/// Base of an element of a `deadline_queue`. The destructor removes the element from its queue.
struct deadline_hook : list_hook<deadline_hook> {
  using tree_hook_type = boost::intrusive::set_member_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;

  [[nodiscard]] bool has_timeout() const noexcept { return is_linked() || tree_hook.is_linked(); }
  void clear_timeout() noexcept {
    unlink();
    tree_hook.unlink();
  }
  bool operator<(const deadline_hook& other) const noexcept { return timeout_expiry < other.timeout_expiry; }

  tree_hook_type tree_hook;
  time_point timeout_expiry;
};

/// Calls ordered by expiry time, so that they can share one timer. It never allocates.
///
/// Calls with equal timeouts expire in order of arrival, so a sorted list takes most of them, and a tree the others.
template <class T>
class deadline_queue {
 public:
  [[nodiscard]] time_point get_next_expiry() noexcept {
    const deadline_hook* const call = find_earliest();
    return call ? call->timeout_expiry : never;
  }

  /// Replaces any previous expiry of `call`.
  void set_timeout(deadline_hook& call, time_point expiry) noexcept {
    call.clear_timeout();
    call.timeout_expiry = expiry;
    if (!sorted_list_.empty() && expiry < list_expiry_bound_) return void(tree_.insert(tree_.end(), call));
    sorted_list_.append(call);
    list_expiry_bound_ = expiry;
  }

  /// Removes and returns the first call whose expiry is not after `now`, or returns null.
  T* pop_expired(time_point now) noexcept {
    deadline_hook* const call = find_earliest();
    if (!call || call->timeout_expiry > now) return nullptr;
    call->clear_timeout();
    return static_cast<T*>(call);
  }

 private:
  using tree_member =
      boost::intrusive::member_hook<deadline_hook, deadline_hook::tree_hook_type, &deadline_hook::tree_hook>;

  deadline_hook* find_earliest() noexcept {
    deadline_hook* const first = sorted_list_.front();
    return tree_.empty() || (first && !(*tree_.begin() < *first)) ? first : &*tree_.begin();
  }

  list<deadline_hook, deadline_hook> sorted_list_;
  time_point list_expiry_bound_;  // No call in the list expires later.
  boost::intrusive::multiset<deadline_hook, tree_member, boost::intrusive::constant_time_size<false>> tree_;
};

}  // namespace weft::detail::calls
