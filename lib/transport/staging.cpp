#include "transport/staging.hpp"

#include <rdma/fi_atomic.h>

#include <algorithm>

#include "base/bytes.hpp"
#include "base/text.hpp"
#include "memory/range_check.hpp"

namespace weft::detail {
namespace {

using opcode = transfer::opcode;

constexpr std::size_t max_chunk_size = std::size_t{4} << 20U;
// Small, so that many connections can transfer concurrently under RLIMIT_MEMLOCK.
constexpr std::size_t max_registered_chunk_size = std::size_t{256} << 10U;

// Bounds the search for segments that are adjacent in the peer's memory.
constexpr std::size_t max_segments_per_post = 64;

bool is_outbound(const transfer& op) noexcept { return op.kind == opcode::send || op.kind == opcode::put; }
bool is_inbound(const transfer& op) noexcept { return op.kind == opcode::receive || op.kind == opcode::get; }

ofi::access_flags get_access_flags(const transfer& op) noexcept {
  if (is_outbound(op)) return ofi::access_flags::source;
  return is_inbound(op) ? ofi::access_flags::sink : ofi::access_flags::local;
}

segment iov_to_segment(const iovec& iov) noexcept { return {static_cast<std::byte*>(iov.iov_base), iov.iov_len}; }

bool is_truncated(packet_pool& pool, const transfer& op, position start, std::size_t size) noexcept {
  return pool.get_registrar().get_address_space().find_truncation(op.buffers, start, size).has_value();
}

// Call directly before copying `size` bytes of `op` from `start`.
void check_source(packet_pool& pool, const transfer& op, position start, std::size_t size) {
  const bool was_checked = op.kind == opcode::put || (op.kind == opcode::send && op.size >= min_checked_size);
  if (was_checked && is_truncated(pool, op, start, size))
    throw failure(status::bad_address, "cannot read the buffer: its mapped file has been truncated");
}

}  // namespace

staging::staging(packet_pool& pool, const transfer& op, const post_limits& limits, buffer_mode mode)
    : pool_(pool), begin_(op.next) {
  if (const device_table& devices = pool.get_registrar().get_devices();
      devices.is_enabled() && !op.descriptor && op.posted == 0 && devices.find_usage(op.buffers)) {
    throw failure(
        status::not_supported,
        "a buffer is CUDA memory, which needs a channel, a stream, a call or an rdm_endpoint with introductions");
  }
  const std::size_t size_limit = mode == buffer_mode::copied ? packet_pool::max_slot_size : max_chunk_size;
  std::size_t requested_size =
      std::min(op.size - op.posted, is_divisible(op) ? std::min(limits.size, size_limit) : limits.size);
  if (is_divisible(op)) {
    requested_size = set_remote_ranges(static_cast<const rma_transfer&>(op), requested_size,
                                       std::clamp<std::size_t>(limits.remote_iov, 1, max_iovs))
                         .bytes;
  }
  mode == buffer_mode::copied ? stage_copy(op, requested_size, limits) : stage_borrowed(op, requested_size, limits);
}

// Fills `remote_` with the remote ranges of the next bytes.
staging::coverage staging::set_remote_ranges(const rma_transfer& op, std::size_t max_bytes,
                                             std::size_t max_ranges) noexcept {
  if (op.offsets.empty()) {
    remote_[0] = {op.remote.address + op.posted, max_bytes, op.remote.key};
    return {max_bytes, 1};
  }
  coverage covered;
  position cursor = begin_;
  for (std::size_t segment_count = 0; segment_count < max_segments_per_post && covered.bytes < max_bytes;
       ++segment_count) {
    const offset_segment chunk = take_offset_segment(op.buffers, op.offsets, cursor, max_bytes - covered.bytes);
    const std::uint64_t address = op.remote.address + chunk.offset;
    if (covered.ranges == 0 || remote_[covered.ranges - 1].addr + remote_[covered.ranges - 1].len != address) {
      if (covered.ranges == max_ranges) break;
      remote_[covered.ranges++] = {address, 0, op.remote.key};
    }
    remote_[covered.ranges - 1].len += chunk.bytes.size();
    covered.bytes += chunk.bytes.size();
  }
  return covered;
}

void staging::stage_borrowed(const transfer& op, std::size_t requested_size, const post_limits& limits) {
  const std::size_t max_segments = std::min<std::size_t>(limits.iov, max_iovs);
  if (!set_iovs(op, requested_size, max_segments) && !is_divisible(op)) return stage_copy(op, requested_size, limits);
  descriptors_.fill(op.descriptor);
  if (!pool_.is_registered() || size_ == 0 || op.descriptor || find_regions()) return;

  if (is_outbound(op) && requested_size <= limits.inject && size_ == requested_size) {
    release_registrations();
    is_inline_ = true;
    return;
  }
  // Many small segments are faster as one copy.
  const std::size_t slot_size =
      is_divisible(op) ? std::min(requested_size, packet_pool::max_slot_size) : requested_size;
  const bool is_zero_copy = op.is_fragment && size_ == requested_size;
  if (size_ <= slot_size && !is_zero_copy && copy_through_slot(op, slot_size)) return;

  if (is_divisible(op)) set_iovs(op, std::min(requested_size, max_registered_chunk_size), max_segments);
  try {
    register_remaining(op);
  } catch (const failure& cause) {
    // Memory is exhausted, or cannot be pinned, like a mapped file on some systems.
    release_registrations();
    if (is_divisible(op)) {
      if (!copy_through_slot(op, slot_size)) throw failure(status::no_memory, cause.what());
    } else {
      if (cause.get_code() == status::no_memory) throw;
      copy_through_heap(op, requested_size);
      register_remaining(op);
    }
  }
}

void staging::stage_copy(const transfer& op, std::size_t size, const post_limits& limits) {
  is_inline_ = pool_.is_registered() && is_outbound(op) && size <= limits.inject;
  const bool needs_descriptor = pool_.is_registered() && !is_inline_ && size > 0;
  if (needs_descriptor && copy_through_slot(op, size)) return;
  copy_through_heap(op, size);
  if (needs_descriptor) register_remaining(op);
}

// Returns false if `max_bytes` spans more than `max_segments` segments.
bool staging::set_iovs(const transfer& op, std::size_t max_bytes, std::size_t max_segments) noexcept {
  end_ = begin_;
  size_ = iov_count_ = 0;
  while (size_ < max_bytes && iov_count_ < max_segments) {
    const segment chunk = take_segment(op.buffers, end_, max_bytes - size_);
    iovs_[iov_count_++] = {chunk.data(), chunk.size()};
    size_ += chunk.size();
  }
  return size_ == max_bytes;
}

bool staging::find_regions() {
  bool all_found = true;
  for (std::size_t index = 0; index < iov_count_; ++index) {
    registrations_[index] = pool_.get_registrar().find_region(iov_to_segment(iovs_[index]));
    descriptors_[index] = registrations_[index] ? registrations_[index]->get_descriptor() : nullptr;
    all_found = all_found && registrations_[index];
  }
  return all_found;
}

void staging::register_remaining(const transfer& op) {
  for (std::size_t index = 0; index < iov_count_; ++index) {
    if (registrations_[index]) continue;
    registrations_[index] = pool_.get_registrar().register_memory(iov_to_segment(iovs_[index]), get_access_flags(op));
    descriptors_[index] = registrations_[index]->get_descriptor();
    ++registration_count_;
  }
}

void staging::release_registrations() noexcept {
  registrations_ = {};
  descriptors_ = {};
  registration_count_ = 0;
}

bool staging::copy_through_slot(const transfer& op, std::size_t size) {
  const auto usage =
      op.kind == opcode::receive ? packet_pool::slot_usage::posted_receive : packet_pool::slot_usage::transient;
  if (!pool_.has_slot_capacity(size, usage)) return false;
  check_source(pool_, op, begin_, size);
  slot_ = pool_.acquire(size, usage);
  release_registrations();
  copy_into(slot_->data, slot_->descriptor, op, size);
  return true;
}

void staging::copy_through_heap(const transfer& op, std::size_t size) {
  check_source(pool_, op, begin_, size);
  try {
    heap_ = {static_cast<std::byte*>(allocate_node(size)), node_deleter{size}};
  } catch (const std::bad_alloc&) {
    throw failure(status::no_memory, "cannot allocate " + format_byte_count(size) + " for a bounce buffer");
  }
  copy_into(heap_.get(), nullptr, op, size);
}

void staging::copy_into(std::byte* destination, void* descriptor, const transfer& op, std::size_t size) noexcept {
  iovs_[0] = {destination, size};
  descriptors_[0] = descriptor;
  iov_count_ = 1;
  size_ = size;
  is_copied_ = true;
  end_ = begin_;
  if (is_inbound(op)) return skip_bytes(op.buffers, end_, size);
  gather(op.buffers, end_, {destination, size});
}

long staging::post(fid_ep& endpoint, fi_addr_t peer, const transfer& op, void* context) noexcept {
  if (is_message(op)) {
    const fi_msg message{get_iovs(), get_descriptors(), iov_count_, peer, context, 0};
    return op.kind == opcode::send ? fi_sendmsg(&endpoint, &message, get_flags())
                                   : fi_recvmsg(&endpoint, &message, get_flags());
  }
  if (is_divisible(op)) {
    const std::size_t ranges = set_remote_ranges(static_cast<const rma_transfer&>(op), size_, max_iovs).ranges;
    const fi_msg_rma message{get_iovs(), get_descriptors(), iov_count_, peer, remote_.data(), ranges, context, 0};
    if (op.kind == opcode::get) return fi_readmsg(&endpoint, &message, get_flags());
    const bool has_delivery_complete = !pool_.get_registrar().get_traits().completes_writes_early;
    return fi_writemsg(&endpoint, &message, get_flags() | (has_delivery_complete ? FI_DELIVERY_COMPLETE : 0));
  }
  auto* words = static_cast<std::uint64_t*>(iovs_[0].iov_base);
  void* descriptor = descriptors_[0];
  std::uint64_t* operand = words + atomic_transfer::operand;
  std::uint64_t* previous = words + atomic_transfer::previous;
  if (op.kind == opcode::fetch_add) {
    return fi_fetch_atomic(&endpoint, operand, 1, descriptor, previous, descriptor, peer, op.remote.address,
                           op.remote.key, FI_UINT64, FI_SUM, context);
  }
  return fi_compare_atomic(&endpoint, operand, 1, descriptor, words + atomic_transfer::expected, descriptor, previous,
                           descriptor, peer, op.remote.address, op.remote.key, FI_UINT64, FI_CSWAP, context);
}

void staging::commit(transfer& op, traffic_stats& counters) const noexcept {
  op.next = end_;
  op.posted += size_;
  counters.registrations += registration_count_;
}

void staging::deliver(transfer& op, std::size_t size, traffic_stats& counters) const noexcept {
  size = op.kind == opcode::receive ? std::min(size, size_) : size_;
  op.transferred += size;
  if (!op.is_overhead && (is_outbound(op) || is_inbound(op))) {
    (is_copied_ || is_inline_ ? counters.bytes_copied : counters.bytes_zero_copy) += size;
  }
  if (!is_copied_ || is_outbound(op)) return;
  if (op.kind == opcode::get && is_truncated(pool_, op, begin_, size)) return void(op.result = status::bad_address);
  position cursor = begin_;
  scatter(iov_to_segment(iovs_[0]).first(size), op.buffers, cursor);
}

}  // namespace weft::detail
