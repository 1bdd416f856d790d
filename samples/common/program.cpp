#include "common/program.hpp"

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/signal_set.hpp>

#include <chrono>
#include <csignal>
#include <exception>
#include <future>
#include <utility>
#include <vector>

#include "common/tls_options.hpp"

namespace asio = boost::asio;

namespace sample {
namespace {

// Debian's libfabric loads a library that installs signal handlers before main. They turn SIGINT and SIGTERM into a
// plain exit, and write a backtrace file to the current directory on a crash.
void restore_default_signals() {
  for (int number : {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT}) std::signal(number, SIG_DFL);
}

// An exception on any of the threads stops them all.
void run_on_threads(asio::io_context& context, unsigned count) {
  const auto run = [&context] {
    try {
      context.run();
    } catch (...) {
      context.stop();
      throw;
    }
  };
  std::vector<std::future<void>> other_threads;
  while (other_threads.size() + 1 < count) other_threads.push_back(std::async(std::launch::async, run));
  run();
  for (auto& thread : other_threads) thread.get();
}

}  // namespace

program::program(kind program_kind, const std::string& name, const std::string& description)
    : kind_(program_kind), command_line_(name, description) {
  command_line_.ignore_subcommand_case();
  command_line_.add_version_flag();
  command_line_.add_option("--provider", &fabric_options_.provider,
                           "Provider, such as tcp, verbs or shm (default: the best available; shm within one host)");
  const option_callback<unsigned> set_busy_poll = [this](unsigned window) {
    fabric_options_.busy_poll = std::chrono::microseconds(window);
  };
  command_line_.add_option("--busy-poll", set_busy_poll, "Microseconds to keep polling after activity; 0 always sleeps")
      .show_default(std::to_string(fabric_options_.busy_poll.count()));
  add_tls_options(command_line_, fabric_options_.tls);
}

void program::add_threads_option(unsigned default_count) {
  thread_count_ = default_count;
  command_line_.add_option("--threads", &thread_count_, "Number of threads that run the io_context")
      .check_range(1, 256)
      .show_default();
}

int program::run(int argc, char** argv, const main_coroutine& body) {
  restore_default_signals();
  return command_line_.parse_and_run(argc, argv, [&] { return run_loop(body); });
}

int program::run_loop(const main_coroutine& body) {
  asio::io_context context(static_cast<int>(thread_count_));
  int status = 0;

  // stop() suffices: destroying the context destroys the coroutines, which closes their connections.
  asio::signal_set signals(context);
  if (kind_ != kind::draining_server) {
    signals.add(SIGINT);
    signals.add(SIGTERM);
  }
  signals.async_wait([&](boost::system::error_code error, int number) {
    if (error) return;
    if (kind_ == kind::client) status = 128 + number;
    context.stop();
  });

  const weft::fabric fabric(context.get_executor(), fabric_options_);
  asio::co_spawn(context, body(fabric), [&](std::exception_ptr failure) {
    if (failure) std::rethrow_exception(std::move(failure));
    signals.cancel();
  });
  run_on_threads(context, thread_count_);
  return status;
}

}  // namespace sample
