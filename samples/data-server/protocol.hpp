// The protocol between weft-data-server and its clients.

#pragma once

#include <cstddef>
#include <cstdint>

namespace data_server {

/// The server responds to an empty `ticket_request` message with the ticket text, tagged `ticket_reply`.
inline constexpr std::uint64_t ticket_request = 1;
inline constexpr std::uint64_t ticket_reply = 2;

/// The exposed memory begins with a counter. The clients partition the remainder.
inline constexpr std::size_t counter_offset = 0;
inline constexpr std::size_t data_offset = sizeof(std::uint64_t);

}  // namespace data_server
