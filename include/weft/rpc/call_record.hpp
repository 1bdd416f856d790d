#pragma once

#include <weft/address.hpp>
#include <weft/error.hpp>

#include <chrono>
#include <map>
#include <string>

namespace weft::rpc {

/// A call or stream that has ended, as `server::add_completion_observer` reports it.
struct call_record {
  /// The name that the client sent. For an unknown method it may be any bytes, so log it with `printable`.
  std::string method_name;
  address remote_address;
  /// The call's result, with the codes that a client gets. It is `operation_aborted` if the client cancelled the call,
  /// `timed_out` if the deadline passed, and `error::connection_lost` if the connection or a shutdown ended it.
  error_code error;
  /// From the call's arrival until its handler had ended and its reply had been sent.
  std::chrono::steady_clock::duration call_duration{};
  /// The client's `call_options::metadata`.
  std::map<std::string, std::string> metadata;
};

}  // namespace weft::rpc
