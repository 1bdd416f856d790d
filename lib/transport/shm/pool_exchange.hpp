#pragma once

#include <array>
#include <chrono>
#include <functional>
#include <memory>

#include "memory/pool_memory.hpp"
#include "transport/shm/pool_mapping.hpp"
#include "transport/shm/ring_access.hpp"

namespace weft::detail::shm {

/// The pools that the two sides of a link have let each other map, as specified in docs/protocol.md.
class pool_exchange : public pool_directory {
 public:
  static constexpr std::size_t slot_count = 16;
  /// For all of one peer's pools together.
  static constexpr std::size_t max_unallocated_size = std::size_t{1} << 30U;
  /// After this time, the next transfer from a declined pool offers it again.
  static constexpr std::chrono::seconds retry_interval{1};

  /// The upper four bits of a byte on the socket. The lower four are the slot.
  enum class command : std::uint8_t { wake, offer, accept, decline, release, attachment };

  static constexpr std::byte encode_command(command type, std::size_t slot) noexcept {
    return static_cast<std::byte>(std::to_underlying(type) * slot_count + slot);
  }

  pool_exchange(engine& io_engine, const descriptor& socket, const location& peer_address);

  /// Handles `bytes` from the socket, and the `file` that came with them. Throws `failure`.
  void on_received(const_segment bytes, descriptor file);
  /// Unmaps the peer's pools, and forgets the offers and the attachment handler.
  void clear() noexcept;

  pool_lookup export_range(const_segment bytes) override;
  [[nodiscard]] const_segment get_peer_pool(std::size_t slot) const noexcept override;
  /// Keeps the pool mapped after the peer has released it. Null if `slot` holds no pool.
  [[nodiscard]] std::shared_ptr<const pool_mapping> share_peer_pool(std::size_t slot) const noexcept {
    return slot < slot_count ? mappings_[slot] : nullptr;
  }

  /// Passes a descriptor of a higher protocol to the peer's handler, or has it closed if there is none. Throws
  /// `failure`.
  void send_attachment(const descriptor& file);
  /// The handler's descriptor is empty if this process has none free.
  void set_attachment_handler(std::function<void(descriptor)> handler) noexcept { on_attachment_ = std::move(handler); }

 protected:
  /// Shuts the socket down if it cannot send the command.
  virtual void send_command(command type, std::size_t slot) noexcept;
  /// Sets `errno` if it returns false.
  [[nodiscard]] bool try_send_command(command type, std::size_t slot) const noexcept;

 private:
  enum class offer_state : std::uint8_t { pending, accepted, declined };

  struct pool_offer final : pool_memory::observer {
    pool_offer(pool_exchange& exchange, std::size_t slot, pool_memory& memory) noexcept
        : exchange(exchange), slot(slot), memory(&memory) {
      memory.add_observer(*this);
    }
    void on_pool_destroyed() noexcept override { exchange.withdraw_offer(*this); }

    pool_exchange& exchange;
    std::size_t slot;
    const pool_memory* memory;  // Null if the pool was destroyed while the offer was pending.
    offer_state state = offer_state::declined;
    std::chrono::steady_clock::time_point next_offer_time;
  };

  pool_offer* find_or_add_offer(pool_memory& memory);
  void send_offer(pool_offer& offer);
  void withdraw_offer(pool_offer& offer) noexcept;
  void on_offer(std::size_t slot, const descriptor& file);
  void on_response(std::size_t slot, offer_state state);
  void log_fallback(std::string_view reason);

  engine& engine_;
  const pool_table& local_pools_;
  const descriptor& socket_;
  const location& peer_address_;
  std::array<std::unique_ptr<pool_offer>, slot_count> offers_;
  std::array<std::shared_ptr<const pool_mapping>, slot_count> mappings_;
  std::function<void(descriptor)> on_attachment_;
  bool has_logged_fallback_ = false;
};

}  // namespace weft::detail::shm
