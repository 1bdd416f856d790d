#include "transport/shared_copy.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <utility>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace weft::detail {
namespace {

constexpr std::size_t copy_prefetch_distance = 1024;
// A fence after non-temporal stores must be a small part of the cost.
constexpr std::size_t min_size_per_fence = std::size_t{16} << 10U;
constexpr std::size_t bytes_per_trial = std::size_t{2} << 20U;
constexpr std::size_t trial_size = 4096;

template <class CopyLine>
struct line_copier {
  static constexpr std::size_t block_size = cache_line_size;

  [[nodiscard, gnu::always_inline]] bool copy_block(std::size_t offset) const noexcept {
    __builtin_prefetch(source + offset + copy_prefetch_distance);
    CopyLine()(destination + offset, source + offset);
    return true;
  }
  [[nodiscard, gnu::always_inline]] bool copy_edge(std::size_t offset, std::size_t size) const noexcept {
    std::memcpy(destination + offset, source + offset, size);
    return true;
  }

  const std::byte* source;
  std::byte* destination;
};

template <class CopyLine>
[[gnu::always_inline]] inline void copy_lines(std::byte* destination, const_segment source,
                                              CopyLine /*copy_line*/) noexcept {
  copy_aligned(destination, source.size(), line_copier<CopyLine>{source.data(), destination});
}

template <std::size_t VectorSize>
struct copy_line_in_vectors {
  [[gnu::always_inline]] void operator()(std::byte* destination, const std::byte* source) const noexcept {
    for (std::size_t offset = 0; offset < cache_line_size; offset += VectorSize) {
      [[gnu::vector_size(VectorSize)]] char vector;
      std::memcpy(&vector, source + offset, VectorSize);
      std::memcpy(destination + offset, &vector, VectorSize);
    }
  }
};

#ifdef __x86_64__
[[gnu::target("avx2")]] void copy_cached_avx2(std::byte* destination, const_segment source) noexcept {
  copy_lines(destination, source, copy_line_in_vectors<32>());
}
#endif

void copy_cached(std::byte* destination, const_segment source) noexcept {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return copy_cached_avx2(destination, source);
#endif
  copy_lines(destination, source, copy_line_in_vectors<16>());
}

void copy_non_temporal(std::byte* destination, const_segment source) noexcept {
#ifdef __x86_64__
  copy_lines(destination, source, [](std::byte* to, const std::byte* from) {
    for (std::size_t offset = 0; offset < cache_line_size; offset += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + offset),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + offset)));
    }
  });
#else
  copy_cached(destination, source);
#endif
}

void fence_non_temporal() noexcept {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

std::chrono::nanoseconds time_stores(auto copy, std::byte* destination) noexcept {
  static constexpr std::array<std::byte, trial_size> zeros{};
  const auto read_clock = [] {
    fence_non_temporal();
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return std::chrono::steady_clock::now();
  };
  const auto start = read_clock();
  copy(destination, zeros);
  return read_clock() - start;
}

}  // namespace

void copy_shared(std::byte* destination, const_segment source) noexcept {
  if (source.size() >= min_long_copy_size) return copy_cached(destination, source);
  std::ranges::copy(source, destination);
}

void shared_memory_writer::copy(std::byte* destination, const_segment source) noexcept {
  if (source.size() < min_size_per_fence) return copy_shared(destination, source);
  copy_unfenced(destination, source);
  fence();
}

void shared_memory_writer::copy_unfenced(std::byte* destination, const_segment source) noexcept {
  if (source.size() < min_long_copy_size) return copy_shared(destination, source);
  bytes_since_trial_ += source.size();
  kind_ == store_kind::cached ? copy_cached(destination, source) : copy_non_temporal(destination, source);
}

void shared_memory_writer::fence() const noexcept {
  if (kind_ == store_kind::non_temporal) fence_non_temporal();
}

// Only two trials that agree change the choice, since an interrupt or a page fault can decide one.
void shared_memory_writer::calibrate(segment unused) noexcept {
  if (bytes_since_trial_ < bytes_per_trial || unused.size() < 2 * trial_size) return;
  bytes_since_trial_ = 0;
  const auto cached_time = time_stores(copy_cached, unused.data());
  const auto non_temporal_time = time_stores(copy_non_temporal, unused.data() + trial_size);
  // About what the reader loses on DRAM, compared with a shared cache.
  constexpr std::chrono::nanoseconds margin(100);
  const store_kind winner = cached_time > non_temporal_time + margin ? store_kind::non_temporal : store_kind::cached;
  if (std::exchange(previous_winner_, winner) == winner) kind_ = winner;
}

}  // namespace weft::detail
