// The cost of an `rdm_endpoint`'s peers, when each connects and exchanges one message.

#pragma once

#include <weft/weft.hpp>

#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <list>

#include "support/check_syscall.hpp"
#include "support/resources.hpp"

namespace bench::rdm_peers {

namespace asio = boost::asio;

struct cost {
  double peer_count;  ///< Of all measured endpoints together.
  double seconds;
  double rss_bytes;  ///< The growth of their processes.
};

/// Up to 64 child processes that share a barrier, their ports and their measurements.
class process_group {
 public:
  explicit process_group(std::size_t count) : count_(count) {
    pthread_barrierattr_t attributes;
    ::pthread_barrierattr_init(&attributes);
    ::pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    ::pthread_barrier_init(&shared_->barrier, &attributes, static_cast<unsigned>(count));
  }
  process_group(const process_group&) = delete;
  ~process_group() { ::munmap(shared_, sizeof *shared_); }

  cost run(double peer_count, const std::function<void(std::size_t)>& function) const {
    std::vector<pid_t> children;
    while (children.size() < count_) {
      children.push_back(weft::test::check_syscall(::fork(), "fork"));
      if (children.back() != 0) continue;
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      function(children.size() - 1);
      ::_exit(0);
    }
    for (const pid_t child : children) {
      int status = 0;
      if (::waitpid(child, &status, 0) != child || status != 0) throw std::runtime_error("a peer's process has failed");
    }
    return {peer_count, shared_->seconds, static_cast<double>(shared_->rss_bytes)};
  }

  void synchronize() const { ::pthread_barrier_wait(&shared_->barrier); }
  [[nodiscard]] std::uint16_t& get_port(std::size_t index) const { return shared_->ports.at(index); }

  /// Runs a phase of every process, and measures it until the last has finished.
  void run_phase(asio::io_context& context, bool counts_memory) const {
    const std::size_t initial_bytes = weft::test::get_rss_bytes();
    const auto start_time = std::chrono::steady_clock::now();
    context.run();
    if (counts_memory) shared_->rss_bytes += weft::test::get_rss_bytes() - initial_bytes;
    synchronize();
    shared_->seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_time).count();
  }

 private:
  struct shared_state {
    pthread_barrier_t barrier;
    std::array<std::uint16_t, 64> ports;
    std::atomic<double> seconds;
    std::atomic<std::size_t> rss_bytes;
  };

  std::size_t count_;
  shared_state* shared_ =
      new (::mmap(nullptr, sizeof(shared_state), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))
          shared_state();
};

inline void exchange_message(weft::rdm_endpoint& endpoint, const weft::peer& destination) {
  static std::array<char, 64> buffer;
  const auto check = [](weft::error_code ec, const auto& /*result*/) {
    if (ec) throw boost::system::system_error(ec);
  };
  endpoint.async_send_to(asio::buffer(buffer), destination, 0, check);
  endpoint.async_receive_from(asio::buffer(buffer), weft::match::tag(0).from(destination), check);
}

/// Each process sends to every other at once.
inline cost measure_all_to_all(const weft::fabric_options& options, const std::string& host,
                               std::size_t process_count) {
  const process_group group(process_count);
  return group.run(static_cast<double>(process_count * (process_count - 1)), [&](std::size_t index) {
    asio::io_context context(1);
    weft::rdm_endpoint endpoint(weft::fabric(context.get_executor(), options), weft::address(host, 0));
    group.get_port(index) = endpoint.local_address().port();
    group.synchronize();
    for (std::size_t other = 0; other < process_count; ++other) {
      if (other != index) exchange_message(endpoint, endpoint.add_peer({host, group.get_port(other)}));
    }
    group.run_phase(context, true);
  });
}

/// One server answers `client_count` endpoints (a multiple of 4), which need the descriptors of several processes. Only
/// the server's memory counts.
inline cost measure_server(const weft::fabric_options& options, const std::string& host, std::size_t client_count) {
  constexpr std::size_t client_process_count = 4;
  const process_group group(1 + client_process_count);
  return group.run(static_cast<double>(client_count), [&](std::size_t index) {
    weft::test::raise_descriptor_limit(4 * client_count + 1024);
    asio::io_context context(1);
    const weft::fabric fabric(context.get_executor(), options);
    std::list<weft::rdm_endpoint> endpoints;
    while (endpoints.size() < (index == 0 ? 1 : client_count / client_process_count))
      endpoints.emplace_back(fabric, weft::address(host, 0));
    weft::rdm_endpoint& first = endpoints.front();
    group.get_port(index) = first.local_address().port();
    group.synchronize();
    std::array<char, 64> buffer{};
    std::size_t remaining_count = client_count;
    std::function<void(weft::error_code, weft::envelope)> on_request = [&](weft::error_code, weft::envelope request) {
      if (request.sender)
        first.async_send_to(asio::buffer(buffer), request.sender, 0, [](weft::error_code, std::size_t) {});
      if (remaining_count-- > 0) first.async_receive_from(asio::buffer(buffer), weft::match::any(), on_request);
    };
    if (index == 0) on_request({}, {});
    for (auto client = endpoints.begin(); index > 0 && client != endpoints.end(); ++client)
      exchange_message(*client, client->add_peer({host, group.get_port(0)}));
    group.run_phase(context, index == 0);
    ::_exit(0);  // Closing is not measured.
  });
}

}  // namespace bench::rdm_peers
