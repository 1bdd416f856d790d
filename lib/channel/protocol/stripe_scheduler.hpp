#pragma once

#include <weft/detail/node_allocator.hpp>

#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "base/node_allocated.hpp"
#include "channel/protocol/bulk_rails.hpp"

namespace weft::detail::protocol {

class job;
struct chunk;

/// A read that follows a write, and completes only when the write's data is in the target's memory.
struct flush_read : rma_transfer {
  chunk* write = nullptr;
};

/// A bounded part of a job, on one rail. It waits for its remote address, and is then launched. On a main rail, its
/// data is copied through frames.
struct chunk final : rma_transfer, list_hook<chunk>, node_allocated {
  chunk(job& parent_job, rail_id rail, std::uint64_t offset) noexcept
      : parent_job(parent_job), rail(rail), offset(offset) {}

  job& parent_job;
  rail_id rail;
  std::uint64_t offset;
  std::optional<key_request_id> key_request;
  std::optional<time_point> launch_time;
  std::shared_ptr<const void> registration;  ///< Covers the chunk's buffer, if the job has registered it.

  std::optional<flush_read> flush;
  std::uint64_t priority_credit_at_launch = 0;  ///< Detects messages delivered while the chunk was in flight.
  unsigned pending_post_count = 0;
  std::uint32_t copy_serial = 0;  ///< Identifies the chunk in `framed_access`.
  bool is_packed = false;         ///< Whether it is sent as a packed access.
  std::vector<segment, node_allocator<segment>> slices;
  std::vector<std::uint64_t, node_allocator<std::uint64_t>> slice_offsets;
};

/// Performs a job in place of the scheduler.
class job_delegate {
 public:
  /// `job::end_delegation` follows, now or later.
  virtual void stop(status error) noexcept = 0;

 protected:
  ~job_delegate() = default;
};

/// A transfer between local buffers and the peer's memory: a put, a get, or the pull of a rendezvous message.
class job : public list_hook<job> {
 public:
  /// Each class has its own in-flight limit on every rail, so that none blocks another.
  enum class traffic_class : std::size_t { pull, small_access, large_access };
  static constexpr std::size_t class_count = 3;

  /// `offsets` has the same meaning as in `rma_transfer`.
  job(traffic_class job_class, transfer::opcode direction, std::span<const segment> buffers, std::uint64_t size,
      std::span<const std::uint64_t> offsets = {}) noexcept
      : class_(job_class), direction_(direction), buffers_(buffers), offsets_(offsets), size_(size) {}
  virtual ~job() = default;

  /// Whether the job has succeeded or failed, and no chunk references its buffers.
  [[nodiscard]] bool is_finished() const noexcept {
    return chunks_.empty() && (result_ != status::ok || transferred_bytes_ == size_);
  }
  [[nodiscard]] bool is_pull() const noexcept { return class_ == traffic_class::pull; }
  [[nodiscard]] transfer::opcode get_direction() const noexcept { return direction_; }
  [[nodiscard]] std::span<const segment> get_buffers() const noexcept { return buffers_; }
  [[nodiscard]] std::span<const std::uint64_t> get_offsets() const noexcept { return offsets_; }
  [[nodiscard]] std::uint64_t get_size() const noexcept { return size_; }

  /// In place of `stripe_scheduler::start`.
  void begin_delegation(job_delegate& delegate) noexcept { delegate_ = &delegate; }
  void end_delegation(status result) noexcept {
    delegate_ = nullptr;
    result_ = result;
    transferred_bytes_ = size_;
  }

  [[nodiscard]] status get_result() const noexcept { return result_; }
  [[nodiscard]] const list<chunk, chunk>& get_chunks() const noexcept { return chunks_; }

  /// Appends the rail of each chunk.
  void collect_rails(std::vector<rail_id>& rails) const {
    for (const chunk& part : chunks_) rails.push_back(part.rail);
  }

 private:
  friend class stripe_scheduler;

  struct range {
    std::uint64_t offset;
    std::uint64_t size;
  };

  position seek(std::uint64_t offset) noexcept { return cursor_.seek(buffers_, offset); }
  [[nodiscard]] std::size_t get_class_index() const noexcept { return std::to_underlying(class_); }

  /// The rail for this job's chunks on the path of `main`, or null if none is usable now.
  virtual const rail_state* select_rail(rail_state& main) = 0;
  /// Resolves a new chunk's remote address and launches it, either now or when the peer responds.
  virtual void resolve_chunk(chunk& part) = 0;
  virtual void on_chunk_transferred(const chunk& part) = 0;
  /// The rail has reported a chunk's result, and the chunk has been destroyed. May destroy the job, if it is finished.
  virtual void on_chunk_ended() {}
  /// The chunk is about to be destroyed, and has not succeeded.
  virtual void on_chunk_dropped(const chunk& /*part*/) noexcept {}
  [[nodiscard]] virtual bool has_device_buffers() const noexcept { return false; }

  traffic_class class_;
  transfer::opcode direction_;
  std::span<const segment> buffers_;
  std::span<const std::uint64_t> offsets_;
  buffer_cursor cursor_;
  std::uint64_t size_;
  std::uint64_t next_offset_ = 0;
  std::uint64_t assigned_bytes_ = 0;
  std::uint64_t transferred_bytes_ = 0;
  std::vector<range, node_allocator<range>> unassigned_ranges_;  // Ranges below `next_offset_` that still need a chunk.
  list<chunk, chunk> chunks_;
  std::vector<std::pair<rail_id, registered_memory>> registered_;  // The latest registration on each rail.
  status result_ = status::ok;
  job_delegate* delegate_ = nullptr;
};

/// Splits jobs into chunks, and assigns them to rails in proportion to measured throughput. The jobs of each
/// class are scheduled in FIFO order.
class stripe_scheduler {
 public:
  static constexpr std::size_t max_chunk_size = std::size_t{1} << 20U;

  stripe_scheduler(session_host& host, session_clock& time, packetiser& packets, bulk_rails& bulk) noexcept
      : host_(host), time_(time), packets_(packets), bulk_(bulk) {}

  /// The job stays linked until it is destroyed, which is allowed once `is_finished()`.
  void start(job& transfer_job);
  /// The only bulk rail, if it can take a small access of `size` bytes as one chunk now. Otherwise null.
  [[nodiscard]] const rail_state* find_rail_for_whole(std::size_t size) const noexcept;
  /// As `start`, for a small access with a contiguous remote range, whose rail and address are known.
  void start_whole(job& transfer_job, const rail_state& bulk, rma_address remote_address);
  /// Launches no more chunks of the job. Chunks in flight on a bulk rail still have to complete.
  void stop(job& transfer_job, status error) noexcept;

  // Operations on a chunk that waits for its remote address.
  /// If `flush` is set, a put is followed by a read of that address.
  void launch_chunk(chunk& part, rma_address remote_address, std::optional<rma_address> flush = std::nullopt);
  /// For a packed or copied chunk, which its job sends itself and then passes to `on_transferred`.
  void prepare_chunk(chunk& part);
  /// For a job whose buffers lie in one region of device memory. Returns false unless the chunk's NIC can access that.
  bool try_use_device_region(chunk& part);
  void truncate_chunk(chunk& part, std::size_t size);
  void fill_chunk(chunk& part, const_segment bytes);

  /// Creates chunks up to the in-flight limits.
  void schedule_chunks() {
    for (auto& jobs : class_queues_) {
      if (!jobs.empty()) schedule_chunks(jobs);
    }
  }

  void on_transferred(transfer& op);

  /// The message just delivered itself requests a large access, so it must not throttle large accesses.
  void exclude_from_priority(std::size_t size) noexcept { excluded_credit_ += get_credit_cost(size); }

  /// Rail `id` is closed locally. The peer's end may still apply a lost put, so puts then pause until `clear_fence`.
  /// Lost chunks are repeated, unless their memory has become inaccessible.
  void on_rail_lost(rail_id id);
  void clear_fence() noexcept { set_fence(fence_cause::lost_put, false); }
  /// Puts also pause while the peer may still apply the frames of a cancelled put.
  void set_copy_fence(bool is_set) noexcept { set_fence(fence_cause::copied_put, is_set); }
  /// Likewise for the requests of a cancelled put to device memory.
  void set_device_fence(bool is_set) noexcept { set_fence(fence_cause::device_put, is_set); }
  [[nodiscard]] bool is_fenced() const noexcept { return fence_causes_ != 0; }

  /// The launch time of the oldest chunk in flight on rail `id`, or `never`.
  [[nodiscard]] time_point get_oldest_launch_time(rail_id id) const noexcept;

 private:
  /// The in-flight load and the measured throughput of one path.
  struct rate_estimator {
    [[nodiscard]] double get_rate() const noexcept { return bytes / seconds; }
    [[nodiscard]] double get_in_flight_bytes() const noexcept {
      return static_cast<double>(class_bytes[0] + class_bytes[1] + class_bytes[2]);
    }

    std::array<std::size_t, job::class_count> class_bytes{};
    std::array<std::size_t, job::class_count> class_chunks{};
    // Exponentially decaying sums, initialised to a conservative rate.
    double bytes = 65'536;
    double seconds = 0.001;
    time_point last_completion_time;
    time_point throttle_end_time;  // Until then, large accesses are sent in bursts of `burst_size` bytes.
    std::size_t burst_size = 0;
    std::size_t burst_bytes_used = 0;
  };

  struct rail_assignment {
    const rail_state* state = nullptr;
    std::size_t size = 0;
  };

  enum class fence_cause : unsigned { lost_put = 1, copied_put = 2, device_put = 4 };

  void set_fence(fence_cause cause, bool is_set) noexcept {
    fence_causes_ = is_set ? fence_causes_ | std::to_underlying(cause) : fence_causes_ & ~std::to_underlying(cause);
  }
  rate_estimator& get_estimator(rail_id id) noexcept { return estimators_[get_path_index(id)]; }

  void schedule_chunks(list<job, job>& jobs);
  rail_assignment select_assignment(job& transfer_job);
  std::size_t get_chunk_size(const rail_state& state) noexcept;
  bool is_pausing(rate_estimator& path);
  [[nodiscard]] std::uint64_t get_priority_credit() const noexcept {
    return packets_.get_returned_credit() - excluded_credit_;
  }
  void measure_chunk(const chunk& part);
  void throttle_for_messages(const chunk& completed, time_point now);
  /// Whether each chunk is one `inline_data` frame.
  static bool is_inline_pull(const rail_state& state, const job& transfer_job) noexcept {
    return transfer_job.class_ == job::traffic_class::pull && !is_bulk(state.id);
  }
  bool has_capacity(const rail_state& state, const job& transfer_job);
  void create_chunk(job& transfer_job, rail_assignment assignment);
  void assign_bytes(chunk& part, std::size_t size) noexcept;
  static std::size_t fit_slices(chunk& part, const rail_state& state, std::size_t max_bytes);
  static void use_registration(chunk& part, rail_state& state, segment buffer);
  bool has_memory_fault(const job& transfer_job, rail_id id);
  void finish_chunk(chunk& part, bool is_transferred);

  session_host& host_;
  session_clock& time_;
  packetiser& packets_;
  bulk_rails& bulk_;
  unsigned fence_causes_ = 0;
  std::uint64_t excluded_credit_ = 0;  // Window credit of the messages that are excluded from `get_priority_credit`.
  std::array<list<job, job>, job::class_count> class_queues_;
  std::array<rate_estimator, max_paths> estimators_{};
  std::byte flush_byte_{};
  const segment flush_buffer_{&flush_byte_, 1};
};

}  // namespace weft::detail::protocol
