#include <weft/detail/core/status.hpp>

#include <system_error>

namespace weft::detail {

std::string describe(status code) {
  switch (code) {
    case status::eof:
      return "the peer has disconnected";
    case status::host_not_found:
      return "host not found";
    case status::no_provider:
      return "no libfabric provider meets the requirements";
    case status::not_weft:
      return "the peer does not use weft's channel protocol";
    case status::version_mismatch:
      return "the peer uses another major version of weft's channel protocol";
    case status::malformed_frame:
      return "the peer sent a malformed frame";
    case status::credit_overrun:
      return "the peer sent more than its credit allows";
    case status::authentication_failed:
      return "TLS authentication has failed";
    case status::unavailable:
      return "the server is unavailable, and the call has not run";
    case status::connection_lost:
      return "the connection was lost, and the call may have run";
    case status::unknown_method:
      return "the server has no such method";
    case status::bad_message:
      return "the message cannot be encoded or decoded as its type";
    case status::overloaded:
      return "the server has too many calls, and this one has not run";
    case status::handler_failed:
      return "the handler has thrown an exception, which is in the server's log";
    case status::bad_reply:
      return "the call has run, but its reply is invalid or too long";
    default:
      return std::generic_category().message(static_cast<int>(code));
  }
}

}  // namespace weft::detail
