#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/msg/address_probe.hpp"
#include "transport/msg/msg_ep.hpp"

namespace weft::detail {

/// Connects a MSG endpoint to an address: resolves the host and the route, and tries each provider in order of
/// preference with each of the host's addresses.
///
/// While an address does not respond, the next ones are probed at intervals, as in RFC 8305, and the first to respond
/// replaces it. Only one endpoint exists at a time, so a server never has two requests to accept.
class dialer final : private msg_ep::observer {
 public:
  struct dial_result {
    msg_ep_ptr connection;  ///< Null after a failure.
    status error = status::ok;
    std::string error_text{};
    std::string rejection_data{};  ///< The private data of the listener's rejection.
  };

  /// Called from the poll loop. It may destroy the dialer.
  using callback = std::function<void(dial_result)>;

  /// Tries only `provider`, unless that is empty.
  dialer(engine& owner, location peer, std::optional<location> source, msg_ep::factory make_endpoint, callback on_done,
         std::string provider = {});

  /// Abandons the attempt.
  void close() noexcept;
  /// The endpoint whose handshake is in progress, or null.
  [[nodiscard]] msg_ep* get_endpoint() const noexcept { return ep_.get(); }
  [[nodiscard]] engine& get_engine() const noexcept { return engine_; }

 private:
  struct addresses {
    std::vector<ofi::socket_address> peer;
    std::vector<ofi::socket_address> source;
  };

  struct candidate {
    std::shared_ptr<const ofi::provider> provider;
    ofi::socket_address peer;
    bool has_timeout;  // Whether another candidate is tried after `fallback_timeout`.
    bool has_probe_result = false;
    std::unique_ptr<address_probe> probe{};
  };

  template <class Result>
  void run_lookup(std::optional<lookup_kind> blocking_kind, std::function<Result()> lookup,
                  void (dialer::*continuation)(Result));

  void try_next_candidate();
  void build_candidates(addresses resolved);
  [[nodiscard]] std::optional<ofi::socket_address> select_source_address(const ofi::socket_address& peer) const;
  void connect(ofi::info route);
  void fail_candidate(const failure& cause);
  void on_deadline();
  void poll_probes();
  address_probe::state poll_probe(candidate& alternative);
  void finish(dial_result result);

  void on_connected(msg_ep& endpoint) override;
  void on_disconnected(msg_ep& endpoint, status cause) override;

  engine& engine_;
  location peer_;
  std::optional<location> source_;
  msg_ep::factory make_endpoint_;
  callback on_done_;
  std::string provider_;

  bool is_resolved_ = false;
  bool has_excluded_providers_ = false;  // Whether `allow_fallback` excludes some providers.
  std::vector<ofi::socket_address> sources_;
  std::deque<candidate> candidates_;
  std::shared_ptr<dialer*> lookup_token_;  // Lookups hold weak references, which expire on cancellation.
  msg_ep_ptr ep_;
  status error_ = status::ok;
  std::vector<std::string> reasons_;
  task next_candidate_task_;
  timer deadline_;
  timer probe_timer_;
  std::optional<clock::time_point> last_attempt_time_;  // Of the endpoint or the latest probe; unset if that failed.
};

}  // namespace weft::detail
