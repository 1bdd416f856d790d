#pragma once

#include <list>
#include <optional>
#include <vector>

#include "rpc/protocol/frames.hpp"
#include "rpc/protocol/host.hpp"

namespace weft::detail::calls {

/// A reachable server answers a dial or a `ping` within a few round trips, and so within this time.
inline constexpr duration max_response_time = std::chrono::seconds(1);

/// The history of the attempts to dial an address or to resolve a name.
struct attempt_history {
  time_point start_time{};
  time_point retry_time{};
  duration retry_delay{};
  status error = status::ok;  ///< Of the latest attempt that has ended.
  std::string error_text{};
  bool is_unresponsive = false;  ///< That attempt was slow to fail, so the next one is not worth waiting for.
};

struct replica;

/// An address that the user gave: a numeric one, or a host name with any number of addresses.
struct server_address {
  enum class lookup_state : std::uint8_t { numeric, resolved, stale, resolving };

  location name;
  lookup_state state = lookup_state::numeric;
  attempt_history lookups{};
  std::list<replica> replicas{};
};

/// A numeric address, to which the client keeps at most one connection that accepts calls.
struct replica {
  /// A `duplicate` leads to a server that is connected through another replica.
  enum class connection_state : std::uint8_t { idle, connecting, connected, duplicate };

  [[nodiscard]] const location& get_name() const noexcept { return parent->name; }

  server_address* parent;
  location address;
  connection_state state = connection_state::idle;
  server_id last_server = server_id::unknown;
  attempt_history dials{};
  bool is_listed = true;  ///< False if its name no longer resolves to it. It is then removed when it becomes idle.
};

/// Decides when a client resolves its names and dials their addresses.
class replica_set {
 public:
  class host : public calls::host {
   public:
    /// Starts a connection attempt, which ends with `caller::attach` or `caller::on_dial_failed`.
    virtual void dial(replica& target) = 0;
    /// Starts a lookup, which ends with `caller::on_resolved` or `caller::on_resolve_failed`.
    virtual void resolve(server_address& target) = 0;
    /// Randomises `delay`, so that clients that lost their server together do not reconnect together.
    virtual duration add_jitter(duration delay) = 0;

   protected:
    ~host() = default;
  };

  explicit replica_set(host& owner_host) noexcept : host_(owner_host) {}

  void add_address(const location& name, bool is_host_name);
  [[nodiscard]] std::size_t get_address_count() const noexcept { return addresses_.size(); }
  /// Starts the lookups and dials that are due. Returns the time at which the next one is due.
  time_point start_due_attempts();
  /// Makes every lookup and dial due.
  void cancel_delays() noexcept;

  void on_resolved(server_address& target, std::span<const location> addresses);
  void on_resolve_failed(server_address& target, status cause, const std::string& reason);
  void on_connected(replica& target, server_id server) noexcept;
  void on_duplicate(replica& target) noexcept { target.state = replica::connection_state::duplicate; }
  /// The attempt has failed, or the connection accepts no more calls. May destroy `target`.
  void on_disconnected(replica& target, status cause, const std::string& reason);

  /// Whether some address may lead to a server that is not in `excluded`.
  [[nodiscard]] bool has_alternative(std::span<const server_id> excluded) const;
  /// Whether an attempt that is worth waiting for is in progress at such an address.
  [[nodiscard]] bool is_connecting(std::span<const server_id> excluded) const {
    return get_latest_attempt_time(excluded).has_value();
  }
  /// The start time of the latest such attempt.
  [[nodiscard]] std::optional<time_point> get_latest_attempt_time(std::span<const server_id> excluded) const;
  /// Whether some address has led to a server that is not in `excluded`.
  [[nodiscard]] bool has_known_server(std::span<const server_id> excluded) const;
  /// Returns the error if every address has failed with one that reconnecting would not cure, and otherwise `ok`.
  [[nodiscard]] status get_permanent_error() const noexcept;
  /// Describes the latest failure of each address.
  [[nodiscard]] std::string describe_failures() const;

 private:
  time_point start_due_attempts(server_address& target, time_point now);
  void record_failure(attempt_history& history, status cause, const std::string& reason);
  void delay_next_attempt(attempt_history& history, duration max_delay);
  void delay_next_lookup(server_address& target);

  host& host_;
  std::list<server_address> addresses_;
};

}  // namespace weft::detail::calls
