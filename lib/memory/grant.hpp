#pragma once

#include <weft/detail/core/memory_core.hpp>

#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "engine/engine.hpp"
#include "memory/grant_view.hpp"
#include "memory/notification_queue.hpp"
#include "memory/registrar.hpp"

namespace weft::detail {

class grant_record;
struct granted_message;

/// A connection whose peer may hold a grant's key.
class grant_user {
 public:
  /// Ensures that the peer can no longer access the memory, and then calls `grant.release`, immediately or later.
  virtual void begin_revoke(grant_record& grant) = 0;
  /// Ends the peer's access immediately, by closing the connection or one of its rails.
  virtual void force_revoke(grant_record& grant) noexcept = 0;
  /// Precedes `force_revoke`, which must then defer the handler of `op` instead of waiting for a device copy.
  virtual void defer_for_copies(grant_record& /*grant*/, operation& /*op*/) noexcept {}
  /// Follows a `grant.request_notification_space` that has returned zero.
  virtual void on_notification_space(grant_record& /*grant*/) {}

 protected:
  ~grant_user() = default;
};

/// A fabric's grants that have not been revoked.
class grant_table {
 public:
  explicit grant_table(engine& /*owner*/) {}

  [[nodiscard]] grant_record* find(grant_id id) const noexcept {
    const auto found = grants_.find(id);
    return found == grants_.end() ? nullptr : found->second;
  }

  /// A linear search.
  [[nodiscard]] grant_record* find_if(auto predicate) const {
    for (const auto& [id, grant] : grants_) {
      if (predicate(*grant)) return grant;
    }
    return nullptr;
  }

 private:
  friend grant_record;
  std::unordered_map<grant_id, grant_record*> grants_;
};

/// Exposed memory, and the connections that must release it before the application may reuse it.
class grant_record final : public grant_core, public std::enable_shared_from_this<grant_record> {
 public:
  /// Registers the memory on the issuer's NIC port, and returns its remote address there.
  using address_resolver = std::function<rma_address(const persistent_memory&)>;

  /// Needs the lock. Throws `failure`.
  grant_record(engine& owner, segment memory, remote_access rights, location issuer, incarnation issuer_incarnation,
               const address_resolver& resolve_address);

  // These acquire the lock.
  void revoke(operation& op) override;
  void wait_notification(notification_operation& op) override;
  void take_notification(notification_operation& op) override;
  void abandon(notification_operation& op) noexcept override;
  void cancel(operation_id id, cancel_mode mode) override;
  void close() noexcept override;

  /// As `close`, for a caller that holds the lock.
  void close_locked() noexcept { finish(status::aborted); }
  /// For a grant of device memory that ends with `op`. Call it before `close_locked`, which then waits for no copy.
  void defer_for_copies(operation& op) noexcept {
    for (grant_user* user : users_) user->defer_for_copies(*this, op);
  }

  [[nodiscard]] grant_id get_id() const noexcept { return ticket.range.grant; }
  [[nodiscard]] const persistent_memory& get_memory() const noexcept { return memory_; }
  [[nodiscard]] grant_view get_view(std::uint64_t base_address = 0) const noexcept {
    return {memory_.bytes, ticket.range.rights, base_address, cpu_rights_};
  }

  /// `user` must call `release` before it is destroyed.
  void add_user(grant_user& user);
  void release(grant_user& user) noexcept;

  /// How many more notifications `user` may push, beyond its unused `credit`. `user` must have been added.
  std::size_t request_notification_space(grant_user& user, std::size_t credit);
  void push_notification(std::uint64_t value) { get_notifications().push(value); }

  granted_message* message = nullptr;  ///< Set if the grant stands for a send from device memory.

 private:
  ///     active -> revoking   `revoke`: the grant leaves the `grant_table`, and waits for `users_` to release it
  ///     any    -> closed     the last user has released it, or `close` or a cancellation forces them to; final
  enum class state : std::uint8_t { active, revoking, closed };

  void finish(status result) noexcept;
  notification_queue& get_notifications();
  void end_notifications();

  std::shared_ptr<engine> engine_;
  persistent_memory memory_;
  std::vector<grant_user*> users_;
  list<operation> revokes_;
  std::unique_ptr<notification_queue> notifications_;  // Created on first use.
  std::vector<grant_user*> blocked_users_;             // Those that wait for space in `notifications_`.
  state state_ = state::active;
  remote_access cpu_rights_;
};

}  // namespace weft::detail
