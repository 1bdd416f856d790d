#include "ofi/quirks/address_resolution.hpp"

#include <cerrno>

#include "ofi/quirks/loaded_library.hpp"

namespace weft::detail::ofi {

bool is_host_unresponsive(const socket_address& peer, const std::optional<socket_address>& source) {
  constexpr int port_space_tcp = 0x106;
  constexpr int provider_timeout_ms = 2000;
  const loaded_library rdmacm("librdmacm.so.1");
  void* const null_pointer = nullptr;
  void* id = nullptr;
  // Without an event channel, librdmacm calls are synchronous.
  if (!rdmacm || rdmacm.call<int>("rdma_create_id", null_pointer, &id, null_pointer, port_space_tcp) != 0) return false;
  const socket_address source_address = source.value_or(peer).with_port(0);
  const int result = rdmacm.call<int>("rdma_resolve_addr", id, source ? source_address.data() : nullptr, peer.data(),
                                      provider_timeout_ms);
  const bool timed_out = result != 0 && errno == ETIMEDOUT;
  rdmacm.call<int>("rdma_destroy_id", id);
  return timed_out;
}

}  // namespace weft::detail::ofi
