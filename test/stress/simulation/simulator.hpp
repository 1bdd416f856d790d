#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <stdexcept>
#include <string>

#include "channel/protocol/session_host.hpp"

namespace weft::simulation {

using namespace std::chrono_literals;
using namespace detail;
using namespace detail::protocol;

/// Aborts the run by throwing, since the state is meaningless after a violated invariant.
inline void require(bool condition, const char* invariant) {
  if (!condition) throw std::logic_error(invariant);
}

/// A discrete-event simulator with virtual time and a seeded random generator.
class simulator {
 public:
  explicit simulator(std::uint64_t seed) : random_(seed) {}

  [[nodiscard]] time_point now() const noexcept { return now_; }
  [[nodiscard]] std::uint64_t get_step_count() const noexcept { return step_count_; }

  void schedule_at(time_point time, std::function<void()> event) {
    events_.emplace(std::max(time, now_), std::move(event));
  }
  void schedule_after(duration delay, std::function<void()> event) { schedule_at(now_ + delay, std::move(event)); }

  /// Returns false if no event is scheduled.
  bool run_next_event() {
    if (events_.empty()) return false;
    const auto next = events_.extract(events_.begin());
    now_ = next.key();
    ++step_count_;
    next.mapped()();
    return true;
  }

  std::size_t random_below(std::size_t limit) { return limit == 0 ? 0 : random_() % limit; }
  bool one_in(std::size_t count) { return count != 0 && random_below(count) == 0; }

  /// A value up to `limit`, with each order of magnitude about equally likely.
  std::size_t random_log_uniform(std::size_t limit) {
    return random_below((limit >> random_below(static_cast<std::size_t>(std::bit_width(limit)))) + 1);
  }
  std::size_t random_size(std::size_t limit) { return one_in(3) ? random_below(limit + 1) : random_log_uniform(limit); }
  duration random_duration(duration limit) {
    return duration(random_log_uniform(static_cast<std::size_t>(limit.count())));
  }

  std::string random_bytes(std::size_t size) {
    std::string data(size, '\0');
    for (std::size_t offset = 0; offset < size; offset += 8) {
      const std::uint64_t word = random_();
      std::memcpy(&data[offset], &word, std::min<std::size_t>(8, size - offset));
    }
    return data;
  }

 private:
  std::mt19937_64 random_;
  std::multimap<time_point, std::function<void()>> events_;
  time_point now_{1h};
  std::uint64_t step_count_ = 0;
};

}  // namespace weft::simulation
