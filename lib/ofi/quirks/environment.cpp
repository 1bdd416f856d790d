// The variables also affect an MPI that initializes libfabric later, so each is set only where it is needed.

#include "ofi/library.hpp"

#include <rdma/fi_errno.h>
#include <rdma/providers/fi_prov.h>

#include <cstdlib>
#include <mutex>

#include "ofi/quirks/verbs_devices.hpp"

namespace weft::detail::ofi {
namespace {

// Never overwrites, so later fabrics of the same provider do not modify the environment.
void set_default(const char* name, const char* value) { ::setenv(name, value, 0); }

// libfabric defines its parameters during initialization, and fi_param_get_str does not trigger initialization.
bool has_libfabric_started() {
  char* value = nullptr;
  return fi_param_get_str(nullptr, "provider", &value) != -FI_ENOENT;
}

// For a variable that libfabric reads only during initialization. Afterwards it stays unset, so that the environment
// keeps describing libfabric's behaviour.
void set_default_before_start(const char* name, const char* value) {
  if (!has_libfabric_started()) set_default(name, value);
}

}  // namespace

void prepare_environment(std::string_view provider, bool include_defaults) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const std::string_view core = get_core_name(provider);
  const bool may_auto_select = include_defaults || core.empty();
  // With shm, the bootstrap connection uses the best provider.
  const bool may_use_verbs = core == "verbs" || ((may_auto_select || core == "shm") && has_rdma_devices());
  // With a connectionless provider, the bootstrap connection uses tcp.
  const bool may_use_tcp = may_auto_select || provider != "verbs";
  const bool may_use_rxm =
      may_auto_select || core == "verbs" || core == "tcp" || core == "net" || provider.ends_with("ofi_rxm");

  // A staged send completes before it is in the socket, and a close then discards it. `disable_staging_buffer`
  // cannot reach the connections inside a connectionless endpoint.
  if (may_use_tcp) set_default_before_start("FI_TCP_STAGING_SBUF_SIZE", "0");
  // From 1.18, tcp clears 1,024 buffers of this size in one call when its pool grows. With the default of 16 KiB, that
  // stalls the loop for up to 50 ms. Only unexpected tagged messages use the buffers, and a longer one is allocated.
  if (may_use_tcp) set_default_before_start("FI_TCP_MAX_RX_SIZE", "1024");
  if (may_use_rxm) {
    // By default rxm handles connection events up to 10 ms late, and its descriptor stays readable until then.
    set_default_before_start("FI_OFI_RXM_CM_PROGRESS_INTERVAL", "0");
    // Otherwise rxm never releases a broken connection.
    set_default_before_start("FI_AV_REMOVE_CLEANUP", "1");
  }
  // As `make_shared_receive_entry`, but discovery then also omits the devices that have no shared receive queue.
  if (may_use_verbs) set_default("FI_OFI_RXM_USE_SRX", "1");
  // Otherwise psm3 skips 20 consecutive polls, which takes 1/3 s with timer-driven polling.
  if (core == "psm3") set_default("PSM3_TCP_SKIPPOLL_COUNT", "0:0");

  // weft's domains bypass the cache, so its memory monitor would only cost a thread or hooks in the allocator.
  if (may_use_verbs) set_default_before_start("FI_MR_CACHE_MAX_COUNT", "0");
}

}  // namespace weft::detail::ofi
