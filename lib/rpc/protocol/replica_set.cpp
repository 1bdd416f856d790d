#include "rpc/protocol/replica_set.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace weft::detail::calls {
namespace {

using connection_state = replica::connection_state;
using lookup_state = server_address::lookup_state;

constexpr duration min_retry_delay = std::chrono::milliseconds(10);
constexpr duration max_retry_delay = std::chrono::milliseconds(500);
// For a name that has a connection. One address that always fails must not make every client flood the resolver.
constexpr duration max_lookup_delay = std::chrono::seconds(10);
constexpr std::size_t max_described_failure_count = 8;

bool is_permanent_error(status cause) noexcept {
  return cause == status::version_mismatch || cause == status::not_weft || cause == status::authentication_failed;
}

bool is_eligible(const replica& candidate, std::span<const server_id> excluded) {
  return candidate.is_listed && !std::ranges::contains(excluded, candidate.last_server);
}

}  // namespace

void replica_set::add_address(const location& name, bool is_host_name) {
  if (std::ranges::contains(addresses_, name, &server_address::name)) return;
  server_address& added = addresses_.emplace_back(name, is_host_name ? lookup_state::stale : lookup_state::numeric);
  if (!is_host_name) added.replicas.emplace_back(&added, name);
}

time_point replica_set::start_due_attempts() {
  const time_point now = host_.now();
  time_point next_time = never;
  for (server_address& target : addresses_) next_time = std::min(next_time, start_due_attempts(target, now));
  return next_time;
}

// A stale name is resolved before its addresses are dialled again, unless its previous lookup is too recent.
time_point replica_set::start_due_attempts(server_address& target, time_point now) {
  if (target.state == lookup_state::resolving) return never;
  const auto is_due = [&](const replica& candidate) {
    return candidate.state == connection_state::idle && now >= candidate.dials.retry_time;
  };
  // Without an idle replica, no later dial would cause the lookup.
  const bool needs_lookup = target.state == lookup_state::stale &&
                            (std::ranges::any_of(target.replicas, is_due) ||
                             !std::ranges::contains(target.replicas, connection_state::idle, &replica::state));
  if (needs_lookup && now >= target.lookups.retry_time) {
    target.state = lookup_state::resolving;
    target.lookups.start_time = now;
    host_.resolve(target);
    return never;
  }
  time_point next_time = needs_lookup ? target.lookups.retry_time : never;
  for (replica& candidate : target.replicas) {
    if (is_due(candidate)) {
      candidate.state = connection_state::connecting;
      candidate.dials.start_time = now;
      host_.dial(candidate);
    } else if (candidate.state == connection_state::idle) {
      next_time = std::min(next_time, candidate.dials.retry_time);
    }
  }
  return next_time;
}

void replica_set::cancel_delays() noexcept {
  for (server_address& target : addresses_) {
    target.lookups.retry_time = {};
    for (replica& candidate : target.replicas) candidate.dials.retry_time = {};
  }
}

void replica_set::delay_next_attempt(attempt_history& history, duration max_delay) {
  history.retry_time = host_.now() + host_.add_jitter(history.retry_delay);
  history.retry_delay = std::clamp(2 * history.retry_delay, min_retry_delay, max_delay);
}

void replica_set::delay_next_lookup(server_address& target) {
  const bool is_connected = std::ranges::contains(target.replicas, connection_state::connected, &replica::state);
  delay_next_attempt(target.lookups, is_connected ? max_lookup_delay : max_retry_delay);
}

void replica_set::record_failure(attempt_history& history, status cause, const std::string& reason) {
  history.error = cause;
  history.error_text = reason;
  history.is_unresponsive = cause == status::timed_out || host_.now() - history.start_time > max_response_time;
}

void replica_set::on_resolved(server_address& target, std::span<const location> addresses) {
  target.state = lookup_state::resolved;
  target.lookups = {.retry_delay = target.lookups.retry_delay};
  delay_next_lookup(target);
  for (replica& known : target.replicas) known.is_listed = std::ranges::contains(addresses, known.address);
  target.replicas.remove_if([](const replica& known) {
    return !known.is_listed && (known.state == connection_state::idle || known.state == connection_state::duplicate);
  });
  for (const location& address : addresses) {
    if (!std::ranges::contains(target.replicas, address, &replica::address))
      target.replicas.emplace_back(&target, address);
  }
}

// The addresses from an earlier lookup stay in use, so that an outage of the resolver fails no call.
void replica_set::on_resolve_failed(server_address& target, status cause, const std::string& reason) {
  target.state = target.replicas.empty() ? lookup_state::stale : lookup_state::resolved;
  record_failure(target.lookups, cause, reason);
  delay_next_lookup(target);
}

void replica_set::on_connected(replica& target, server_id server) noexcept {
  target.state = connection_state::connected;
  target.last_server = server;
  target.dials = {};
}

void replica_set::on_disconnected(replica& target, status cause, const std::string& reason) {
  server_address& parent = *target.parent;
  delay_next_attempt(target.dials, max_retry_delay);
  if (std::exchange(target.state, connection_state::idle) == connection_state::connecting) {
    record_failure(target.dials, cause, reason);
  } else {
    parent.lookups.retry_time = {};
    parent.lookups.retry_delay = {};
    target.dials.is_unresponsive = cause == status::timed_out;
    for (server_address& other : addresses_) {
      for (replica& candidate : other.replicas) {
        if (candidate.state == connection_state::duplicate && candidate.last_server == target.last_server)
          candidate.state = connection_state::idle;
      }
    }
  }
  if (parent.state == lookup_state::resolved) parent.state = lookup_state::stale;
  if (!target.is_listed) parent.replicas.remove_if([&](const replica& candidate) { return &candidate == &target; });
}

bool replica_set::has_alternative(std::span<const server_id> excluded) const {
  return std::ranges::any_of(addresses_, [&](const server_address& target) {
    return target.replicas.empty() ||
           std::ranges::any_of(target.replicas, [&](const replica& other) { return is_eligible(other, excluded); });
  });
}

std::optional<time_point> replica_set::get_latest_attempt_time(std::span<const server_id> excluded) const {
  std::optional<time_point> latest_time;
  const auto add_attempt = [&](const attempt_history& history) {
    latest_time = std::max(latest_time.value_or(history.start_time), history.start_time);
  };
  for (const server_address& target : addresses_) {
    const bool is_resolving = target.state == lookup_state::resolving && !target.lookups.is_unresponsive;
    if (is_resolving && target.replicas.empty()) add_attempt(target.lookups);
    for (const replica& other : target.replicas) {
      if (!is_eligible(other, excluded) || other.dials.is_unresponsive) continue;
      if (other.state == connection_state::connecting) add_attempt(other.dials);
      if (is_resolving) add_attempt(target.lookups);
    }
  }
  return latest_time;
}

bool replica_set::has_known_server(std::span<const server_id> excluded) const {
  return std::ranges::any_of(addresses_, [&](const server_address& target) {
    return std::ranges::any_of(target.replicas, [&](const replica& other) {
      return other.last_server != server_id::unknown && is_eligible(other, excluded);
    });
  });
}

// One such error speaks for a name whose other addresses have failed too, as when a host listens only on IPv4.
status replica_set::get_permanent_error() const noexcept {
  status error = status::ok;
  for (const server_address& target : addresses_) {
    error = status::ok;
    for (const replica& candidate : target.replicas) {
      if (candidate.dials.error == status::ok) return status::ok;
      if (is_permanent_error(candidate.dials.error)) error = candidate.dials.error;
    }
    if (error == status::ok) break;
  }
  return error;
}

std::string replica_set::describe_failures() const {
  std::vector<std::string> texts;
  const auto add_text = [&](const std::string& subject, const attempt_history& history) {
    if (history.error != status::ok && texts.size() < max_described_failure_count)
      texts.push_back("cannot reach " + subject + ": " + history.error_text);
  };
  for (const server_address& target : addresses_) {
    const std::string name = target.name.to_string();
    add_text(name, target.lookups);
    for (const replica& candidate : target.replicas)
      add_text(target.replicas.size() > 1 ? name + " at " + candidate.address.host : name, candidate.dials);
  }
  return join(texts, "; ");
}

}  // namespace weft::detail::calls
