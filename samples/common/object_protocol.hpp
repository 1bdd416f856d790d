// The HTTP extensions of weft-object-server and its clients.
//
//   PUT, GET, HEAD or DELETE /objects/NAME
//   GET /metrics
//
// A PUT or GET with a ticket has no body in either direction: the server reads the object from the client's memory, or
// writes it there, and then responds.

#pragma once

#include <string_view>

namespace sample::objects {

inline constexpr std::string_view path_prefix = "/objects/";

/// Request header: `weft::ticket::to_string()` of the client's memory. For a PUT, the whole range is the object.
inline constexpr const char* ticket_header = "Weft-Ticket";

/// Response header of a GET or HEAD: the object's size in bytes.
inline constexpr const char* size_header = "Object-Size";

}  // namespace sample::objects
