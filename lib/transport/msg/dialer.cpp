#include "transport/msg/dialer.hpp"

#include <algorithm>
#include <expected>

#include "base/format.hpp"
#include "base/text.hpp"
#include "diagnosis/failures.hpp"

namespace weft::detail {
namespace {

// Slightly longer than the 2 s that verbs takes to detect a missing route.
constexpr auto fallback_timeout = std::chrono::seconds(3);
// The "Connection Attempt Delay" of RFC 8305.
constexpr auto attempt_delay = std::chrono::milliseconds(250);
constexpr auto min_probe_poll_interval = std::chrono::milliseconds(1);
constexpr auto max_probe_poll_interval = std::chrono::milliseconds(50);

// Alternates between IPv4 and IPv6, so that a broken family delays the other only once.
void interleave_families(std::vector<ofi::socket_address>& addresses) {
  for (auto next = addresses.begin(); next != addresses.end();) {
    const bool is_ipv6 = (next++)->is_ipv6();
    const auto other = std::ranges::find(next, addresses.end(), !is_ipv6, &ofi::socket_address::is_ipv6);
    if (other != addresses.end()) std::rotate(next, other, other + 1);
  }
}

failure make_connect_failure(status cause) {
  if (cause == status::connection_refused) {
    return {cause, "connection refused; check that the server is running, and listens on that address and port"};
  }
  // Where verbs sends a rejection, tcp may only close the socket. Both report `connection_refused`.
  if (cause == status::connection_aborted || cause == status::connection_reset || cause == status::broken_pipe) {
    return {status::connection_refused,
            "the peer disconnected during the handshake; check that it is a libfabric listener of the same provider"};
  }
  if (cause == status{ENOPROTOOPT}) {
    return {status::connection_refused, "the program on that port is not a libfabric listener of the same provider"};
  }
  return {cause, describe(cause)};
}

}  // namespace

dialer::dialer(engine& owner, location peer, std::optional<location> source, msg_ep::factory make_endpoint,
               callback on_done, std::string provider)
    : engine_(owner),
      peer_(std::move(peer)),
      source_(std::move(source)),
      make_endpoint_(std::move(make_endpoint)),
      on_done_(std::move(on_done)),
      provider_(std::move(provider)),
      next_candidate_task_([this] { try_next_candidate(); }),
      deadline_(owner, [this] { on_deadline(); }),
      probe_timer_(owner, [this] { poll_probes(); }) {
  engine_.defer_throttled(next_candidate_task_);
}

// Passes the result of `lookup` to `continuation`. With a `blocking_kind`, `lookup` runs on another thread.
template <class Result>
void dialer::run_lookup(std::optional<lookup_kind> blocking_kind, std::function<Result()> lookup,
                        void (dialer::*continuation)(Result)) {
  lookup_token_ = std::make_shared<dialer*>(this);
  auto job = [token = std::weak_ptr(lookup_token_), lookup = std::move(lookup), continuation] {
    std::expected<Result, failure> result;
    try {
      if (!token.expired()) result = lookup();
    } catch (const failure& cause) {
      result = std::unexpected(cause);
    }
    return [token, continuation, result = std::move(result)]() mutable {
      const auto self = token.lock();
      if (!self) return;
      try {
        result ? ((*self)->*continuation)(std::move(*result)) : (*self)->fail_candidate(result.error());
      } catch (const failure& cause) {
        (*self)->fail_candidate(cause);
      }
    };
  };
  blocking_kind ? engine_.start_lookup(std::move(job), *blocking_kind) : job()();
}

void dialer::try_next_candidate() {
  if (is_resolved_ && candidates_.empty()) return finish({nullptr, error_, join(reasons_, "; ")});
  try {
    if (!std::exchange(is_resolved_, true)) {
      const bool numeric =
          ofi::socket_address::from_numeric(peer_) && (!source_ || ofi::socket_address::from_numeric(*source_));
      const auto resolve = [peer = peer_, source = source_] {
        return addresses{ofi::resolve(peer), source ? ofi::resolve(*source) : std::vector<ofi::socket_address>()};
      };
      return run_lookup<addresses>(numeric ? std::nullopt : std::optional(lookup_kind::host_name), resolve,
                                   &dialer::build_candidates);
    }
    const candidate& next = candidates_.front();
    if (next.has_timeout) deadline_.expire_after(fallback_timeout);
    last_attempt_time_ = clock::now();
    if (candidates_.size() > 1 && candidates_[1].provider == next.provider) probe_timer_.expire_after(attempt_delay);
    const auto find_route = [provider = next.provider, peer = next.peer, source = select_source_address(next.peer)] {
      return ofi::get_connect_entry(*provider, peer, source);
    };
    const bool may_block = next.provider->get_traits().route_lookup_blocks;
    run_lookup<ofi::info>(may_block ? std::optional(lookup_kind::provider) : std::nullopt, find_route,
                          &dialer::connect);
  } catch (const failure& cause) {
    fail_candidate(cause);
  }
}

void dialer::build_candidates(addresses resolved) {
  sources_ = std::move(resolved.source);
  ofi::provider_candidates providers = engine_.get_connected_providers();
  if (!provider_.empty()) std::erase_if(providers, [&](const auto& entry) { return entry->get_name() != provider_; });
  if (const auto& tcp = engine_.get_authentication_provider(); providers.empty() && tcp && tcp->get_name() == provider_)
    providers.push_back(tcp);
  if (providers.empty()) throw failure(status::not_supported, "the fabric has no provider " + provider_);
  const std::size_t count = engine_.get_options().allow_fallback ? providers.size() : 1;
  has_excluded_providers_ = count < providers.size();
  interleave_families(resolved.peer);
  for (std::size_t rank = 0; rank < count; ++rank) {
    // A route through a gateway proves nothing about the host, and a NIC retries a lost request for a minute.
    const bool has_timeout =
        rank + 1 < count || (resolved.peer.size() > 1 && providers[rank]->get_traits().route_lookup_blocks);
    for (const auto& address : resolved.peer) candidates_.push_back({providers[rank], address, has_timeout});
  }
  engine_.defer_throttled(next_candidate_task_);
}

std::optional<ofi::socket_address> dialer::select_source_address(const ofi::socket_address& peer) const {
  if (!source_) return engine_.get_allowed_ports().select_source_address(peer);
  const auto source = std::ranges::find(sources_, peer.is_ipv6(), &ofi::socket_address::is_ipv6);
  const std::string name = "the bound address " + source_->to_string();
  if (source == sources_.end())
    throw failure(status::invalid_argument, name + " and the peer " + peer.host() + " have different IP versions");
  if (source->is_wildcard() && source->port() == 0) return engine_.get_allowed_ports().select_source_address(peer);
  if (!ofi::is_local(*source)) throw ofi::explain_bind(candidates_.front().provider->get_name(), *source);
  if (!engine_.get_allowed_ports().allows(*source)) {
    throw ofi::explain_excluded(status::address_not_available, name + " is not on one of the fabric's interfaces");
  }
  return *source;
}

void dialer::connect(ofi::info route) {
  WEFT_ASSERT(!candidates_.empty() && !ep_);
  if (engine_.get_options().provider.empty() && ofi::is_iwarp(*route)) throw ofi::explain_iwarp();
  ep_ = msg_ep::connect(make_endpoint_, *candidates_.front().provider, *route, *this);
}

void dialer::fail_candidate(const failure& cause) {
  close();
  // `connection_refused` is more informative than the error for a later address, which may only lack a route.
  if (error_ != status::connection_refused) error_ = cause.get_code();
  std::string reason = cause.what();
  if (!candidates_.empty()) {
    const bool unreachable = cause.get_code() == status::host_unreachable || cause.get_code() == status{ENETUNREACH};
    if (unreachable && cause.get_report().verdicts.empty()) {
      reason = ofi::explain_unreachable(candidates_.front().provider->get_name(), candidates_.front().peer, {}).what();
    }
    if (engine_.get_connected_providers().size() > 1)
      reason = "on " + candidates_.front().provider->get_name() + ", " + reason;
    candidates_.pop_front();
  }
  if (!std::ranges::contains(reasons_, reason)) reasons_.push_back(std::move(reason));
  if (has_excluded_providers_ && candidates_.empty())
    reasons_.emplace_back("no other provider was tried, as allow_fallback is off");
  engine_.defer_throttled(next_candidate_task_);
}

void dialer::on_deadline() {
  // The server may only be slow to accept, so retry this candidate last, without a timeout.
  if (ep_) candidates_.push_back({candidates_.front().provider, candidates_.front().peer, false});
  fail_candidate({status::timed_out, format_text("no response within {} s", fallback_timeout.count())});
}

void dialer::poll_probes() {
  // Once the server may have the request, its application may be about to accept it.
  if (ep_ && !is_tcp_handshake_pending(ep_->get_socket())) {
    for (candidate& alternative : candidates_) alternative.probe.reset();
    return;
  }
  bool has_pending_probe = false;
  for (auto other = candidates_.begin() + 1; other != candidates_.end(); ++other) {
    if (other->provider != candidates_.front().provider || other->has_probe_result) continue;
    const address_probe::state result = poll_probe(*other);
    if (result == address_probe::state::reachable) {
      close();
      // The abandoned address is tried again if this one fails.
      std::iter_swap(candidates_.begin(), other);
      return engine_.defer_throttled(next_candidate_task_);
    }
    has_pending_probe |= result == address_probe::state::pending;
  }
  if (!has_pending_probe) return;
  const auto elapsed = last_attempt_time_ ? clock::now() - *last_attempt_time_ : attempt_delay;
  probe_timer_.expire_after(std::clamp<clock::duration>(elapsed / 8, min_probe_poll_interval, max_probe_poll_interval));
}

// Starts the probe if the previous attempt has failed, or has been pending for `attempt_delay`.
address_probe::state dialer::poll_probe(candidate& alternative) {
  auto result = address_probe::state::pending;
  try {
    if (!alternative.probe && (!last_attempt_time_ || clock::now() - *last_attempt_time_ >= attempt_delay)) {
      last_attempt_time_ = clock::now();
      alternative.probe = std::make_unique<address_probe>(engine_, alternative.provider, alternative.peer,
                                                          select_source_address(alternative.peer));
    }
    if (alternative.probe) result = alternative.probe->get_state();
  } catch (const failure&) {
    result = address_probe::state::failed;  // The attempt to connect reports the cause.
  }
  if (result == address_probe::state::pending) return result;
  alternative.has_probe_result = true;
  alternative.probe.reset();
  last_attempt_time_.reset();
  return result;
}

void dialer::on_connected(msg_ep& endpoint) {
  if (provider_.empty() && candidates_.front().provider != engine_.get_connected_providers().front()) {
    ++endpoint.get_counters().fallbacks;
    engine_.log(log_level::warning, "the connection to " + peer_.to_string() + " fell back to provider " +
                                        endpoint.get_connection_info().provider + ": " + join(reasons_, "; "));
  }
  finish({std::move(ep_)});
}

void dialer::on_disconnected(msg_ep& endpoint, status cause) {
  if (endpoint.was_rejected())
    return finish({nullptr, cause, "the listener rejected the request", endpoint.get_private_data()});
  fail_candidate(make_connect_failure(cause));
}

void dialer::close() noexcept {
  lookup_token_.reset();
  ep_.reset();
  next_candidate_task_.cancel();
  deadline_.cancel();
  probe_timer_.cancel();
  for (candidate& alternative : candidates_) alternative.probe.reset();
}

void dialer::finish(dial_result result) {
  WEFT_ASSERT(on_done_ != nullptr);
  close();
  std::exchange(on_done_, nullptr)(std::move(result));
}

}  // namespace weft::detail
