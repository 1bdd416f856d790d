#pragma once

#include <weft/stats.hpp>

#include <openssl/evp.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace sample {

/// Tracks the checksum and rate of a copy, and draws a progress bar on stderr.
class progress_tracker {
 public:
  using clock = std::chrono::steady_clock;
  using rail_source = std::function<std::vector<weft::rail_stats>()>;

  /// On a terminal the bar is redrawn on one line. Otherwise each update is a new line, printed only if `always_show`.
  /// The receiver passes `rails` to show per-rail rates.
  progress_tracker(std::uint64_t total_bytes, bool always_show, rail_source rails = nullptr);
  progress_tracker(const progress_tracker&) = delete;
  progress_tracker& operator=(const progress_tracker&) = delete;
  ~progress_tracker() { erase_bar(); }

  void add_bytes(std::span<const std::byte> bytes);

  [[nodiscard]] std::uint64_t get_remaining_bytes() const noexcept { return total_bytes_ - completed_bytes_; }

  /// The time at which the bytes so far would be complete at `rate` MiB/s.
  [[nodiscard]] clock::time_point get_deadline_at_rate(double rate) const;

  /// The SHA-256 of the bytes so far, as sha256sum prints it.
  [[nodiscard]] std::string get_checksum() const;

  /// Prints one line per rail to stdout if there are several, then a summary that starts with `verb`.
  void print_summary(const char* verb);

 private:
  using digest = std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)>;

  [[nodiscard]] double get_elapsed_seconds() const;
  [[nodiscard]] double get_mebibytes() const noexcept;
  [[nodiscard]] std::vector<weft::rail_stats> get_multi_rail_stats() const;
  std::string format_rail_rates();
  void draw_bar();
  void erase_bar() noexcept;

  std::uint64_t total_bytes_;
  std::uint64_t completed_bytes_ = 0;
  bool on_terminal_;
  bool is_bar_enabled_;
  rail_source rails_;
  bool is_bar_visible_ = false;
  clock::time_point start_ = clock::now();
  clock::time_point next_draw_time_ = start_;
  clock::time_point last_draw_time_ = start_;
  std::map<std::string, std::uint64_t> bytes_at_last_draw_;  // By rail.
  digest digest_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace sample
