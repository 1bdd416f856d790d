// The RPC interface of the server and its clients.

#pragma once

#include <weft/rpc.hpp>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace kv {

namespace asio = boost::asio;
namespace rpc = weft::rpc;

inline constexpr std::size_t max_key_size = 1024;
inline constexpr std::uint64_t max_value_size = std::uint64_t{64} << 30U;

struct set_request {
  std::string key;
  rpc::readable value;
};

struct upload_request {
  std::string key;
};

struct get_request {
  std::string key;
  rpc::writable destination;
};

struct get_reply {
  std::uint64_t size = 0;  ///< If it exceeds the size of `destination`, nothing was written.
};

struct erase_request {
  std::string key;
};

struct watch_request {
  std::string prefix;
};

struct change {
  std::string key;
  std::optional<std::uint64_t> size;  ///< None if it was erased.
};

inline constexpr rpc::method<void(set_request)> set{"kv.set"};
/// Sets a value of unknown size, which is the concatenation of the chunks.
inline constexpr rpc::method<void(upload_request, rpc::stream<std::string>)> upload{"kv.upload"};
inline constexpr rpc::method<get_reply(get_request)> get{"kv.get"};
inline constexpr rpc::method<void(erase_request)> erase{"kv.erase"};
inline constexpr rpc::method<rpc::stream<change>(watch_request)> watch{"kv.watch"};

}  // namespace kv
