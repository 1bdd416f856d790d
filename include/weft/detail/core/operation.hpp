#pragma once

#include <weft/detail/core/list_hook.hpp>
#include <weft/detail/core/nodes.hpp>
#include <weft/detail/core/status.hpp>

#include <boost/intrusive/unordered_set_hook.hpp>

#include <cstddef>
#include <cstdint>
#include <span>

namespace weft::detail {

/// Identifies an operation for cancellation, which may arrive after the operation has been destroyed.
enum class operation_id : std::uint64_t { none };

// Each thread reserves ids in blocks, to avoid writing a shared cache line for every operation.
inline constexpr std::uint64_t operation_ids_per_block = 1U << 20U;
[[gnu::tls_model("initial-exec")]] extern constinit thread_local std::uint64_t last_operation_id;
std::uint64_t reserve_operation_ids() noexcept;

inline operation_id allocate_operation_id() noexcept {
  if (last_operation_id % operation_ids_per_block == 0) last_operation_id = reserve_operation_ids();
  return operation_id{++last_operation_id};
}

/// Asio's `terminal` cancellation type, or its `partial` and `total` types.
enum class cancel_mode { terminal, non_terminal };

struct operation;
struct operation_timeout;

/// Holds an operation's result until immediately before its handler runs, so that an earlier cancellation loses no
/// data. Both functions are called under the fabric's lock.
class result_source {
 public:
  virtual void take_result(operation& op) = 0;
  /// Called before `op` is destroyed without its handler having been invoked.
  virtual void abandon(operation& op) noexcept = 0;

 protected:
  ~result_source() = default;
};

/// A pending asynchronous operation, as the compiled library sees it.
struct operation : list_hook<> {
  enum class completion_action { invoke, destroy };

  /// Frees the operation and, for `invoke`, calls its handler. Null for the library's internal transfers.
  void (*finish)(operation&, completion_action) = nullptr;
  result_source* source = nullptr;  ///< Set only while the operation is ready and its result has not been taken.
  operation_id id = operation_id::none;
  operation_timeout* timeout = nullptr;  ///< Requires an `id`.
  /// Links an operation that has an id into the engine's index, from its start until it completes.
  boost::intrusive::unordered_set_member_hook<boost::intrusive::link_mode<boost::intrusive::normal_link>> index_hook;
  status result = status::ok;
  bool needs_dispatch = false;  ///< Whether `finish` dispatches the handler to an executor, such as a strand.
  bool is_in_progress = false;  ///< Whether cancellation requires more than removal from a queue.
};

/// Called immediately before a handler with `needs_dispatch` runs. If it runs inline, this lets another thread dispatch
/// the next handler concurrently.
void on_handler_dispatched() noexcept;

/// Set whenever this thread starts an operation. Tells the poll loop whether a handler has started one.
[[gnu::tls_model("initial-exec")]] extern constinit thread_local bool operation_started;

using segment = std::span<std::byte>;

/// A position in a sequence of segments.
struct position {
  std::size_t index = 0;
  std::size_t offset = 0;
};

/// An address in a peer's memory, as the provider expects it.
struct rma_address {
  std::uint64_t address = 0;
  std::uint64_t key = 0;

  bool operator==(const rma_address&) const = default;
};

/// An operation that transfers bytes.
struct transfer : operation {
  enum class opcode : std::uint8_t { send, receive, put, get, fetch_add, compare_swap, fence };

  opcode kind = opcode::send;
  bool is_overhead = false;  ///< Whether the buffers hold protocol data, which the copy counters exclude.
  std::span<const segment> buffers;
  std::size_t size = 0;         ///< The total size of `buffers`.
  std::size_t transferred = 0;  ///< The result.

  // The remaining members belong to the queue that holds the transfer.
  rma_address remote;
  position next;
  std::size_t posted = 0;
  std::uint32_t peer_slot = 0;  ///< The peer's index in an `rdm_endpoint`.
  std::uint16_t in_flight_posts = 0;
  bool is_fragment = false;    ///< Part of a large transfer: never copied, however small the part is.
  void* descriptor = nullptr;  ///< Of a registration that covers the only buffer, if the transfer's owner holds one.
};

/// The base of every put and get.
struct rma_transfer : transfer {
  /// The offset of each buffer from `remote`. Empty if the remote range is contiguous.
  std::span<const std::uint64_t> offsets;
};

}  // namespace weft::detail
