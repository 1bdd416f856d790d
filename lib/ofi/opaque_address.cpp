#include "ofi/opaque_address.hpp"

#include <rdma/fi_cm.h>

#include "base/assert.hpp"
#include "base/format.hpp"
#include "base/text.hpp"
#include "ofi/handle.hpp"
#include "ofi/library.hpp"

namespace weft::detail::ofi {
namespace {

constexpr std::size_t max_opaque_name_size = 112;  // Bytes. The text must fit in a 253-character host name.

std::size_t get_scheme_size(const location& address) {
  WEFT_ASSERT(address.is_provider_name());
  return address.host.find("://") + 3;
}

}  // namespace

location get_opaque_address(fid& endpoint, const std::string& provider) {
  std::string name(max_opaque_name_size, '\0');
  std::size_t size = name.size();
  check_result(fi_getname(&endpoint, name.data(), &size), "get the address of an endpoint");
  name.resize(size);
  return {format_text("fi_{}://{}", get_core_name(provider), to_hex(name))};
}

location canonicalize_opaque_address(const location& peer, const location& local) {
  const std::string scheme = local.host.substr(0, get_scheme_size(local));
  const auto bytes = peer.host.starts_with(scheme) ? from_hex(peer.host.substr(scheme.size())) : std::nullopt;
  if (bytes && peer.host.size() == local.host.size()) return {scheme + to_hex(*bytes)};
  throw failure(status::invalid_argument,
                format_text("{} is not an address of this provider: expected {} and {} hexadecimal digits, as "
                            "returned by the peer's local_address()",
                            quoted(peer.to_string()), scheme, local.host.size() - scheme.size()));
}

std::string decode_opaque_address(const location& address) {
  return from_hex(address.host.substr(get_scheme_size(address))).value_or("");
}

}  // namespace weft::detail::ofi
