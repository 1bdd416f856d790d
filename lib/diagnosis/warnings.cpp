#include "diagnosis/warnings.hpp"

#include <rdma/fi_domain.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <set>

#include "base/format.hpp"
#include "base/text.hpp"
#include "diagnosis/machine.hpp"
#include "diagnosis/probe.hpp"
#include "ofi/library.hpp"
#include "ofi/quirks/verbs_devices.hpp"
#include "ofi/resources.hpp"
#include "ofi/socket_address.hpp"

namespace weft::detail::ofi {
namespace {

constexpr std::uint64_t mebibyte = std::uint64_t{1} << 20U;

std::size_t get_size_variable(const char* name, std::size_t default_value) {
  const std::size_t value = std::strtoull(get_environment_variable(name).value_or("").c_str(), nullptr, 0);
  return value != 0 ? value : default_value;
}

int try_open_queue(fid_domain& domain, std::size_t size) {
  fi_cq_attr attributes{.size = size, .format = FI_CQ_FORMAT_DATA, .wait_obj = FI_WAIT_NONE};
  fid_cq* opened_queue = nullptr;
  const int result = fi_cq_open(&domain, &attributes, &opened_queue, nullptr);
  const handle<fid_cq> queue(result == 0 ? opened_queue : nullptr);
  return result;
}

bool has_shared_receives() { return get_size_variable("FI_OFI_RXM_USE_SRX", 0) != 0; }
std::size_t get_rxm_receive_count() {
  return get_size_variable("FI_OFI_RXM_MSG_RX_SIZE", has_shared_receives() ? 4096 : 128);
}

// ofi_rxm shares one completion queue among its connections, sized for the queues of FI_UNIVERSE_SIZE peers.
std::optional<finding> explain_queue_limit(const fi_info& core_entry) {
  const std::size_t peer_count = get_size_variable("FI_UNIVERSE_SIZE", 1024);
  const std::size_t send_queue_size = get_size_variable("FI_OFI_RXM_MSG_TX_SIZE", 128);
  const auto get_entry_count = [&](std::size_t count) {
    return count * send_queue_size + (has_shared_receives() ? 1 : count) * get_rxm_receive_count();
  };

  const info entry = duplicate_info(&core_entry);
  const auto fabric = open_fabric(*entry);
  const auto domain = open_handle<fid_domain>(
      "open a domain", [&](auto out) { return fi_domain(fabric.get(), entry.get(), out, nullptr); });
  const int result = try_open_queue(*domain, get_entry_count(peer_count));
  if (result == 0) return std::nullopt;
  if (auto memlock_finding = result == -FI_ENOMEM ? explain_memlock_limit(0) : std::nullopt) return memlock_finding;

  std::size_t max_peer_count = std::bit_floor(peer_count - 1);
  while (max_peer_count > 0 && try_open_queue(*domain, get_entry_count(max_peer_count)) != 0) max_peer_count /= 2;
  const std::string device = entry->domain_attr->name;
  return finding{
      cause::size_limit,
      {"FI_UNIVERSE_SIZE", device},
      format_text("for {} peers ofi_rxm needs a completion queue of {} entries, which exceeds the limit of {}",
                  peer_count, get_entry_count(peer_count), device),
      (max_peer_count > 0 ? "Set FI_UNIVERSE_SIZE=" + std::to_string(max_peer_count) + ", or lower" : "Lower") +
          " FI_OFI_RXM_MSG_TX_SIZE and FI_OFI_RXM_MSG_RX_SIZE"};
}

// For an endpoint on verbs. ofi_rxm's buffer pools grow by 1024 buffers at a time, and sends have a separate pool.
std::uint64_t estimate_rxm_pinned_bytes() {
  constexpr std::size_t buffers_per_chunk = 1024;
  constexpr std::size_t header_size = 640;
  return ((get_rxm_receive_count() + buffers_per_chunk - 1) / buffers_per_chunk + 1) * buffers_per_chunk *
         (get_size_variable("FI_OFI_RXM_BUFFER_SIZE", 16384) + header_size);
}

}  // namespace

std::optional<std::string> explain_loopback_name(const location& requested, const location& bound) {
  const auto address = socket_address::from_numeric(bound);
  if (!address || !address->is_loopback() || socket_address::from_numeric(requested) ||
      requested.host.contains("localhost") || requested.host.contains("loopback")) {
    return std::nullopt;
  }
  return "no other host can reach " + requested.to_string() + ", because that name resolves to the loopback address " +
         bound.host + "; use 0.0.0.0 or a NIC port's address, or correct the name's entry in /etc/hosts";
}

std::optional<std::string> explain_shared_subnet(const location& first_location, const location& second_location) {
  const auto first = socket_address::from_numeric(first_location);
  const auto second = socket_address::from_numeric(second_location);
  if (!first || !second || first->is_link_local()) return std::nullopt;
  std::set<std::string> names;
  for (const auto& port : get_local_addresses()) {
    if (port.address.is_same_network(*first, port.prefix) && port.address.is_same_network(*second, port.prefix))
      names.insert(port.name);
  }
  if (names.size() < 2) return std::nullopt;
  return "the ports " + join({names.begin(), names.end()}, " and ") +
         " share a subnet, so Linux may send and receive the bytes of several rails through one of them; give each " +
         "port a subnet of its own, or a route to its peer's address and the sysctl arp_ignore=1";
}

std::optional<finding> explain_full_shm() {
  // The provider requires free space for one endpoint per processor before it opens any.
  constexpr std::uint64_t endpoint_size = 16 * mebibyte;
  const std::uint64_t required_bytes = endpoint_size * static_cast<std::uint64_t>(::sysconf(_SC_NPROCESSORS_ONLN));
  struct statvfs space{};
  if (::statvfs("/dev/shm", &space) != 0 || space.f_bavail * space.f_bsize >= required_bytes) return std::nullopt;
  return finding{
      cause::size_limit,
      {"/dev/shm"},
      format_text(
          "/dev/shm has {} MiB free, and the provider needs {} free to open an endpoint, which then uses up to {}",
          space.f_bavail * space.f_bsize / mebibyte, format_byte_count(required_bytes),
          format_byte_count(endpoint_size)),
      "Enlarge it, as with docker run --shm-size or mount -o remount,size=1G /dev/shm"};
}

std::optional<failure> explain_rdm_memlock(const std::string& provider) {
  const auto limit = get_memlock_limit();
  if (provider != "verbs;ofi_rxm" || !limit || is_exempt_from_memlock()) return std::nullopt;
  const std::uint64_t required_bytes = estimate_rxm_pinned_bytes();
  if (get_pinned_bytes() + required_bytes <= *limit) return std::nullopt;
  return make_failure(
      status::no_memory, provider,
      {cause::memlock_limit,
       {"RLIMIT_MEMLOCK"},
       format_text("each endpoint pins about {} MiB, and of the {} that RLIMIT_MEMLOCK allows, {} MiB are in use",
                   required_bytes / mebibyte + 1, format_byte_count(*limit), get_pinned_bytes() / mebibyte),
       memlock_remedy});
}

std::optional<finding> explain_rxm_queue(const std::vector<std::string>& domains) {
  const info hints = make_wildcard_hints();
  hints->ep_attr->type = FI_EP_MSG;
  const query_result core = probe(provider_registry(), "verbs", api_version).query_entries(*hints);
  std::optional<finding> first_finding;
  for (const auto& domain : domains) {
    const auto entry =
        std::ranges::find_if(core.entries, [&](auto candidate) { return domain == candidate->domain_attr->name; });
    if (entry == core.entries.end()) continue;
    try {
      auto found = explain_queue_limit(**entry);
      if (!found) return std::nullopt;
      if (!first_finding) first_finding = std::move(found);
    } catch (const failure& error) {
      if (!first_finding) first_finding = error.get_report().verdicts.at(0).findings.at(0);
    }
  }
  return first_finding;
}

std::optional<finding> explain_forked_verbs() {
  if (!is_verbs_inherited()) return std::nullopt;
  return finding{cause::no_device,
                 {"fork"},
                 "this process was forked from one that had used verbs, whose devices do not work here",
                 "Fork before the first fabric is made, or have the child exec a program"};
}

}  // namespace weft::detail::ofi
