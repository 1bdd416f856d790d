#pragma once

#include <limits>
#include <optional>

#include "base/bytes.hpp"
#include "base/ring_buffer.hpp"
#include "memory/grant_view.hpp"
#include "transport/link_rails.hpp"

namespace weft::detail {

/// Replaces the data of a put or a reply: its location in one of the sender's pools, which the receiver has mapped.
struct pool_reference {
  static constexpr std::size_t encoded_size = 9;

  std::uint8_t slot = 0;
  std::uint64_t offset = 0;
};

struct pool_lookup {
  std::optional<pool_reference> reference{};
  bool is_pending = false;  ///< The peer has been asked to map the pool, and has not responded.
};

/// Both sides of puts and gets by copying, as specified in docs/protocol.md. The initiator splits an access into
/// requests. The target's CPU validates and copies each, and replies in order. A subclass transports the messages.
class copy_access {
 public:
  enum class message_type : std::uint8_t { put = 1, get, reply, put_by_reference, reply_by_reference };

  enum class result : std::uint8_t {
    ok,
    denied,
    closed,  ///< The bulk rail has closed. The channel is notified separately, and repeats the access.
    bad_address,
  };

  /// The type, rail number, key and segment count of a request.
  static constexpr std::size_t max_header_size = 15;
  /// The address and size of one segment.
  static constexpr std::size_t entry_size = 12;
  static constexpr std::size_t reply_header_size = 2;
  static constexpr std::size_t max_segments = 512;
  /// Less data is always copied into its message. A channel splits this much off the front of a large transfer.
  static constexpr std::size_t min_referenced_size = copy_page_offset;

  struct settings {
    std::size_t max_data_size;     ///< Per request.
    std::size_t max_segments = 1;  ///< Per request.
    std::size_t max_pending = std::numeric_limits<std::size_t>::max();
    bool has_rail_numbers = true;  ///< False if the transport carries only one rail, which is then `main`.
    /// Nonzero if peers can map pools. It is then the limit for a put by reference, and for a get of one segment. Such
    /// a get has one reply by reference, or a reply for each `max_data_size` bytes.
    std::size_t max_referenced_size = 0;
  };

  class owner {
   public:
    [[nodiscard]] virtual bool is_rail_open(rail_number rail) const noexcept = 0;
    /// The memory that `first.key` names. If it names several regions, the other arguments select one.
    virtual std::optional<grant_view> find_region(rail_number rail, rma_address first, std::size_t size,
                                                  remote_access required) = 0;
    /// Whether the `region` that `find_region` has found for `key` has become inaccessible.
    virtual bool has_memory_fault(std::uint64_t /*key*/, const grant_view& /*region*/) { return false; }
    /// Whether the `size` bytes of `buffers` that follow `start` now reach beyond the end of a mapped file.
    virtual bool is_truncated(std::span<const segment> /*buffers*/, position /*start*/, std::size_t /*size*/) {
      return false;
    }
    /// `op.result` is set. May call `start` and `cancel`.
    virtual void on_access_complete(rail_number rail, transfer& op) = 0;

   protected:
    ~owner() = default;
  };

  copy_access(const settings& limits, owner& access_owner, traffic_stats& stats) noexcept
      : settings_(limits), owner_(access_owner), stats_(stats) {}

  /// Queues `op`, which must not be empty, for `send_next`. Throws `std::bad_alloc`.
  void start(rail_number rail, rma_transfer& op);
  /// Drops the accesses of `rail` without completing them. Their buffers are not accessed afterwards.
  void cancel(rail_number rail) noexcept;
  [[nodiscard]] bool has_unsent() const noexcept { return !unsent_.empty(); }
  /// Frees the memory of empty queues.
  void trim() noexcept;

  /// Sends one request. Returns its size, or zero if nothing can be sent now.
  std::size_t send_next();
  void send_all() {
    while (send_next() > 0) {
    }
  }

  // These throw `failure` if `message` is malformed. The peer may modify `message` while they run.
  /// Returns the combined size of the request, its reply and the data that it has copied from a pool. Returns zero,
  /// with no effect, if the reply cannot be sent now.
  std::size_t serve(const_segment message);
  /// Whether the latest request needs more replies, so that it must be passed to `serve` again.
  [[nodiscard]] bool is_request_incomplete() const noexcept { return served_size_ > 0; }
  /// Returns the size of the data that the reply holds or refers to.
  std::size_t on_reply(const_segment message);
  /// For a transport that mixes requests and replies, and always has space. Also sends what a reply has unblocked.
  void on_message(const_segment message);

 protected:
  ~copy_access() = default;

 private:
  /// A contiguous range of an access's bytes.
  struct fragment {
    /// Removes up to `limit` bytes of one buffer from the front. Returns them with their remote address.
    std::pair<segment, std::uint64_t> take_front(std::size_t limit) noexcept;

    rma_transfer* op = nullptr;  // Null once cancelled.
    position start{};
    std::size_t offset = 0;  // The number of bytes before `start`.
    std::size_t size = 0;
    rail_number rail{};
    message_type type{};  // Set when it is sent.
  };

  /// Returns a buffer for a message of `size` bytes, or null if there is no space now.
  virtual std::byte* reserve(bool is_reply, std::size_t size) = 0;
  /// Sends the reserved message.
  virtual void commit(bool is_reply, std::size_t size) = 0;
  /// Copies `data` into the reserved message.
  virtual void write_data(std::byte* destination, const_segment data) noexcept {
    byte_writer(destination).append(data);
  }

  // For a transport whose peers can map pools.
  /// Returns a reference, if the peer can read `bytes` in place.
  virtual pool_lookup export_range(const_segment /*bytes*/) { return {}; }
  /// Returns the number of bytes copied, which is less than `destination.size()` if the peer has closed `rail`. Throws
  /// `failure`.
  virtual std::size_t copy_from_pool(rail_number rail, pool_reference source, segment destination);

  /// Whether `next` is a whole access with one buffer, which one request carries without a reference.
  bool is_single_request(const fragment& next);
  std::size_t send_single_request();
  std::size_t send_fragment();
  [[nodiscard]] std::size_t get_table_end(std::size_t segment_count) const noexcept;
  byte_writer write_header(std::byte* message, const fragment& request, std::uint16_t segment_count) const noexcept;
  pool_lookup find_reference(rail_number rail, const_segment bytes);
  /// Removes the part of the oldest pending request that a reply ends.
  fragment take_pending(bool is_inline_success) noexcept;
  /// Copies the data of the reference in `in`. Returns false if the peer has closed `rail`.
  bool copy_referenced(byte_reader& in, rail_number rail, segment destination);
  void complete(const fragment& finished);

  const settings settings_;
  owner& owner_;
  traffic_stats& stats_;
  ring_buffer<fragment> unsent_;
  ring_buffer<fragment> pending_;  // One for each request that awaits its reply.
  std::size_t served_size_ = 0;    // Of the get that is being served with several replies.
};

}  // namespace weft::detail
