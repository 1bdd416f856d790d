#include "diagnosis/known_faults.hpp"

#include <rdma/fabric.h>

#include <algorithm>
#include <array>

#include "base/format.hpp"
#include "base/text.hpp"

namespace weft::detail::ofi {
namespace {

constexpr auto not_fixed = std::nullopt;

constexpr auto fault_table = std::to_array<known_fault>({
    {"verbs", "Fetch-add and compare-swap use the operand's address as its value.", FI_VERSION(2, 2),
     "weft does not offer the provider's atomics."},
    {"verbs", "The registration cache leaves all registered memory remotely writable, even after it is closed.",
     not_fixed, "weft bypasses the cache in its own domains."},
    {"verbs", "In a forked child, sends hang if the parent had used the provider.", not_fixed,
     "In such a child, weft falls back to tcp with a warning, or throws if verbs is named. Fork before the first "
     "fabric, or exec."},
    {"tcp", "Each poll visits every connection of its queue, so idle connections slow down the busy ones.",
     FI_VERSION(1, 18), "weft opens a queue for each 256 connections, and does not poll idle queues."},
    {"tcp", "It cannot sleep while a message waits for a receive.", FI_VERSION(1, 19), "weft then polls on a timer."},
    {"tcp", "In 1.18, its wait descriptors are always ready.", FI_VERSION(1, 19), "weft polls on a timer."},
    {"tcp", "A message with no posted receive blocks everything behind it, including the peer's disconnect.", not_fixed,
     "A channel is not affected. On a msg_endpoint, keep a receive posted."},
    {"net", "Its wait descriptors are always ready.", not_fixed, "weft polls on a timer."},
    {"ofi_rxm", "Receiving a large message whose sender has disconnected can crash the process.", not_fixed,
     "A channel sends only small packets. A plain endpoint rejects large messages."},
    {"ofi_rxm", "A large send to a peer that has died never completes.", not_fixed,
     "weft sends from a copy, so that the send can be cancelled."},
    {"psm3", "In 2.2, it aborts the process if a peer dies or stops just as the two connect.", not_fixed,
     "A channel connects only to a peer that has just answered."},
    {"psm3", "In 2.2, closing an endpoint blocks for up to 2 s.", not_fixed,
     "A channel copies its large transfers, so that no endpoint has to be closed."},
    {"shm", "Adding a peer that has not started yet can crash the process.", FI_VERSION(2, 6),
     "weft adds the peer once it has started."},
    {"shm", "It checks neither the key nor the bounds of a remote write.", not_fixed,
     "weft checks them at the initiator. Only a plain endpoint uses this provider."},
});

}  // namespace

std::span<const known_fault> get_fault_table() noexcept { return fault_table; }

std::vector<survey::notice> get_known_faults(const std::vector<provider_abilities>& usable) {
  std::vector<survey::notice> notices;
  for (const known_fault& fault : fault_table) {
    if (fault.fixed_version && fi_version() >= *fault.fixed_version) continue;
    const bool is_provider_usable = std::ranges::any_of(usable, [&](const provider_abilities& abilities) {
      return std::ranges::contains(split(abilities.provider, ";"), fault.provider);
    });
    if (is_provider_usable) {
      notices.push_back({std::string(fault.provider), format_text("{} {}", fault.description, fault.workaround)});
    }
  }
  return notices;
}

}  // namespace weft::detail::ofi
