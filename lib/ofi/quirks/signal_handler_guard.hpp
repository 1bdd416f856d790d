// shm, 1.17 to 2.6: the provider installs signal handlers by design.

#pragma once

#include <array>
#include <csignal>

namespace weft::detail::ofi {

/// On destruction, restores the signal handlers that were installed at construction.
///
/// shm installs handlers with its first endpoint. They remove the endpoint's file even if the program continues, and a
/// peer that has not opened the file yet then crashes.
class signal_handler_guard {
 public:
  signal_handler_guard() noexcept {
    for (saved_handler& handler : saved_handlers_) ::sigaction(handler.number, nullptr, &handler.action);
  }
  signal_handler_guard(const signal_handler_guard&) = delete;
  signal_handler_guard& operator=(const signal_handler_guard&) = delete;
  ~signal_handler_guard() {
    for (const saved_handler& handler : saved_handlers_) ::sigaction(handler.number, &handler.action, nullptr);
  }

 private:
  struct saved_handler {
    int number;
    struct sigaction action{};
  };
  std::array<saved_handler, 4> saved_handlers_{{{SIGINT}, {SIGTERM}, {SIGSEGV}, {SIGBUS}}};
};

}  // namespace weft::detail::ofi
