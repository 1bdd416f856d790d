#pragma once

#include <boost/intrusive/list_hook.hpp>

namespace weft::detail {

/// The node of every `list`, so that Boost's container is instantiated only once.
struct list_node {
  using hook_type = boost::intrusive::list_member_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;
  using hook_algorithms = boost::intrusive::circular_list_algorithms<hook_type::hooktags::node_traits>;

  hook_type boost_hook;
};

// The application and the compiled library may use different Boost versions.
static_assert(sizeof(list_node) == 2 * sizeof(void*));

/// Makes an object linkable into one `list` per `Tag`. The destructor unlinks it.
template <class Tag = void>
class list_hook : private list_node {
 public:
  list_hook() = default;
  list_hook(const list_hook&) = delete;
  list_hook& operator=(const list_hook&) = delete;

  // One comparison fewer than Boost's `is_linked`, on the data path.
  [[nodiscard]] bool is_linked() const noexcept { return !hook_algorithms::inited(boost_hook.this_ptr()); }
  /// Does nothing if the object is in no list.
  void unlink() noexcept { boost_hook.unlink(); }

 private:
  template <class, class>
  friend class list;
};

}  // namespace weft::detail
