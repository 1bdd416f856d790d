#pragma once

#include <weft/detail/core/object_core.hpp>
#include <weft/detail/core/ticket_fields.hpp>
#include <weft/extent.hpp>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace weft::detail {

/// A validated list of extents, with adjacent ones merged.
struct extent_plan {
  std::vector<segment> buffers{};
  std::vector<std::uint64_t> offsets{};
  std::uint64_t end_offset = 0;  ///< The highest end offset of any extent, relative to the ticket.
  position next_request{};       ///< For a protocol that requests the extents one at a time.
  status error = status::ok;
  std::string error_text{};
};

/// A put, a get, an atomic or a fence.
struct remote_transfer : rma_transfer {
  remote_range target;
  std::uint64_t offset = 0;
  std::unique_ptr<extent_plan> plan;
  std::optional<std::uint64_t> notification;  ///< Only for a put.
};

/// Converts a single-buffer put or get, whose `target` is set, into a transfer of `extents`. A validation error is
/// stored in `op.plan`.
void plan_extents(remote_transfer& op, std::span<const extent> extents) noexcept;

/// An atomic operation. Its only buffer is `words`.
struct atomic_transfer : remote_transfer {
  enum word : std::size_t { operand, expected, previous };

  atomic_transfer() noexcept {
    buffers = {&storage, 1};
    size = storage.size();
  }

  std::array<std::uint64_t, 3> words{};
  // Not std::as_writable_bytes, which would instantiate two more span types in every translation unit.
  segment storage{reinterpret_cast<std::byte*>(words.data()), sizeof(words)};
};

class grant_core;

struct notification_operation : operation {
  std::shared_ptr<grant_core> grant;  ///< Set from the start of the wait until it is taken or abandoned.
  std::uint64_t value = 0;
};

/// The compiled implementation of a `grant`.
class grant_core : public cancellable {
 public:
  virtual void revoke(operation& op) = 0;
  virtual void wait_notification(notification_operation& op) = 0;
  /// Sets the final result of `op`, immediately before its handler runs.
  virtual void take_notification(notification_operation& op) = 0;
  /// Called before `op` is destroyed without its handler having been invoked.
  virtual void abandon(notification_operation& op) noexcept = 0;
  /// Revokes the grant immediately, closing connections if necessary.
  virtual void close() noexcept = 0;

  ticket_fields ticket;
};

/// The compiled implementation of a `memory_region`. The destructor deregisters the region.
class region_core {
 public:
  virtual ~region_core() = default;
};

/// Throws `failure`.
std::unique_ptr<region_core> make_region_core(const std::shared_ptr<fabric_core>& fabric, segment memory,
                                              remote_access rights);

class pool_core;

/// Returns a block to its pool.
struct block_deleter {
  void operator()(std::byte* block) const noexcept;
  std::shared_ptr<pool_core> pool;
};
using pool_block = std::unique_ptr<std::byte, block_deleter>;

struct acquire_operation : operation {
  pool_block block;
};

/// The compiled implementation of a `buffer_pool`.
class pool_core : public cancellable {
 public:
  virtual void acquire(acquire_operation& op) = 0;
  virtual pool_block try_acquire() = 0;
  virtual void release_block(std::byte* block) noexcept = 0;
  virtual std::size_t available() = 0;
  virtual void cancel_all() = 0;
  void close() noexcept { cancel_all(); }

  segment memory;
  std::size_t block_size = 0;
};

inline void block_deleter::operator()(std::byte* block) const noexcept { pool->release_block(block); }

/// Throws `failure`.
std::shared_ptr<pool_core> make_pool_core(const std::shared_ptr<fabric_core>& fabric, std::size_t count,
                                          std::size_t size, remote_access rights);

}  // namespace weft::detail
