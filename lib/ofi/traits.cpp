#include "ofi/traits.hpp"

#include <cstdlib>

#include "ofi/handle.hpp"
#include "ofi/legacy.hpp"

namespace weft::detail::ofi {
namespace {

// From enum ibv_wc_status and enum ib_cm_rej_reason.
constexpr int local_length_error = 1;
constexpr int local_operation_error = 2;  // Soft-RoCE reports this for an oversized message.
constexpr int remote_access_error = 10;
constexpr int rejected_by_consumer = 28;

}  // namespace

traits get_entry_traits(const fi_info& entry) {
  traits result = get_known_traits(entry.fabric_attr->prov_name);
  result.atomics = result.atomics && (entry.caps & FI_ATOMIC) != 0;

  const std::uint32_t protocol = entry.ep_attr->protocol;
  const bool is_nic =
      protocol == FI_PROTO_RDMA_CM_IB_RC || protocol == FI_PROTO_RDMA_CM_IB_XRC || protocol == FI_PROTO_IWARP;
  result.needs_posted_receives = result.completes_writes_early = is_nic;
  result.reports_verbs_status = result.hides_failed_injections = is_nic;
  result.signals_each_completion = result.signals_each_completion && !is_nic;
  result.cq_can_overrun = result.cq_can_overrun || is_nic;

  const std::uint32_t format = entry.addr_format;
  result.has_opaque_addresses = format != FI_SOCKADDR && format != FI_SOCKADDR_IN && format != FI_SOCKADDR_IN6 &&
                                format != FI_SOCKADDR_IB && format != FI_ADDR_STR && format != FI_FORMAT_UNSPEC;
  result.orders_sends = (entry.tx_attr->msg_order & FI_ORDER_SAS) != 0;

  const int mode = entry.domain_attr->mr_mode;
  const bool basic = (mode & legacy::mr_basic) != 0;
  result.needs_local_registration = (mode & FI_MR_LOCAL) != 0 || (entry.mode & legacy::local_mr) != 0;
  result.virtual_addresses = basic || (mode & FI_MR_VIRT_ADDR) != 0;
  result.provider_keys = basic || (mode & FI_MR_PROV_KEY) != 0;
  result.registers_per_endpoint = (mode & FI_MR_ENDPOINT) != 0;
  result.needs_refresh = (mode & FI_MR_MMU_NOTIFY) != 0;
  return result;
}

status get_transfer_status(const fi_cq_err_entry& error, const traits& provider) noexcept {
  const status code = to_status(error.err);
  // psm3 always behaves as under FI_SOURCE_ERR: the message is complete, and only its sender is unknown.
  if (code == status::address_not_available && (error.flags & FI_RECV) != 0) return status::ok;
  if (code == status::message_size || code == status::access_denied || code == status::bad_address) return code;
  if (provider.reports_verbs_status && code == status::io_error) {
    const int verbs_status = std::abs(error.prov_errno);
    if (verbs_status == remote_access_error) return status::access_denied;
    if (verbs_status == local_length_error || verbs_status == local_operation_error) return status::message_size;
  }
  return status::eof;
}

bool is_nic_fault(const fi_cq_err_entry& error, const traits& provider) noexcept {
  return provider.reports_verbs_status && to_status(error.err) == status::io_error && error.prov_errno != 0;
}

bool is_rejection(const fi_eq_err_entry& error, const traits& provider) noexcept {
  if (to_status(error.err) != status::connection_refused) return false;
  // On iWARP `prov_errno` is an errno value, so only the private data identifies a rejection.
  return error.err_data_size > 0 ||
         (provider.reports_verbs_status && std::abs(error.prov_errno) == rejected_by_consumer);
}

}  // namespace weft::detail::ofi
