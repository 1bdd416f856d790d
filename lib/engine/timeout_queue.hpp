#pragma once

#include <weft/detail/core/operation_timeout.hpp>

#include <boost/intrusive/set.hpp>

#include "engine/scheduling.hpp"

namespace weft::detail {

/// The timeouts of an engine's pending operations. Most never expire, so they share one timer, which is moved only to
/// an earlier time.
///
/// A cancellation acquires the lock, so the queue is itself an operation, whose handler cancels what has expired.
class timeout_queue final : private operation {
 public:
  explicit timeout_queue(engine& owner);

  void add(operation_timeout& timeout) noexcept {
    timeout.expiry = clock::now() + timeout.length;
    timeouts_.insert(timeouts_.end(), timeout);
    if (!timer_.is_set() || timeout.expiry < timer_expiry_) set_timer();
  }
  void remove(operation_timeout& timeout) noexcept {
    if (timeout.is_linked()) timeouts_.erase(timeouts_.iterator_to(timeout));
  }

 private:
  struct expiry_key {
    using type = clock::time_point;
    const type& operator()(const operation_timeout& timeout) const noexcept { return timeout.expiry; }
  };

  void set_timer() noexcept;
  void on_timer() noexcept;
  /// Called without the lock. Returns false if no timeout has expired.
  bool cancel_next();

  engine& engine_;
  boost::intrusive::multiset<operation_timeout, boost::intrusive::key_of_value<expiry_key>,
                             boost::intrusive::constant_time_size<false>>
      timeouts_;
  timer timer_;
  clock::time_point timer_expiry_;
};

}  // namespace weft::detail
