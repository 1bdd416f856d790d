#pragma once

#include "base/descriptor.hpp"
#include "base/mapped_pages.hpp"
#include "transport/shm/layout.hpp"

namespace weft::detail::shm {

/// Throws `failure` if mapping `size` bytes would leave the process short of address space (RLIMIT_AS). An optional
/// mapping leaves enough for the network channels that replace later links.
void check_address_space(bool is_required, std::size_t size = layout::size);

/// Creates an anonymous file of sealed size for a link's memory. Throws `failure`.
descriptor make_link_file();

/// Validates and maps `file`, which may come from the peer. No access to the mapping can raise a signal. Throws
/// `failure`.
mapped_pages map_link_file(const descriptor& file);

/// Frees whole pages of a mapping, in both processes. They then read as zeros.
void discard_pages(segment memory) noexcept;

}  // namespace weft::detail::shm
