#include "progress_tracker.hpp"

#include <openssl/sha.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <stdexcept>
#include <utility>

#include "common/output.hpp"

namespace sample {
namespace {

using namespace std::chrono_literals;

constexpr const char* clear_line = "\r\x1b[K";

void check_openssl(bool succeeded) {
  if (!succeeded) throw std::runtime_error("OpenSSL cannot compute a SHA-256 checksum");
}

double to_mebibytes(std::uint64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

}  // namespace

progress_tracker::progress_tracker(std::uint64_t total_bytes, bool always_show, rail_source rails)
    : total_bytes_(total_bytes),
      on_terminal_(::isatty(STDERR_FILENO) != 0),
      is_bar_enabled_(always_show || on_terminal_),
      rails_(std::move(rails)) {
  check_openssl(digest_ && EVP_DigestInit_ex(digest_.get(), EVP_sha256(), nullptr) == 1);
}

void progress_tracker::add_bytes(std::span<const std::byte> bytes) {
  check_openssl(EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size()) == 1);
  completed_bytes_ += bytes.size();
  if (is_bar_enabled_ && (clock::now() >= next_draw_time_ || get_remaining_bytes() == 0)) draw_bar();
}

progress_tracker::clock::time_point progress_tracker::get_deadline_at_rate(double rate) const {
  return start_ + std::chrono::ceil<clock::duration>(std::chrono::duration<double>(get_mebibytes() / rate));
}

std::string progress_tracker::get_checksum() const {
  const digest copy(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  std::array<unsigned char, SHA256_DIGEST_LENGTH> sum{};
  check_openssl(copy && EVP_MD_CTX_copy_ex(copy.get(), digest_.get()) == 1 &&
                EVP_DigestFinal_ex(copy.get(), sum.data(), nullptr) == 1);
  std::string text;
  for (const unsigned char byte : sum) text += format_text("{:02x}", byte);
  return text;
}

void progress_tracker::print_summary(const char* verb) {
  erase_bar();
  const double elapsed = get_elapsed_seconds();
  for (const weft::rail_stats& rail : get_multi_rail_stats()) {
    print_line(stdout, "rail {} on {}: {} bytes ({:.1f} MiB/s), times lost: {}", rail.local_address, rail.domain,
               rail.traffic.bytes_got, to_mebibytes(rail.traffic.bytes_got) / elapsed, rail.losses);
  }
  print_line(stdout, "{} {} bytes in {:.2f} s ({:.1f} MiB/s), sha256 {}", verb, completed_bytes_, elapsed,
             get_mebibytes() / elapsed, get_checksum());
}

double progress_tracker::get_elapsed_seconds() const {
  return std::chrono::duration<double>(clock::now() - start_).count();
}
double progress_tracker::get_mebibytes() const noexcept { return to_mebibytes(completed_bytes_); }

std::vector<weft::rail_stats> progress_tracker::get_multi_rail_stats() const {
  auto stats = rails_ ? rails_() : std::vector<weft::rail_stats>();
  if (stats.size() == 1) stats.clear();
  return stats;
}

// Rates since the last redraw, so that a link failure is visible immediately.
std::string progress_tracker::format_rail_rates() {
  const clock::time_point now = clock::now();
  const std::chrono::duration<double> elapsed = now - std::exchange(last_draw_time_, now);
  std::string text;
  for (const weft::rail_stats& rail : get_multi_rail_stats()) {
    const std::uint64_t bytes = rail.traffic.bytes_got;
    const double rate =
        to_mebibytes(bytes - std::exchange(bytes_at_last_draw_[rail.local_address], bytes)) / elapsed.count();
    text += rail.up ? format_text(" | {} {:.1f}", rail.domain, rate) : format_text(" | {} down", rail.domain);
  }
  return text;
}

void progress_tracker::draw_bar() {
  constexpr std::size_t width = 30;
  const double fraction = static_cast<double>(completed_bytes_) / static_cast<double>(total_bytes_);
  const std::string bar = format_text(
      "[{:{}}] {:3}% {:.1f} MiB, {:.1f} MiB/s{}", std::string(static_cast<std::size_t>(fraction * width), '#'), width,
      static_cast<int>(fraction * 100), get_mebibytes(), get_mebibytes() / get_elapsed_seconds(), format_rail_rates());
  next_draw_time_ = clock::now() + (on_terminal_ ? 100ms : 1000ms);
  if (!on_terminal_) return print_line(stderr, "{}", bar);
  print_text(stderr, clear_line + bar);
  is_bar_visible_ = true;
}

void progress_tracker::erase_bar() noexcept {
  if (std::exchange(is_bar_visible_, false)) std::fputs(clear_line, stderr);
}

}  // namespace sample
