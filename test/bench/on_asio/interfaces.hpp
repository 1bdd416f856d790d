// One workload for each way in which a program can use a connection. The variants are selected at run time, so that
// each costs few template instantiations.

#pragma once

#include <cstddef>

#include "on_asio/implementations.hpp"

namespace bench::on_asio {

enum class workload {
  round_trips,
  unidirectional,
  // Remote access, on a channel. The client accesses the server's memory.
  put,
  get,
  put_extents,  ///< Segments of `extent_size` bytes, in reverse order at the target.
  get_extents,
  fetch_add,
};

inline constexpr std::size_t extent_size = 700;

/// How both sides start their operations. Their buffers are unregistered, and at an odd address in a `std::vector`.
struct call_options {
  bool uses_callbacks = false;
  bool uses_strand = false;       ///< Four threads run the context, and all handlers are on one strand.
  bool has_timeout = false;       ///< Each operation has `with_timeout`. Only for coroutines.
  bool receives_message = false;  ///< A channel receives into a `weft::message`.
  std::size_t depth = 1;          ///< Outstanding operations on each side. A byte stream has only one.
};

/// On a `channel`, a `stream`, a `msg_endpoint` or a TCP socket. A socket uses only coroutines without a timeout.
implementation use_interface(configuration config, workload work, call_options options);

}  // namespace bench::on_asio
