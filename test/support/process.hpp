#pragma once

#include <sys/types.h>

#include <chrono>
#include <ostream>
#include <string>
#include <vector>

namespace weft::test {

/// The exit status of a process, and its unread output.
struct process_result {
  int status = 0;  ///< The exit status, or minus the signal that killed it.
  std::string out;
  std::string err;
};

std::ostream& operator<<(std::ostream& stream, const process_result& result);

/// A child process with captured output. It is killed when this object is destroyed or the test program exits.
///
/// Every wait throws `std::runtime_error` after `default_timeout`, so that the test fails instead of hanging.
class process {
 public:
  static constexpr std::chrono::seconds default_timeout{60};

  /// `command[0]` is a path, or a name to look up in PATH. The child's stdin is empty.
  explicit process(const std::vector<std::string>& command);
  process(const process&) = delete;
  process& operator=(const process&) = delete;
  ~process();

  pid_t id() const { return id_; }

  /// The next line of stdout or stderr, without its newline. Throws if the stream ends first.
  std::string read_line() { return read_line_from(out_); }
  std::string read_error_line() { return read_line_from(err_); }

  void signal(int signal_number) const;

  /// Sends SIGSTOP and waits until the process is stopped. Its connections stay open.
  void suspend() const;
  void resume() const;

  /// Sends SIGKILL and waits for the process to exit.
  process_result kill();

  /// Waits for the process to exit.
  process_result wait();

 private:
  using time_point = std::chrono::steady_clock::time_point;
  struct capture {
    int fd = -1;
    std::string text;
  };

  std::string read_line_from(capture& stream);
  void read_some(time_point deadline);
  [[noreturn]] void fail(const std::string& reason) const;

  std::string name_;
  pid_t id_ = -1;
  capture out_;
  capture err_;
};

}  // namespace weft::test
