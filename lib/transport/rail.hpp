#pragma once

#include <weft/detail/core/connection_core.hpp>

#include <chrono>
#include <memory>
#include <optional>

#include "transport/packet.hpp"

namespace weft::detail {

class access_rail;
struct message_queues;
struct persistent_memory;
namespace shm {
class pool_exchange;
}

/// Memory that a rail has registered. The registration lasts as long as this object.
struct registered_memory {
  [[nodiscard]] rma_address get_remote_address(const std::byte* first) const noexcept {
    return {start.address + static_cast<std::uint64_t>(first - bytes.data()), start.key};
  }

  segment bytes;
  rma_address start;
  void* descriptor = nullptr;
  std::shared_ptr<const void> registration;
};

/// Carries the packets and remote accesses of one channel, and is the channel's only interface to the transport.
///
/// Packets arrive whole and in order, and accesses take effect in order. Every function requires the fabric's lock.
class rail {
 public:
  /// Called from the poll loop, and never inside a call to the rail. A callback may close the rail.
  class observer {
   public:
    /// The observer may keep a reference to the packet only if `may_retain` is true.
    virtual void on_packet(rail& source, packet& received, bool may_retain) = 0;
    /// The incoming message queue has a new record. Returns whether the observer has made progress. Throws `failure`.
    [[gnu::cold]] virtual bool on_queued_message() { return false; }
    /// A send has finished, or more receives have been posted. For a packet from `commit`, it may be omitted unless
    /// `defers_packets` has returned true.
    virtual void on_ready(rail& source) = 0;
    /// `op.result` is set. A failure affects only this access, and `error_text` describes it.
    virtual void on_transferred(rail& source, transfer& op) = 0;
    /// The rail has failed, or the peer has closed it. It must still be closed locally. The rail has counted the error
    /// unless `cause` is `eof` and `error_text` is empty.
    virtual void on_lost(rail& source, status cause) = 0;
    /// An asynchronous close has finished.
    virtual void on_closed(rail& source) = 0;

   protected:
    ~observer() = default;
  };

  struct capabilities {
    /// Whether registration pins memory, which is limited.
    bool pins_memory = false;
    /// Whether a write can complete before its data is visible. A later read or packet on this rail flushes it.
    bool completes_writes_early = false;
    /// The number of receives posted before the peer could send. Zero if packets need no posted receive.
    std::uint8_t initial_receives = 0;
    /// The maximum number of packets in flight.
    std::uint32_t max_sends = 4;
    /// Bulk rail only: whether it carries packets, because they transfer small extents faster than remote access.
    bool packs_extents = false;
    /// Main rail only: whether it opens its bulk rail itself, so that closing it also ends such an attempt.
    bool opens_bulk_rail = false;
    /// Whether weft copies the data of puts and gets, and counts those copies in the rail's counters.
    bool copies_accesses = false;
    /// Main rail only: whether `send_with_payload` usually needs no copy.
    bool sends_payloads_directly = false;
  };

  enum class registration_purpose {
    local_source,
    local_sink,
    remote_read,
    deferred_remote_read,  ///< For a message queued behind another. Registered only if memory is plentiful.
    flush,
  };

  rail() = default;
  rail(const rail&) = delete;
  rail& operator=(const rail&) = delete;
  virtual ~rail() = default;

  /// Starts reporting to the observer, beginning with the packets already received.
  virtual void start(observer& rail_observer) = 0;

  /// Returns a packet with a capacity of at least `size` bytes. Throws `std::bad_alloc`.
  virtual packet_ptr allocate(std::size_t size) = 0;
  /// Sends a packet that came from `allocate`, and has not been sent before.
  virtual void send(packet_ptr outgoing) = 0;
  /// As `send`, for a packet that ends with unwritten space for `payload`. The rail does not reference `payload` after
  /// the call. Returns how many of its bytes were sent without a copy.
  virtual std::size_t send_with_payload(packet_ptr outgoing, const_segment payload) {
    std::ranges::copy(payload, outgoing->get_bytes().last(payload.size()).begin());
    send(std::move(outgoing));
    return 0;
  }
  /// Whether frames should be batched instead of sent immediately. If true, `on_ready` follows.
  virtual bool defers_packets() = 0;
  /// For a packet that is sent at once or not at all, of at most the negotiated size. Returns memory that the transport
  /// can send without a copy, or null if frames should be batched or memory is exhausted. `commit` must follow.
  [[gnu::always_inline]] packet* try_reserve(std::size_t size) noexcept {
    if (sends_in_flight_ > 0) return nullptr;
    if (packet* const slot = send_slots_ ? send_slots_->try_take_packet() : nullptr) [[likely]] {
      return slot;
    }
    return try_allocate_reserved(size);
  }
  /// Sends the packet from `try_reserve`, and takes it back.
  virtual void commit(packet& reserved) { send(packet_ptr::adopt(reserved)); }
  /// Sets the `size` of later receives, and the `count` to keep posted if memory allows.
  virtual void configure_receives(std::size_t size, std::size_t count) = 0;

  /// Gives a rail whose packets need posted receives an overflow queue, which the peer reads without the help of this
  /// process. Both ends must call it before their observers get a packet.
  virtual void enable_overflow() {}
  /// Makes the next `send`, of at most `size` bytes, use that queue instead of a receive. Returns false if that is not
  /// possible now. `can_send` is then false until the peer has emptied the queue.
  virtual bool reserve_overflow(std::size_t /*size*/) { return false; }

  /// Queues in shared memory, which carry messages without packets, or null.
  [[nodiscard]] virtual std::shared_ptr<message_queues> get_message_queues() const noexcept { return nullptr; }
  /// Wakes the peer for a message that has been written to its queue, now or at the end of a batch.
  virtual void notify_queued_message() noexcept {}

  /// Null unless the peer can map this process's pools.
  [[nodiscard]] virtual shm::pool_exchange* find_pool_exchange() noexcept { return nullptr; }

  /// Null if this type of rail is only ever a main rail.
  [[nodiscard]] virtual access_rail* as_access_rail() noexcept { return nullptr; }

  /// Registers `chunk`, and as much of the surrounding `buffer` as the memory limit allows. Returns `std::nullopt` if
  /// `chunk` cannot be registered, or if `purpose` is local and `access_rail::start_access` is as efficient without it.
  virtual std::optional<registered_memory> register_memory(segment chunk, segment buffer,
                                                           registration_purpose purpose) = 0;
  /// Returns the remote address of `grant`. Throws `failure`.
  virtual rma_address expose(const persistent_memory& grant) = 0;

  /// Abandons every transfer. The only later callback is `on_closed`, once nothing accesses the buffers of those
  /// transfers. If `is_closed` is true on return, there is no `on_closed`.
  virtual void close() noexcept = 0;
  [[nodiscard]] virtual bool is_closed() const noexcept = 0;

  /// The time since the last byte arrived, if packets arrive incrementally and the transport reports it.
  [[nodiscard]] virtual std::optional<std::chrono::milliseconds> get_time_since_receive() const noexcept {
    return std::nullopt;
  }

  /// The time since the peer's host last sent or acknowledged anything, if the transport would not report a dead host
  /// soon by itself.
  [[nodiscard]] virtual std::optional<std::chrono::milliseconds> get_idle_time() const noexcept { return std::nullopt; }

  /// Whether the peer has disconnected, even if no poll has found that yet. It costs a system call, and may dispatch
  /// the connection events of other rails.
  virtual bool poll_disconnection() { return false; }

  /// Makes the kernel or the NIC probe the peer's host, which needs no help from the peer's process. Call it about four
  /// times in each `timeout`. Returns false if the host has ignored the probes for that long; a NIC fails the rail.
  virtual bool probe_host(std::chrono::milliseconds /*timeout*/) { return true; }

  /// The minimum network round-trip time, if this process copies the data to a socket and the kernel reports it.
  [[nodiscard]] virtual std::optional<std::chrono::microseconds> get_min_round_trip() const noexcept {
    return std::nullopt;
  }

  /// The addresses, the provider and the limits. `error_text` has the provider's reason for the latest failure, if any.
  [[nodiscard]] virtual const connection_info& get_connection_info() const noexcept = 0;
  [[nodiscard]] virtual traffic_stats& get_counters() noexcept = 0;

  [[nodiscard]] const capabilities& get_capabilities() const noexcept { return capabilities_; }
  [[nodiscard]] bool can_send() const noexcept { return sends_in_flight_ < capabilities_.max_sends; }
  /// Whether a packet may still need this process in order to reach the peer.
  [[nodiscard]] virtual bool has_sends_in_flight() const noexcept { return sends_in_flight_ > 0; }
  /// The total number of receives ever posted, modulo 65,536.
  [[nodiscard]] std::uint16_t get_receives_posted() const noexcept { return receives_posted_; }

 protected:
  /// `try_reserve`, if `send_slots_` has no packet.
  virtual packet* try_allocate_reserved(std::size_t size) noexcept {
    try {
      return defers_packets() ? nullptr : allocate(size).release();
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
  }

  capabilities capabilities_;
  slot_class* send_slots_ = nullptr;  ///< Set only if nothing but a send in flight makes the rail defer packets.
  std::uint32_t sends_in_flight_ = 0;
  std::uint16_t receives_posted_ = 0;
};

/// A rail that can also carry puts and gets, as every bulk rail must.
class access_rail : public rail {
 public:
  [[nodiscard]] access_rail* as_access_rail() noexcept final { return this; }
  /// Starts a put or a get, whose `remote` is set.
  virtual void start_access(rma_transfer& op) = 0;
};

}  // namespace weft::detail
