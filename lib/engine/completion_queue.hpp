#pragma once

#include <rdma/fi_domain.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>

#include "engine/completion.hpp"
#include "engine/wait_source.hpp"
#include "ofi/handle.hpp"
#include "ofi/quirks/speculative_poller.hpp"

namespace weft::detail {

class domain;

/// A CQ that endpoints share. Each reserves an entry for every operation that it may post, so the queue cannot overrun.
class completion_queue final : public wait_source {
 public:
  /// Brackets each call that reads completions from the provider. Their dispatch is outside the bracket.
  class read_guard {
   public:
    /// Returns false to skip this read.
    virtual bool before_read() = 0;
    virtual void after_read() noexcept = 0;

   protected:
    ~read_guard() = default;
  };

  /// Throws `failure`.
  completion_queue(engine& owner, domain& parent_domain, std::size_t capacity);

  [[nodiscard]] fid& native_handle() const noexcept { return handle_->fid; }
  [[nodiscard]] std::size_t capacity() const noexcept { return capacity_; }

  [[nodiscard]] std::size_t get_reserved_entries() const noexcept { return reserved_entries_; }

  /// Incremented on each read from the provider. Never zero.
  [[nodiscard]] std::uint64_t get_poll_count() const noexcept { return poll_count_; }

  /// Reserves `entries` for one endpoint. Returns false if the queue is at its limit of entries or endpoints.
  bool reserve(std::size_t entries) noexcept;

  /// Releases the reservation of a closed endpoint. The queue may still hold entries that point into `contexts`, so
  /// both the contexts and the capacity are retained until those entries must have been read.
  void release(std::size_t entries, std::shared_ptr<void> contexts);

  /// Dispatches all current completions. Do not call from a completion handler.
  void drain();

  /// Passes `deferred` to `engine::defer_throttled` once all current completions have been dispatched. All such tasks
  /// share the necessary polls, each of which may take time linear in the number of endpoints.
  void defer_until_drained(task& deferred) noexcept;

  /// Makes the provider service `socket_count` sockets, without reading any entry.
  void make_progress(std::size_t socket_count) noexcept;

  /// Only for a tagged queue.
  void set_read_guard(read_guard& guard) noexcept { read_guard_ = &guard; }

  /// Makes a tagged queue fill in `completion::sender`.
  void enable_source_addresses() noexcept { reads_source_addresses_ = true; }

  /// Stops reading a tagged queue permanently, so that its endpoints make no more progress.
  void disable() noexcept {
    is_disabled_ = true;
    disable_trywait();
  }

 private:
  static constexpr std::uint64_t no_speculation = ~std::uint64_t{0};

  struct retired_reservation {
    std::size_t entries;
    std::uint64_t release_at_entry;  // A value of `entries_read_`.
    std::shared_ptr<void> contexts;
  };

  bool read() override;
  bool try_sleep() override;
  void postpone_speculation() noexcept;
  [[gnu::noinline]] bool read_slow_path();
  inline long read_untagged(bool may_speculate);
  long read_tagged();
  long read_errors();
  bool read_error();
  void release_tasks(bool is_empty) noexcept;
  static void dispatch(void* context, const completion& entry);

  domain& domain_;
  ofi::handle<fid_cq> handle_;
  read_guard* read_guard_ = nullptr;
  bool is_tagged_;
  bool needs_slow_path_ = is_tagged_;  // Tagged or spinning, or has retired reservations or tasks.
  bool is_spinning_ = false;           // Whether the latest read was empty, and the next may speculate.
  bool reads_source_addresses_ = false;
  bool is_disabled_ = false;
  ofi::speculative_poller poller_;
  std::size_t capacity_;
  std::size_t reserved_entries_ = 0;
  std::uint64_t poll_count_ = 1;
  std::uint64_t entries_read_ = 0;
  std::uint64_t speculation_start_entry_ = no_speculation;  // A value of `entries_read_`.
  std::deque<retired_reservation> retired_reservations_;
  list<task, task> drain_tasks_;       // Run once the queue is empty, or `entries_read_` reaches `drained_at_entry_`.
  list<task, task> next_drain_tasks_;  // Added after `drained_at_entry_` was set, so they need a later threshold.
  std::uint64_t drained_at_entry_ = 0;
};

}  // namespace weft::detail
