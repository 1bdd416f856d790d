#pragma once

#include <ranges>
#include <set>

#include "memory/device_staging.hpp"
#include "memory/grant.hpp"
#include "tagged/protocol/tag_matcher.hpp"

namespace weft::detail::tagged {

/// An endpoint's state for one peer.
class peer_entry : public list_hook<peer_entry> {
 public:
  explicit peer_entry(peer_handle handle) noexcept : identity(std::move(handle)) {}
  virtual ~peer_entry() = default;

  /// Takes a send, a flush or a remote access.
  virtual void submit(transfer& op) = 0;
  /// Aborts the operations, because the peer has been removed or the endpoint is closing.
  virtual void on_removed() = 0;
  /// Whether nothing would be lost if it were destroyed.
  [[nodiscard]] virtual bool is_idle() const = 0;

  const peer_handle identity;
  bool is_added = false;
};

/// What the two kinds of `rdm_endpoint` share: the peers, the grants and the checks on operations.
class endpoint : public rdm_core,
                 public completer,
                 protected closable,
                 private grant_user,
                 private device_table::observer,
                 private device_send_queue::consumer {
 public:
  // These acquire the lock.
  peer_handle add_peer(const location& address) override;
  void remove_peer(const peer_handle& peer) override;
  void send(tagged_transfer& op) override;
  void receive(tagged_transfer& op) override;
  void start_access(remote_transfer& op, const peer_handle& peer) override;
  std::shared_ptr<grant_core> expose(segment memory, remote_access rights) override;
  void close() noexcept override;
  bool is_open() override;
  rdm_info get_info() override;
  location local_address() override;
  std::string get_peer_identity(const peer_handle& /*peer*/) override { return {}; }
  std::shared_ptr<fabric_core> fabric() override { return engine_; }

  // The other members require it.
  void complete(transfer& op, status result) override;
  status copy_message(const_segment bytes, transfer& op) override;
  /// Sets the error text and logs it.
  void report(const std::string& text);
  /// Destroys `peer` once the stack has unwound, if it is idle then and has not been added.
  void schedule_removal(peer_entry& peer) noexcept;
  [[nodiscard]] const rdm_options& get_options() const noexcept { return options_; }

 protected:
  endpoint(std::shared_ptr<engine> io_engine, const rdm_options& options);

  /// The canonical form of a peer's address. It is called without the lock, and may block. Throws `failure`.
  virtual location resolve_peer(const location& address) = 0;
  virtual std::unique_ptr<peer_entry> make_peer(peer_handle handle) = 0;
  virtual void on_added(peer_entry& /*peer*/) {}
  virtual void start_receive(tagged_transfer& op) = 0;
  /// Cancels the receives that name `sender`, or all if it is null.
  virtual void cancel_receives(const peer_handle& sender) = 0;
  /// The address for a raw ticket. Throws `failure`.
  virtual rma_address register_grant(const persistent_memory& memory) = 0;
  virtual void on_grant_ended() noexcept {}
  /// Releases everything, after the receives have been cancelled and the peers destroyed.
  virtual void on_close() noexcept = 0;

  /// Whether the endpoint is open, and no buffer can be device memory.
  [[nodiscard]] bool has_short_path() const noexcept { return has_short_path_; }
  /// As `send` and `receive`, with the lock.
  [[gnu::noinline]] void begin_send(tagged_transfer& op);
  [[gnu::noinline]] void begin_receive(tagged_transfer& op);
  void force_close() noexcept override;
  peer_entry& insert_peer(const location& address);
  [[nodiscard]] auto find_peers(const location& address) const {
    const auto [first, last] = by_address_.equal_range(address);
    return std::ranges::subrange(first, last) | std::views::values;
  }
  [[nodiscard]] peer_entry* find_peer(const peer_handle& peer) const;
  void reject(transfer& op, status error, std::string text);
  /// For the sends and flushes that wait for a copy from device memory. Returns whether `op` is one.
  bool try_cancel_staged(transfer& op);
  void cancel_staged_sends() noexcept;

  std::shared_ptr<engine> engine_;
  rdm_options options_;
  const incarnation incarnation_;
  bool is_open_ = false;
  bool is_address_fixed_ = false;  // Whether a peer may know the local address.
  rdm_info info_;
  std::string size_limit_reason_;  // Follows the limit in the error text of a send that is too long.
  traffic_stats counters_;
  traffic_stats* meter_ = &counters_;  // Where completed operations are counted.
  std::vector<std::unique_ptr<peer_entry>> slots_;
  std::multimap<location, peer_entry*> by_address_;

 private:
  bool check_peer(transfer& op, const peer_handle& peer);
  bool check_open(transfer& op);
  void start_send(tagged_transfer& op);
  [[gnu::noinline]] void start_slow_path(tagged_transfer& op);
  void on_device_memory() noexcept override { has_short_path_ = false; }
  void count_staged(std::size_t size);
  void submit_send(transfer& op) override;
  void fail_send(transfer& op, const failure& cause) override { reject(op, cause.get_code(), cause.what()); }
  void submit(transfer& op, const peer_handle& peer);
  void remove_idle_peers();
  void begin_revoke(grant_record& grant) override;
  void force_revoke(grant_record& grant) noexcept override;

  std::vector<std::uint32_t> free_slots_;
  list<peer_entry, peer_entry> removal_candidates_;
  task removal_task_{[this] { remove_idle_peers(); }};
  std::set<grant_record*> grants_;
  bool has_short_path_ = false;
  std::unique_ptr<device_send_queue> staged_sends_;  // Created on first use, without introductions.
  std::shared_ptr<endpoint*> open_token_ = std::make_shared<endpoint*>(this);  // Reset when it closes.
};

/// Both throw `failure`.
std::shared_ptr<endpoint> make_plain_endpoint(std::shared_ptr<engine> io_engine, const std::optional<location>& address,
                                              const rdm_options& options);
std::shared_ptr<endpoint> make_introduced_endpoint(std::shared_ptr<engine> io_engine,
                                                   const std::optional<location>& address, const rdm_options& options);

}  // namespace weft::detail::tagged
