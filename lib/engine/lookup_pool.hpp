#pragma once

#include <memory>
#include <vector>

#include "engine/lookup.hpp"

namespace weft::detail {

/// Runs blocking name and route lookups, on threads that exit when no lookup is queued.
class lookup_pool {
 public:
  lookup_pool();
  lookup_pool(const lookup_pool&) = delete;
  lookup_pool& operator=(const lookup_pool&) = delete;
  /// Discards the queued lookups and all results. Does not wait for the running lookups.
  ~lookup_pool();

  /// Throws `std::system_error` if a thread cannot be created.
  void start(lookup_function lookup, lookup_kind kind);

  /// Readable while `take_results` has a result. It is -1 until a `start` finds a free descriptor.
  [[nodiscard]] int get_descriptor() const noexcept;
  std::vector<lookup_continuation> take_results();

 private:
  struct shared_state;

  std::shared_ptr<shared_state> state_;
};

}  // namespace weft::detail
