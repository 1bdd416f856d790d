#pragma once

#include <weft/detail/core/status.hpp>

#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "base/signal_blocker.hpp"

namespace weft::detail::cuda {

/// Runs `function` on a detached thread that receives no signals. Throws `failure`.
void start_background_thread(auto function) {
  const signal_blocker blocker;
  try {
    std::thread(std::move(function)).detach();
  } catch (const std::system_error& cause) {
    throw failure(status::no_memory, std::string("cannot start a thread for CUDA: ") + cause.what());
  }
}

}  // namespace weft::detail::cuda
