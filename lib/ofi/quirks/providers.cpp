// The traits of each provider and version. docs/providers.md describes the symptoms.

#include "ofi/library.hpp"
#include "ofi/rdm_traits.hpp"
#include "ofi/traits.hpp"

#include <algorithm>
#include <cstdlib>

namespace weft::detail::ofi {
namespace {

constexpr std::size_t default_eager_size = std::size_t{16} << 10U;

// No libfabric call reports this size: `inject_size` is that of the core provider.
std::size_t get_rxm_buffer_size() {
  const char* text = std::getenv("FI_OFI_RXM_BUFFER_SIZE");
  const std::size_t size = text ? std::strtoul(text, nullptr, 0) : 0;
  return size > 0 ? std::min<std::size_t>(size, INT32_MAX) : default_eager_size;
}

}  // namespace

std::uint32_t get_api_version(std::string_view provider) noexcept {
  // With an earlier API version, efa emulates RDMA even if its device supports it.
  return provider == "efa" && is_libfabric_at_least(1, 18) ? FI_VERSION(1, 18) : api_version;
}

traits get_known_traits(std::string_view name) {
  const bool layered = name.contains(';');
  const std::string_view core = get_core_name(name);
  if (core == "verbs") {
    return {.supports_loopback = false,
            .cq_can_overrun = !layered,
            .needs_anchor_endpoint = !layered,
            .may_cache_registrations = true,
            .lists_ports_once = true,
            .route_lookup_locks = is_libfabric_at_least(2, 2),
            .is_fork_unsafe = true,
            .ignores_atomic_capability = !layered,
            // Before 2.2, the provider adds or stores the operand's address instead of its value. Upstream commit
            // 2fc74da2e fixes that.
            .atomics = layered || is_libfabric_at_least(2, 2)};
  }
  if (core == "tcp" || core == "net" || core == "sockets") {
    // 1.18 replaced tcp's code with that of net. Its `fi_trywait` works from 1.19 (upstream commit 9057c4c95).
    const bool is_old_tcp = core == "tcp" && !is_libfabric_at_least(1, 18);
    return {.domain_per_port = core == "sockets",
            .route_lookup_blocks = false,
            .cq_can_overrun = false,
            .can_sleep = core == "tcp" && (is_old_tcp || is_libfabric_at_least(1, 19)),
            .signals_each_completion = is_old_tcp && !layered,
            .data_wakes_event_queue = core == "tcp" && !is_old_tcp,
            .polls_sockets_with_epoll = core == "tcp" && !layered,
            .poll_visits_all_endpoints = is_old_tcp,
            .leaks_pending_client_sockets = core == "tcp",
            .endpoint_owns_request = core == "sockets",
            .has_inheritable_sockets = !layered && core != "sockets",
            .frees_reads_twice = is_old_tcp,
            .stages_sends = !layered && core != "sockets",
            .ignores_failed_writes = core != "sockets",
            .atomics = core != "net" || layered};
  }
  if (core == "shm") {
    return {.domain_per_port = false, .route_lookup_blocks = false, .cq_can_overrun = false, .can_sleep = false};
  }
  if (core == "opx") return {.can_sleep = false, .ignores_endpoint_type = true, .checks_remote_access = false};
  // The wait descriptor may fire only while something polls (psm3), or may miss a wake-up (cxi).
  return {.can_sleep = false, .caches_provider_keys = core == "cxi"};
}

rdm_traits get_rdm_traits(const std::string& name) {
  if (name == "shm") {
    return {.maps_peers = true,
            .eager_size = 4096,
            .can_reuse_av_slots = is_libfabric_at_least(2, 6),
            .masks_unexpected_messages = is_libfabric_at_least(1, 22),
            .mishandles_truncation = true};
  }
  if (name == "psm3" || name == "psm2") {
    return {.eager_size = default_eager_size,
            .connects_synchronously = true,
            .removal_is_final = true,
            .uses_uninitialized_request = true,
            .close_blocks = true,
            .has_long_eager_messages = true,
            .job_key = {job_key_format::uuid, name == "psm3" ? "FI_PSM3_UUID" : "FI_PSM2_UUID"}};
  }
  if (name == "efa")
    return {.eager_size = default_eager_size,
            .removal_is_final = true,
            .needs_event_queue = true,
            .limits_local_peers = true};
  if (name == "opx")
    return {.eager_size = default_eager_size,
            .close_blocks = true,
            .keeps_packet_numbers = true,
            .job_key = {job_key_format::variable, "FI_OPX_UUID"}};
  if (name == "cxi")
    return {.eager_size = default_eager_size, .close_blocks = true, .job_key = {job_key_format::bytes}};
  const bool is_rxm = name.ends_with(";ofi_rxm");
  const bool is_native_tcp = name == "tcp" || name == "net";  // "net" is the 1.17 name of the same code.
  return {.eager_size = is_rxm ? get_rxm_buffer_size() : default_eager_size,
          .keeps_broken_connections = name.starts_with("verbs") && !is_libfabric_at_least(1, 22),
          .crashes_on_orphaned_messages = is_rxm,
          // Upstream commits 5d17a0966 to f9db85172 fix that.
          .mishandles_truncation = name == "tcp;ofi_rxm" && !is_libfabric_at_least(1, 19),
          .crashes_on_idle_peers = is_rxm,
          .one_connection_per_source = is_rxm || is_native_tcp,
          .shares_unexpected_queue = is_native_tcp,
          .connect_blocks = name.starts_with("verbs") && !is_libfabric_at_least(1, 21),
          .has_sockets = name.starts_with("tcp"),
          .completes_writes_early = name.starts_with("verbs"),
          .needs_shared_receives = name == "verbs;ofi_rxm"};
}

}  // namespace weft::detail::ofi
