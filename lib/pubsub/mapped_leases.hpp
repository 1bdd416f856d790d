// Leases that a subscriber on this host reads in place.
//
// A publication may outlive its connection, so the two sides keep a socket pair of their own. It carries the pools, and
// releases once the connection has ended. Its end of file shows that the subscriber has no publication left, or has
// exited. They also share a claim counter: the subscriber increments it for each lease that its application receives,
// so that the publisher can take the others back from a subscriber that is stopped.

#pragma once

#include <weft/detail/node_allocator.hpp>

#include <atomic>
#include <list>
#include <map>

#include "base/process_stamp.hpp"
#include "pubsub/lease_pool_exchange.hpp"
#include "pubsub/protocol/inbound_queue.hpp"
#include "transport/shm/poller.hpp"

namespace weft::detail::pubsub {

/// One side of the socket pair. Members require the fabric's lock.
class lease_socket : private shm::poller::socket_observer {
 public:
  lease_socket(const lease_socket&) = delete;
  lease_socket& operator=(const lease_socket&) = delete;

 protected:
  static constexpr std::uint64_t revoked_bit = std::uint64_t{1} << 63U;

  /// A release on the socket. The bounds are inclusive, and the range may repeat earlier releases.
  struct id_range {
    std::uint64_t first;
    std::uint64_t last;
  };

  lease_socket(engine& owner_engine, descriptor socket, location peer_address);
  ~lease_socket() = default;

  /// Throws `failure`.
  void start_watching();
  /// Required before destruction. The socket stays open.
  void stop_watching() noexcept;
  [[nodiscard]] bool is_watching() const noexcept { return is_watching_; }
  [[nodiscard]] std::atomic_ref<std::uint64_t> get_claim_counter() const noexcept {
    return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(counter_page_->get_bytes().data()));
  }

  virtual void on_release(id_range /*ids*/) noexcept {}
  /// Called after each read of the socket.
  virtual void on_socket_event(bool is_disconnected) noexcept = 0;

  std::shared_ptr<engine> engine_;
  descriptor socket_;
  const location peer_address_;
  lease_pool_exchange pools_;
  std::optional<mapped_pages> counter_page_;
  const process_stamp stamp_;

 private:
  void on_readable() override;
  /// Declines `failed_command` if it is an offer. Returns false if it has shut the socket down instead.
  bool try_recover(std::byte failed_command) noexcept;
  void log_first_error(const std::exception& cause) noexcept;

  bool is_watching_ = false;
  bool has_logged_error_ = false;
};

/// The publisher's side, which holds the blocks.
class lease_exporter final : public std::enable_shared_from_this<lease_exporter>,
                             private lease_socket,
                             private closable {
 public:
  /// Passes the other socket through `rail_pools`. `on_ready` is called when a pending export may have become possible.
  /// Throws `failure`.
  static std::shared_ptr<lease_exporter> create(engine& owner_engine, shm::pool_exchange& rail_pools,
                                                const location& peer_address, std::function<void()> on_ready);
  lease_exporter(engine& owner_engine, descriptor socket, const location& peer_address)
      : lease_socket(owner_engine, std::move(socket), peer_address) {}

  /// If the result has a reference, the block is held until `release`.
  pool_lookup export_lease(const shared_bytes& block, const_segment bytes);
  /// Throws `failure` if no lease with `id` has been exported.
  void release(std::uint64_t id);
  /// The connection has ended. This object lives on while it holds blocks.
  void detach(bool revokes_unclaimed) noexcept;

  [[nodiscard]] std::size_t get_held_count() const noexcept { return held_blocks_.size(); }

 private:
  void on_release(id_range ids) noexcept override;
  void on_socket_event(bool is_disconnected) noexcept override;
  void force_close() noexcept override;

  std::map<std::uint64_t, shared_bytes> held_blocks_;
  std::uint64_t last_id_ = 0;
  bool is_subscriber_closed_ = false;  // It has sent its last range, so it would not release a further lease.
  std::function<void()> on_ready_;     // Null once detached.
  std::shared_ptr<lease_exporter> self_reference_;
};

/// The subscriber's side, which the connection and the publications share. After `detach` it may be destroyed with or
/// without the lock.
class lease_importer final : public lease_source,
                             public std::enable_shared_from_this<lease_importer>,
                             private lease_socket {
 public:
  /// `send_release` is called under the lock, until `detach`. Throws `failure`.
  lease_importer(engine& owner_engine, descriptor socket, const location& peer_address,
                 std::function<void(std::uint64_t id)> send_release);

  /// Returns the reference for unread frames. Call it once. Destroying the last copy, which requires the lock, releases
  /// the leases that the application has not received. Throws `std::bad_alloc`.
  std::shared_ptr<lease_source> make_source();
  /// The connection has ended.
  void detach() noexcept;

  mapped_pool find_pool(std::uint64_t slot) noexcept override;
  std::optional<std::uint64_t> claim_lease() noexcept override;
  std::shared_ptr<const void> make_lease_owner(std::uint64_t id, const std::shared_ptr<const void>& mapping) override;

 private:
  class lease_owner;
  using id_list = std::list<std::uint64_t, node_allocator<std::uint64_t>>;

  void map_counter(const descriptor& file);
  /// Acquires the lock.
  void release(id_list::iterator held) noexcept;
  /// After `detach`, releases the ids between `next_held` and its predecessor. Returns false if it has not sent them.
  bool send_release_range(id_list::iterator next_held) noexcept;
  void send_pending_releases() noexcept;
  void on_socket_event(bool is_disconnected) noexcept override;

  std::function<void(std::uint64_t id)> send_release_;
  id_list held_ids_;                    // The leases that the application holds, in ascending order.
  std::uint64_t last_taken_id_ = 0;     // `UINT64_MAX` once the application can receive no further lease.
  std::uint64_t first_pending_id_ = 1;  // Every release of a lower id has been sent on the socket.
  timer retry_timer_;
};

}  // namespace weft::detail::pubsub
