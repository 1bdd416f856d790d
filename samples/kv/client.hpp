#pragma once

#include <optional>
#include <string>

#include "kv/service.hpp"

namespace kv {

struct command {
  std::string key;  ///< For a watch, the prefix.
  std::string value;
  std::optional<std::string> file;  ///< For a set, "-" is standard input.
};

asio::awaitable<void> set_value(rpc::client& server, const command& arguments);
asio::awaitable<void> get_value(rpc::client& server, const command& arguments);
asio::awaitable<void> erase_value(rpc::client& server, const command& arguments);
asio::awaitable<void> print_changes(rpc::client& server, const command& arguments);

}  // namespace kv
