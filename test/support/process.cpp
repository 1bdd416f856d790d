#include "support/process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "support/check_syscall.hpp"

namespace weft::test {
namespace {

using std::chrono::steady_clock;

std::array<int, 2> make_pipe() {
  std::array<int, 2> fds{};
  check_syscall(::pipe2(fds.data(), O_CLOEXEC), "pipe2");
  return fds;
}

[[noreturn]] void exec_child(char* const* arguments, int out, int err) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  ::dup2(out, STDOUT_FILENO);
  ::dup2(err, STDERR_FILENO);
  ::closefrom(STDERR_FILENO + 1);  // Providers do not set FD_CLOEXEC, and a copy would keep a connection open.
  ::execvp(arguments[0], arguments);
  std::perror(arguments[0]);
  ::_exit(127);
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const process_result& result) {
  return stream << "status " << result.status << "\nstdout: " << result.out << "\nstderr: " << result.err;
}

process::process(const std::vector<std::string>& command) : name_(command.at(0)) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& argument : command) arguments.push_back(const_cast<char*>(argument.c_str()));
  arguments.push_back(nullptr);

  const auto out = make_pipe();
  const auto err = make_pipe();
  id_ = check_syscall(::fork(), "fork");
  if (id_ == 0) exec_child(arguments.data(), out[1], err[1]);
  ::close(out[1]);
  ::close(err[1]);
  out_.fd = out[0];
  err_.fd = err[0];
}

process::~process() {
  if (id_ > 0) {
    ::kill(id_, SIGKILL);
    ::waitpid(id_, nullptr, 0);
  }
  for (int fd : {out_.fd, err_.fd}) {
    if (fd >= 0) ::close(fd);
  }
}

void process::signal(int signal_number) const {
  if (id_ <= 0) fail("has already been waited for");
  check_syscall(::kill(id_, signal_number), "kill");
}

void process::suspend() const {
  signal(SIGSTOP);
  siginfo_t state{};
  check_syscall(::waitid(P_PID, static_cast<id_t>(id_), &state, WSTOPPED | WEXITED | WNOWAIT), "waitid");
  if (state.si_code != CLD_STOPPED) fail("exited instead of stopping on SIGSTOP");
}

void process::resume() const { signal(SIGCONT); }

process_result process::kill() {
  signal(SIGKILL);
  return wait();
}

process_result process::wait() {
  if (id_ <= 0) fail("has already been waited for");
  const time_point deadline = steady_clock::now() + default_timeout;
  while (out_.fd >= 0 || err_.fd >= 0) read_some(deadline);
  int status = 0;
  check_syscall(::waitpid(std::exchange(id_, -1), &status, 0), "waitpid");
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), std::move(out_.text), std::move(err_.text)};
}

std::string process::read_line_from(capture& stream) {
  const time_point deadline = steady_clock::now() + default_timeout;
  for (;;) {
    if (const std::size_t end = stream.text.find('\n'); end != std::string::npos) {
      std::string line = stream.text.substr(0, end);
      stream.text.erase(0, end + 1);
      return line;
    }
    if (stream.fd < 0) fail("closed its output before printing a complete line");
    read_some(deadline);
  }
}

// Reads both pipes, so that the child never blocks on a full one.
void process::read_some(time_point deadline) {
  const std::array streams{&out_, &err_};
  std::array<pollfd, 2> fds{{{out_.fd, POLLIN, 0}, {err_.fd, POLLIN, 0}}};
  const auto remaining_ms = std::chrono::ceil<std::chrono::milliseconds>(deadline - steady_clock::now()).count();
  if (remaining_ms <= 0 || ::poll(fds.data(), fds.size(), static_cast<int>(remaining_ms)) == 0)
    fail("timed out after " + std::to_string(default_timeout.count()) + " s");
  for (std::size_t i = 0; i < fds.size(); ++i) {
    if (fds[i].revents == 0) continue;
    std::array<char, 4096> chunk{};
    const ssize_t size = ::read(fds[i].fd, chunk.data(), chunk.size());
    if (size > 0) {
      streams[i]->text.append(chunk.data(), static_cast<std::size_t>(size));
    } else {
      ::close(std::exchange(streams[i]->fd, -1));
    }
  }
}

void process::fail(const std::string& reason) const {
  throw std::runtime_error(name_ + " " + reason + "\nstdout: " + out_.text + "\nstderr: " + err_.text);
}

}  // namespace weft::test
