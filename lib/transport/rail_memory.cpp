#include "transport/rail_memory.hpp"

namespace weft::detail {
namespace {

// Registration blocks the event loop for a time proportional to the size.
constexpr std::size_t max_registration_size = std::size_t{16} << 20U;
constexpr std::size_t max_unconditional_size = std::size_t{1} << 20U;

registered_memory to_registered_memory(shared_registration registration) {
  const segment bytes = registration->get_bytes();
  return {bytes, registration->get_rma_address(bytes.data()), registration->get_descriptor(), std::move(registration)};
}

}  // namespace

std::optional<registered_memory> register_for_rail(fabric_ep& endpoint, segment required, segment buffer,
                                                   rail::registration_purpose purpose) {
  using enum rail::registration_purpose;
  const bool is_local = purpose == local_source || purpose == local_sink;
  if (is_local && !endpoint.get_packet_pool().is_registered()) return std::nullopt;
  const auto access_flags = !is_local               ? ofi::access_flags::remote_read
                            : purpose == local_sink ? ofi::access_flags::sink
                                                    : ofi::access_flags::source;
  registrar& registry = endpoint.get_registrar();
  const bool pins_memory = endpoint.get_traits().pins_memory();
  for (const segment candidate : {buffer, required}) {
    if (auto region = registry.find_region(candidate, access_flags)) return to_registered_memory(std::move(region));
  }
  if (registry.get_devices().is_enabled() && registry.get_devices().find_memory(required)) return std::nullopt;
  if (pins_memory) {
    if (buffer.size() > max_registration_size) {
      const segment remainder = buffer.subspan(static_cast<std::size_t>(required.data() - buffer.data()));
      buffer = remainder.first(std::min(remainder.size(), max_registration_size));
    }
    const bool may_wait = is_local || purpose == deferred_remote_read;
    if (!registry.can_pin(buffer.size()) && (may_wait || buffer.size() > max_unconditional_size)) {
      if (is_local || required.size() > max_unconditional_size || required.size() == buffer.size()) return std::nullopt;
      buffer = required;
    }
    if (buffer.size() < required.size()) return std::nullopt;
  }
  for (const segment candidate : {buffer, required}) {
    try {
      auto registration = registry.register_memory(candidate, access_flags);
      if (pins_memory && purpose != flush) ++endpoint.get_counters().registrations;
      return to_registered_memory(std::move(registration));
    } catch (const failure&) {
      if (is_local || required.size() == buffer.size()) break;
    }
  }
  return std::nullopt;
}

}  // namespace weft::detail
