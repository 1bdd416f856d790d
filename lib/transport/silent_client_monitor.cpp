#include "transport/silent_client_monitor.hpp"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>

#include "base/format.hpp"
#include "ofi/quirks/provider_sockets.hpp"
#include "ofi/quirks/tcp_socket_info.hpp"

namespace weft::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t request_header_size = 32;  // In bytes. The provider validates a client that has sent this many.
constexpr int min_free_descriptors = 64;
constexpr clock::duration exhaustion_timeout = 100ms;
constexpr clock::duration min_scan_interval = 20ms;
constexpr clock::duration check_interval = 1s;
constexpr std::size_t max_disconnects_per_scan = 512;

int get_descriptor_limit() noexcept {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int>(std::min<rlim_t>(limit.rlim_cur, INT32_MAX));
}

bool is_open(int fd) noexcept { return ::fcntl(fd, F_GETFD) >= 0; }

// The kernel allocates the lowest free descriptor, so search from the top.
bool has_free_descriptors(int required) noexcept {
  for (int fd = get_descriptor_limit(); required > 0 && fd-- > 0;) required -= is_open(fd) ? 0 : 1;
  return required == 0;
}

}  // namespace

silent_client_monitor::silent_client_monitor(engine& owner, wait_source& queue,
                                             const ofi::socket_address& listen_address, reporter report)
    : queue_(queue),
      address_(listen_address),
      report_(std::move(report)),
      scan_timer_(owner, [this] { disconnect_silent_clients(); }),
      check_timer_(owner, [this] { check_backlog(); }) {
  for (const int socket : list_sockets()) {
    if (ofi::get_tcp_socket_info(socket).value_or(ofi::tcp_socket_info()).is_listening) listener_ = socket;
  }
  if (listener_ < 0) return;
  // Accepted sockets inherit this option. The provider would block on a partial request, whereas a real client sends
  // its request in one write. On Linux, a negative timeout means non-blocking.
  constexpr timeval no_wait{.tv_sec = -1};
  ::setsockopt(listener_, SOL_SOCKET, SO_RCVTIMEO, &no_wait, sizeof no_wait);
  queue_.set_background_work(this);
}

std::vector<int> silent_client_monitor::list_sockets() {
  reserved_descriptor_ = {};
  std::vector<int> sockets = ofi::list_epoll_sockets(queue_.get_descriptor());
  reserved_descriptor_ = descriptor(::open("/dev/null", O_RDONLY | O_CLOEXEC));
  std::erase_if(sockets, [&](int socket) {
    const auto local = ofi::get_socket_address(socket, ::getsockname);
    return !local || local->port() != address_.port() || !(address_.is_wildcard() || address_.is_same_network(*local));
  });
  return sockets;
}

bool silent_client_monitor::has_pending_work() {
  const bool has_backlog = ofi::get_tcp_socket_info(listener_).value_or(ofi::tcp_socket_info()).backlog > 0;
  const bool cannot_accept = has_backlog && !descriptor(::fcntl(listener_, F_DUPFD_CLOEXEC, 0));
  const bool may_be_exhausted = cannot_accept || is_open(get_descriptor_limit() - min_free_descriptors);
  schedule_scan(clock::now() + (may_be_exhausted ? min_scan_interval : clock::duration(handshake_timeout)));
  return has_backlog && !cannot_accept;
}

void silent_client_monitor::on_busy() {
  if (!check_timer_.is_set()) check_timer_.expire_after(check_interval);
}

void silent_client_monitor::check_backlog() {
  if (has_pending_work()) queue_.wake();
  if (queue_.is_linked()) on_busy();
}

void silent_client_monitor::schedule_scan(clock::time_point deadline) {
  if (scan_timer_.is_set() && next_scan_time_ <= deadline) return;
  next_scan_time_ = deadline;
  scan_timer_.expire_at(deadline);
}

void silent_client_monitor::disconnect_silent_clients() {
  std::vector<std::pair<clock::duration, int>> silent;
  for (const int socket : list_sockets()) {
    const auto info = ofi::get_tcp_socket_info(socket);
    if (info && !info->is_listening && info->bytes_received < request_header_size)
      silent.emplace_back(info->time_since_last_data, socket);
  }
  if (silent.empty()) return;
  std::ranges::sort(silent, std::greater());

  // The more recent half may be real clients that are about to send.
  const bool is_exhausted = !has_free_descriptors(min_free_descriptors);
  const clock::duration timeout = is_exhausted ? exhaustion_timeout : clock::duration(handshake_timeout);
  const std::size_t max_count =
      std::min(is_exhausted ? (silent.size() + 1) / 2 : silent.size(), max_disconnects_per_scan);
  // Freeing only a few descriptors could admit a client and leave none for the rest of its connection.
  if (is_exhausted && silent[max_count - 1].first < timeout)
    return schedule_scan(clock::now() + timeout - silent[max_count - 1].first);
  std::size_t count = 0;
  for (; count < max_count && silent[count].first >= timeout; ++count) ofi::shut_down_socket(silent[count].second);
  if (count < silent.size()) {
    const clock::duration min_delay = is_exhausted || count == max_count ? min_scan_interval : clock::duration(1s);
    schedule_scan(clock::now() + std::max(timeout - silent[count].first, min_delay));
  }
  if (count == 0) return;
  queue_.wake();
  report_(count,
          format_text("disconnected {} client{} that sent no request within {} ms{}", count, count == 1 ? "" : "s",
                      timeout / 1ms, is_exhausted ? ", since descriptors are nearly exhausted" : ""));
}

}  // namespace weft::detail
