// Validates and submits a `request`.

#pragma once

#include <optional>

#include "stress/strict_nic/provider/endpoint.hpp"

namespace weft::test::strict_nic {

/// Reports violations in the request's buffers, and returns their regions. Returns nullopt if the request exceeds a
/// limit.
std::optional<region_references> check_buffers(const endpoint& source, const request& post_request);

ssize_t submit(endpoint& source, const request& post_request);

}  // namespace weft::test::strict_nic
