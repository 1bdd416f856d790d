#include "stress/faults/peer.hpp"

#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/steady_timer.hpp>

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <sstream>

#include "stress/faults/fault_injector.hpp"
#include "support/check_syscall.hpp"
#include "support/child_process_entry.hpp"
#include "support/provider.hpp"
#include "support/settings.hpp"

namespace weft::test::faults {
namespace {

using namespace std::chrono_literals;

const bool has_small_queues = use_small_rxm_queues();

int open_unix_socket(const std::string& path, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un name{.sun_family = AF_UNIX};
  path.copy(name.sun_path, sizeof name.sun_path - 1);
  const int fd = check_syscall(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "socket");
  check_syscall(attach(fd, reinterpret_cast<const sockaddr*>(&name), sizeof name), "bind or connect");
  return fd;
}

/// Calls a callback when a descriptor is readable. Does not take ownership of the descriptor.
class readability_watcher {
 public:
  readability_watcher(const asio::any_io_executor& executor, int fd) : descriptor_(executor, ::dup(fd)) {}

  void wait_readable(std::function<void()> callback) {
    descriptor_.async_wait(asio::posix::descriptor_base::wait_read,
                           [callback = std::move(callback)](error_code) { callback(); });
  }

 private:
  asio::posix::stream_descriptor descriptor_;
};

/// One object in the peer process. The pending wait on its control connection owns it.
class peer_task : public std::enable_shared_from_this<peer_task> {
 public:
  peer_task(const fabric& owner_fabric, const std::string& host, int fd)
      : control_(fd), control_watcher_(owner_fabric.get_executor(), fd), pause_timer_(owner_fabric.get_executor()) {
    int object_kind = 0;
    int action = 0;
    std::size_t size = 0;
    std::istringstream(control_.receive_line().value()) >> object_kind >> action >> size;
    kind_ = static_cast<object_type>(object_kind);
    action_ = static_cast<operation_type>(action);
    memory_ = std::make_shared<std::vector<char>>(2 * size, 'p');
    object_ = object_adapter::create(kind_, owner_fabric, host, 0s);
  }

  void begin() {
    control_.send_line(object_->listen().to_string());
    if (is_symmetric(kind_)) {
      offer_memory();
    } else if (action_ != operation_type::connect && action_ != operation_type::accept) {
      run(operation_type::accept, [](peer_task& self, error_code /*ec*/) { self.offer_memory(); });
    }
    wait_for_line();
  }

 private:
  [[nodiscard]] asio::mutable_buffer get_memory_half(std::size_t index) const {
    return {memory_->data() + index * memory_->size() / 2, memory_->size() / 2};
  }

  // The handler retains `memory_`, because a channel may still use it for a short time after a close.
  void run(operation_type operation, void (*callback)(peer_task&, error_code)) {
    const auto handler = [weak = weak_from_this(), memory = memory_, callback](error_code ec) {
      if (const auto self = weak.lock()) callback(*self, ec);
    };
    object_->start(operation, get_memory_half(0), {std::make_shared<std::function<void(error_code)>>(handler)});
  }

  void offer_memory() { control_.send_line(object_->expose(get_memory_half(1)).to_string()); }

  void wait_for_line() {
    control_watcher_.wait_readable([self = shared_from_this()] { self->on_line(); });
  }

  void on_line() {
    if (!control_.is_readable()) return wait_for_line();
    const auto text = control_.receive_line();
    if (!text) return;
    wait_for_line();
    if (std::exchange(is_running_action_, true)) return control_.send_line(*text);
    std::string peer_address;
    std::string target;
    std::istringstream(*text) >> peer_address >> target;
    object_->set_peer_address(address::parse(peer_address));
    object_->target = ticket::parse(target);
    run_action();
  }

  // Pauses between operations that have no flow control.
  void run_action() {
    run(action_, [](peer_task& self, error_code ec) {
      const bool is_unbounded =
          self.action_ == operation_type::connect || (self.action_ == operation_type::send && is_plain(self.kind_));
      if (!ec && !is_unbounded) return self.run_action();
      self.pause_timer_.expires_after(uses_verbs() ? 50ms : 5ms);
      self.pause_timer_.async_wait([weak = self.weak_from_this()](error_code /*ec*/) {
        if (const auto task = weak.lock()) task->run_action();
      });
    });
  }

  control_connection control_;
  readability_watcher control_watcher_;
  asio::steady_timer pause_timer_;
  object_type kind_;
  operation_type action_;
  std::shared_ptr<std::vector<char>> memory_;
  std::unique_ptr<object_adapter> object_;
  bool is_running_action_ = false;
};

[[noreturn]] void serve(int listen_fd, const std::string& host) noexcept {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  asio::io_context context;
  const fabric owner_fabric(context.get_executor(), {.provider = get_provider_option(), .busy_poll = 0us});
  readability_watcher listen_watcher(context.get_executor(), listen_fd);
  const std::function<void()> accept_next = [&] {
    if (const int fd = ::accept(listen_fd, nullptr, nullptr); fd >= 0)
      std::make_shared<peer_task>(owner_fabric, host, fd)->begin();
    listen_watcher.wait_readable(accept_next);
  };
  listen_watcher.wait_readable(accept_next);
  context.run();
  std::abort();
}

// Saves each child the initialization time. Not on verbs, where a forked child cannot use an open device.
void preinitialize_libfabric() {
  if (uses_verbs()) return;
  asio::io_context context;
  const fabric first(context.get_executor(), {.provider = get_provider_option()});
}

// psm3 finds the NICs of a network namespace in /sys.
void show_nics_to_psm3() {
  if (get_rail_provider() == "psm3") mount_private_sysfs();
}

// Forks one peer at a time, which is much faster than exec. Prints each pid, then "frozen" or "dead" as its state
// changes.
const child_process_entry process_spawner("fault-process-spawner", [](const child_process_entry::arguments& arguments) {
  const int listen_fd = open_unix_socket(arguments.at(0), ::bind);
  check_syscall(::listen(listen_fd, SOMAXCONN), "listen");
  ::fcntl(listen_fd, F_SETFL, O_NONBLOCK);
  fault_injector::bypass();
  show_nics_to_psm3();
  preinitialize_libfabric();
  for (int status = 0;;) {
    const pid_t child = check_syscall(::fork(), "fork");
    if (child == 0) serve(listen_fd, arguments.at(1));
    child_process_entry::print_line(std::to_string(child));
    while (::waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status))
      child_process_entry::print_line("frozen");
    if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL)
      throw std::runtime_error("the peer exited with wait status " + std::to_string(status));
    child_process_entry::print_line("dead");
  }
});

std::optional<dual_link_network> try_create_veth_links() {
  return dual_link_network::get_skip_reason().empty() && !uses_shared_memory()
             ? std::optional<dual_link_network>(std::in_place)
             : std::optional<dual_link_network>();
}

}  // namespace

control_connection::~control_connection() { ::close(fd_); }

void control_connection::send_line(const std::string& line) const {
  ::send(fd_, line.data(), line.size(), MSG_NOSIGNAL);
}

std::optional<std::string> control_connection::receive_line() const {
  std::array<char, 1024> text{};
  ssize_t size = 0;
  while ((size = ::recv(fd_, text.data(), text.size(), 0)) < 0 && errno == EINTR) {
  }
  if (size <= 0) return std::nullopt;
  return std::string(text.data(), static_cast<std::size_t>(size));
}

bool control_connection::is_readable() const {
  pollfd poll_request{.fd = fd_, .events = POLLIN};
  return ::poll(&poll_request, 1, 0) > 0;
}

remote_peer::remote_peer()
    : veth_links_(try_create_veth_links()),
      process_spawner_(veth_links_ ? veth_links_->start_server(process_spawner.make_command(
                                         {directory_.path("control-socket"), dual_link_network::get_server_host(0)}))
                                   : process_spawner.start({directory_.path("control-socket"), get_server_host()})),
      pid_(std::stoi(process_spawner_.read_line())) {
  show_nics_to_psm3();
}

std::string remote_peer::get_local_host() const {
  return veth_links_ ? dual_link_network::get_client_host(0) : get_server_host();
}

fabric_options remote_peer::get_local_options() const {
  return {.provider = get_provider_option(),
          .interfaces = veth_links_ ? dual_link_network::get_client_ports() : std::vector<std::string>(),
          .busy_poll = 0us};
}

std::unique_ptr<control_connection> remote_peer::create_peer_object(object_type object_kind, operation_type action,
                                                                    std::size_t size) const {
  auto line = std::make_unique<control_connection>(open_unix_socket(directory_.path("control-socket"), ::connect));
  line->send_line(std::to_string(static_cast<int>(object_kind)) + " " + std::to_string(static_cast<int>(action)) + " " +
                  std::to_string(size));
  return line;
}

void remote_peer::expect_spawner_status(const std::string& expected) {
  if (const std::string reported = process_spawner_.read_line(); reported != expected)
    throw std::runtime_error("peer state " + reported + " does not match expected " + expected);
}

void remote_peer::report_crash() {
  throw std::runtime_error("the peer exited unexpectedly: " + process_spawner_.wait().err);
}

void remote_peer::freeze() {
  if (std::exchange(is_frozen_, true)) return;
  ::kill(pid_, SIGSTOP);
  expect_spawner_status("frozen");
}

void remote_peer::thaw() {
  if (std::exchange(is_frozen_, false)) ::kill(pid_, SIGCONT);
}

void remote_peer::kill() {
  is_frozen_ = false;
  ::kill(pid_, SIGKILL);
  expect_spawner_status("dead");
  pid_ = std::stoi(process_spawner_.read_line());
}

void remote_peer::cut_link() {
  veth_links_.value().cut_link(0);
  is_cut_ = true;
}

void remote_peer::disconnect_host() {
  cut_link();
  veth_links_.value().flush_server_neighbour(0);
}

void remote_peer::restore_link() {
  if (std::exchange(is_cut_, false)) veth_links_->restore_link(0);
}

}  // namespace weft::test::faults
