#pragma once

#include <weft/detail/core/operation.hpp>

#include <boost/intrusive/unordered_set.hpp>

#include <new>
#include <utility>
#include <vector>

namespace weft::detail {

/// Finds a pending operation by its id in constant time. It allocates only when it doubles its bucket count.
class operation_index {
 public:
  void insert(operation& op) noexcept {
    if (operations_.size() >= buckets_.size()) grow();
    operations_.insert(op);
  }
  void erase(operation& op) noexcept { operations_.erase(operations_.iterator_to(op)); }

  [[nodiscard]] operation* find(operation_id id) noexcept {
    const auto found = operations_.find(id);
    return found == operations_.end() ? nullptr : &*found;
  }

 private:
  struct id_key {
    using type = operation_id;
    const type& operator()(const operation& op) const noexcept { return op.id; }
  };
  // Fibonacci hashing. Ids are consecutive, but those that stay pending may have any stride.
  struct id_hash {
    std::size_t operator()(operation_id id) const noexcept {
      return std::to_underlying(id) * 0x9e37'79b9'7f4a'7c15 >> 32U;
    }
  };
  using table = boost::intrusive::unordered_multiset<
      operation, boost::intrusive::member_hook<operation, decltype(operation::index_hook), &operation::index_hook>,
      boost::intrusive::key_of_value<id_key>, boost::intrusive::hash<id_hash>, boost::intrusive::power_2_buckets<true>>;

  [[gnu::cold]] void grow() noexcept {
    try {
      std::vector<table::bucket_type> new_buckets(2 * buckets_.size());
      operations_.rehash({new_buckets.data(), new_buckets.size()});
      buckets_.swap(new_buckets);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): longer chains still work
    }
  }

  std::vector<table::bucket_type> buckets_ = std::vector<table::bucket_type>(64);
  table operations_{table::bucket_traits(buckets_.data(), buckets_.size())};
};

}  // namespace weft::detail
