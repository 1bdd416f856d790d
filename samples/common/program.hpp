#pragma once

#include <weft/fabric.hpp>

#include <boost/asio/awaitable.hpp>

#include <functional>
#include <string>

#include "common/command_line.hpp"

namespace sample {

/// Common code of the samples: shared options, an event loop that SIGINT and SIGTERM stop, and one-line error reports
/// on stderr.
///
/// Exit status: 0 for success, 1 for an error, 2 for a usage error.
class program {
 public:
  enum class kind {
    server,           ///< SIGINT or SIGTERM is its normal termination, with status 0.
    draining_server,  ///< Handles the signals itself, to complete in-flight work.
    client,           ///< A signal makes it exit with 128 plus the signal number.
  };
  using main_coroutine = std::function<boost::asio::awaitable<void>(weft::fabric)>;

  program(kind program_kind, const std::string& name, const std::string& description);

  /// For a program whose kind depends on its command line.
  void set_kind(kind program_kind) { kind_ = program_kind; }

  /// For adding the sample's own options.
  command& get_command_line() { return command_line_; }

  /// For the options that the command line does not set.
  weft::fabric_options& get_fabric_options() { return fabric_options_; }

  /// Adds `--threads`, for a program whose coroutines are thread-safe.
  void add_threads_option(unsigned default_count);

  /// Parses the command line, opens the fabric and runs `body`. Returns the exit status.
  int run(int argc, char** argv, const main_coroutine& body);

 private:
  int run_loop(const main_coroutine& body);

  kind kind_;
  unsigned thread_count_ = 1;
  command_line command_line_;
  weft::fabric_options fabric_options_;
};

}  // namespace sample
