#pragma once

#include <weft/detail/core/channel_core.hpp>
#include <weft/stats.hpp>

#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/node_allocated.hpp"
#include "transport/packet_pool.hpp"

namespace weft::detail {

inline bool is_message(const transfer& op) noexcept {
  return op.kind == transfer::opcode::send || op.kind == transfer::opcode::receive;
}

/// Whether a transfer may be split into several posts.
inline bool is_divisible(const transfer& op) noexcept {
  return op.kind == transfer::opcode::put || op.kind == transfer::opcode::get;
}

/// The limits of one post.
struct post_limits {
  std::uint32_t iov = 1;
  std::uint32_t remote_iov = 1;
  std::size_t inject = 0;
  std::size_t size = 0;
};

/// Which memory is passed to the provider.
enum class buffer_mode {
  borrowed,  ///< The caller's, where that saves a copy.
  copied,    ///< Always a copy, so that the operation can complete even if the provider never releases the memory.
};

/// A transfer's buffers, or their next chunk, in a form that the provider accepts.
///
/// In order of preference: unchanged, inline, copied through a pool slot, or registered for this one post.
class staging : public node_allocated {
 public:
  static constexpr std::size_t max_iovs = 4;

  /// Stages a whole message or atomic, or the next chunk of a put or get. Does not modify `op`. Throws `failure`.
  staging(packet_pool& pool, const transfer& op, const post_limits& limits, buffer_mode mode);

  /// Makes the libfabric call for an untagged message or a remote access, and returns its result.
  long post(fid_ep& endpoint, fi_addr_t peer, const transfer& op, void* context) noexcept;

  /// Advances `op` past the staged bytes, and updates `counters`. Call after a successful post.
  void commit(transfer& op, traffic_stats& counters) const noexcept;

  /// Copies received bytes to the caller's buffers if they were staged elsewhere, and adds `size` to `op.transferred`.
  void deliver(transfer& op, std::size_t size, traffic_stats& counters) const noexcept;

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] const iovec* get_iovs() const noexcept { return iovs_.data(); }
  [[nodiscard]] std::size_t get_iov_count() const noexcept { return iov_count_; }
  /// Null if there are no descriptors, because verbs dereferences every element of the array.
  [[nodiscard]] void** get_descriptors() noexcept { return descriptors_[0] ? descriptors_.data() : nullptr; }
  [[nodiscard]] std::uint64_t get_flags() const noexcept { return FI_COMPLETION | (is_inline_ ? FI_INJECT : 0); }

  /// Whether the provider references none of the caller's memory.
  [[nodiscard]] bool is_copy() const noexcept { return is_copied_; }
  /// The bytes that were registered for this post alone.
  [[nodiscard]] std::size_t get_pinned_bytes() const noexcept { return registration_count_ > 0 ? size_ : 0; }

  std::uint8_t step = 0;      ///< For a caller that expects more than one completion.
  bool is_abandoned = false;  ///< Its operation must end, even if the provider has started on it.

 private:
  struct coverage {
    std::size_t bytes = 0;
    std::size_t ranges = 0;
  };

  coverage set_remote_ranges(const rma_transfer& op, std::size_t max_bytes, std::size_t max_ranges) noexcept;
  void stage_borrowed(const transfer& op, std::size_t requested_size, const post_limits& limits);
  void stage_copy(const transfer& op, std::size_t size, const post_limits& limits);
  bool set_iovs(const transfer& op, std::size_t max_bytes, std::size_t max_segments) noexcept;
  bool find_regions();
  void register_remaining(const transfer& op);
  bool copy_through_slot(const transfer& op, std::size_t size);
  void copy_through_heap(const transfer& op, std::size_t size);
  void copy_into(std::byte* destination, void* descriptor, const transfer& op, std::size_t size) noexcept;
  void release_registrations() noexcept;

  packet_pool& pool_;
  std::array<iovec, max_iovs> iovs_;
  std::array<void*, max_iovs> descriptors_{};
  std::array<fi_rma_iov, max_iovs> remote_;
  packet_ptr slot_;
  message_bytes heap_;
  std::array<shared_registration, max_iovs> registrations_;
  position begin_;
  position end_;
  std::size_t size_ = 0;
  std::uint8_t iov_count_ = 0;
  std::uint8_t registration_count_ = 0;
  bool is_inline_ = false;
  bool is_copied_ = false;
};

}  // namespace weft::detail
