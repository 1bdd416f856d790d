#pragma once

#include "stress/strict_nic/provider/endpoint.hpp"

namespace weft::test::strict_nic {

/// Replaces each post function of `self` with one that builds a `request` and submits it.
void intercept_posts(endpoint& self, std::uint64_t capabilities);

/// Posts `post_request` to the real provider.
ssize_t forward_request(endpoint& source, const request& post_request);

}  // namespace weft::test::strict_nic
