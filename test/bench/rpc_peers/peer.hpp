// Code common to the RPC peers. Each echoes 64 bytes on one thread, with no schema and so no encoding cost.
// Both poll and never sleep, which is faster.
//
//   PROGRAM HOST                       serves, and prints its port
//   PROGRAM HOST PORT DEPTH SECONDS    keeps DEPTH calls outstanding, and prints how many it made and in what time

#pragma once

#include <chrono>
#include <cstddef>
#include <exception>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace peer {

inline constexpr std::size_t message_size = 64;

/// Counts the calls after a warm-up.
class call_counter {
 public:
  explicit call_counter(double seconds) : duration_(seconds) {}

  void add(std::size_t count = 1) {
    if (is_finished_) return;
    call_count_ += count;
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
    if (elapsed < duration_) return;
    is_finished_ = is_warm_;
    if (is_finished_) std::cout << call_count_ << ' ' << elapsed.count() << '\n' << std::flush;
    is_warm_ = true;
    call_count_ = 0;
    start_ = std::chrono::steady_clock::now();
  }

  [[nodiscard]] bool is_finished() const { return is_finished_; }

 private:
  std::chrono::duration<double> duration_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::size_t call_count_ = 0;
  bool is_warm_ = false;
  bool is_finished_ = false;
};

inline void print_port(long port) { std::cout << port << '\n' << std::flush; }

template <class Serve, class Call>
int run(int argc, char** argv, Serve serve, Call call) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() == 1) {
    serve(arguments[0] + ":0");
  } else {
    call_counter calls(std::stod(arguments.at(3)));
    call(arguments[0] + ':' + arguments[1], std::stoul(arguments[2]), calls);
  }
  return 0;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}

}  // namespace peer
