#pragma once

#include <weft/detail/core/status.hpp>

#include <rdma/fabric.h>
#include <rdma/fi_eq.h>
#include <string_view>

namespace weft::detail::ofi {

/// Provider properties that the upper layers test instead of its name and version. The defaults are the conservative
/// values for an unknown provider.
struct traits {
  /// Otherwise one domain serves all interfaces.
  bool domain_per_port = true;
  bool supports_loopback = true;
  /// Whether finding the route to a peer may take seconds.
  bool route_lookup_blocks = true;
  bool cq_can_overrun = true;
  /// Whether the queues have a wait descriptor that is readable only when there is something to read.
  bool can_sleep = true;
  /// Whether each completion costs two system calls, to signal the queue's descriptor and to reset it. Completions
  /// arise only inside calls on the queue or its endpoints, so a caller that polls after those needs no signal.
  bool signals_each_completion = false;
  /// Whether an event queue's descriptor also fires for the data of its domain.
  bool data_wakes_event_queue = false;
  /// Whether each poll calls `epoll_wait` once, and then reads the sockets that it reports, which may be empty.
  bool polls_sockets_with_epoll = false;
  /// Whether one read of a completion queue visits all its endpoints, and serves up to 1,024 of their sockets.
  bool poll_visits_all_endpoints = false;
  /// Whether closing a listener leaks the sockets of clients whose request has not arrived, so that they hang.
  bool leaks_pending_client_sockets = false;
  /// Whether an endpoint takes ownership of its connection request, which then cannot be rejected.
  bool endpoint_owns_request = false;
  /// Whether a removed device is freed with its last endpoint, even under a domain that is still open.
  bool needs_anchor_endpoint = false;
  /// Whether each connected or passive endpoint is a socket that lacks `FD_CLOEXEC`.
  bool has_inheritable_sockets = false;
  /// Whether closing an endpoint while a read response is partly received frees that read twice, which corrupts the
  /// shared completion queue. Closing is safe once the provider has read end-of-file from the socket.
  bool frees_reads_twice = false;
  /// Whether a send can complete while its data is in a buffer of the provider, which a close discards.
  bool stages_sends = false;
  /// Whether the provider keeps using a socket after a write that failed in mid-transfer, which corrupts the stream.
  bool ignores_failed_writes = false;
  /// Whether a closed registration may stay in a cache.
  bool may_cache_registrations = false;
  /// Whether a key that the provider chooses allows every access, even after it is closed, unless that is disabled.
  bool caches_provider_keys = false;
  /// Whether the provider lists only the ports that were active at initialization, until it rescans.
  bool lists_ports_once = false;
  /// Whether a route lookup for an unresponsive host blocks the other libfabric calls of the process.
  bool route_lookup_locks = false;
  /// Whether a forked child cannot use the provider after its parent has used it.
  bool is_fork_unsafe = false;
  /// Whether the provider offers atomics on a device that has none.
  bool ignores_atomic_capability = false;
  /// Whether atomics are offered and compute correct results.
  bool atomics = true;
  /// Whether fi_getinfo succeeds for `FI_EP_MSG`, although the provider has no such endpoints.
  bool ignores_endpoint_type = false;
  /// Whether the target of a remote access checks its bounds and rights.
  bool checks_remote_access = true;

  // Derived from the endpoint's protocol. They are true for the connections of an RDMA NIC.
  /// Whether a message that finds no receive posted stalls its connection, or ends it.
  bool needs_posted_receives = false;
  /// Whether a write can complete while its data is still in the target's NIC. Otherwise a write needs
  /// `FI_DELIVERY_COMPLETE` to detect a denied access.
  bool completes_writes_early = false;
  /// Whether `prov_errno` holds the status codes of the verbs interface.
  bool reports_verbs_status = false;
  /// Whether the failure of an injected send, including the NIC's status code, is not reported.
  bool hides_failed_injections = false;

  // Derived from other fields of the entry.
  /// Whether addresses are binary values that only the provider can interpret.
  bool has_opaque_addresses = false;
  /// Whether the messages to one peer arrive in the order in which they were sent.
  bool orders_sends = true;

  // Derived from the negotiated `mr_mode`.
  bool needs_local_registration = false;
  bool virtual_addresses = false;
  bool provider_keys = false;
  bool registers_per_endpoint = false;
  bool needs_refresh = false;

  /// Whether registered memory counts against RLIMIT_MEMLOCK.
  [[nodiscard]] bool pins_memory() const noexcept {
    return needs_local_registration || may_cache_registrations || caches_provider_keys;
  }
};

/// The traits of provider `name` in the loaded libfabric version.
traits get_known_traits(std::string_view name);
/// `get_known_traits`, plus the traits derived from `entry`.
traits get_entry_traits(const fi_info& entry);

/// Maps a failed completion to a provider-independent status. `eof` means that the connection was lost.
status get_transfer_status(const fi_cq_err_entry& error, const traits& provider) noexcept;

/// Whether a transfer failed with its own NIC status, which `fi_cq_strerror` can describe, instead of being flushed.
bool is_nic_fault(const fi_cq_err_entry& error, const traits& provider) noexcept;

/// Whether a connect failed because a listener rejected it, as opposed to there being no listener.
bool is_rejection(const fi_eq_err_entry& error, const traits& provider) noexcept;

}  // namespace weft::detail::ofi
