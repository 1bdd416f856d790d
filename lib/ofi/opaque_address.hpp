// The text form of a provider-specific binary address: "fi_PROVIDER://" followed by the bytes in hexadecimal.

#pragma once

#include <weft/detail/core/location.hpp>

#include <rdma/fabric.h>

#include <string>

namespace weft::detail::ofi {

/// The address of an enabled endpoint. Throws `failure`.
location get_opaque_address(fid& endpoint, const std::string& provider);

/// The canonical form of `peer`. Throws `failure` unless its scheme and length equal those of `local`.
location canonicalize_opaque_address(const location& peer, const location& local);

/// The binary form of a canonical `address`.
std::string decode_opaque_address(const location& address);

}  // namespace weft::detail::ofi
