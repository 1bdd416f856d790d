// The maximum lateness of a server's timer while many channels connect, idle and disconnect.

#include <weft/weft.hpp>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/deferred.hpp>
#include <boost/asio/steady_timer.hpp>

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <list>

#include "on_asio/environment.hpp"
#include "support/check_syscall.hpp"

namespace bench {
namespace {

using namespace std::chrono_literals;
using on_asio::environment;
using std::chrono::steady_clock;
namespace asio = boost::asio;

enum class disconnect_mode { killed, closing };

asio::awaitable<void> measure_timer_lateness(environment env) {
  asio::steady_timer timer(env.context);
  for (;;) {
    timer.expires_after(1ms);
    co_await timer.async_wait(asio::deferred);
    const std::chrono::duration<double> late = steady_clock::now() - timer.expiry();
    if (late > 20ms) env.run.result().seconds = std::max(env.run.result().seconds, late.count());
  }
}

asio::awaitable<void> serve_peer(weft::channel peer, std::shared_ptr<std::size_t> closed_count) {
  co_await peer.async_receive(asio::as_tuple(asio::deferred));
  ++*closed_count;
}

std::uint64_t count_open_connections(const weft::fabric& fabric) {
  std::uint64_t count = 0;
  for (const weft::port_stats& port : fabric.stats().ports) count += port.connections;
  return count;
}

asio::awaitable<void> serve_many_peers(environment env, std::size_t peer_count) {
  weft::channel_listener listener(*env.fabric, weft::address(env.run.options().host, 0));
  env.run.send_value(listener.local_address().port());
  env.spawn(measure_timer_lateness(env));
  const auto closed_count = std::make_shared<std::size_t>(0);
  for (std::size_t count = 0; count < peer_count; ++count)
    env.spawn(serve_peer(co_await listener.async_accept(), closed_count));
  if (*closed_count > 0) throw std::runtime_error("a channel closed before all were accepted");
  for (asio::steady_timer timer(env.context); count_open_connections(*env.fabric) > 0 || *closed_count < peer_count;) {
    timer.expires_after(200ms);
    co_await timer.async_wait(asio::deferred);
  }
  env.run.result().operations = 1;
  env.run.finish();
}

asio::awaitable<void> connect_channels(weft::fabric fabric, weft::address server, std::size_t peer_count,
                                       std::list<weft::channel>& channels) {
  while (channels.size() < peer_count) co_await channels.emplace_back(fabric).async_connect(server);
}

void run_many_peers(const weft::address& server, const std::string& provider, std::size_t peer_count,
                    disconnect_mode mode) {
  constexpr int concurrent_connects = 256;
  asio::io_context context(1);
  const weft::fabric fabric(context.get_executor(), {.provider = provider});
  std::list<weft::channel> channels;
  for (int count = 0; count < concurrent_connects; ++count) {
    asio::co_spawn(context, connect_channels(fabric, server, peer_count, channels),
                   [](const std::exception_ptr& failure) {
                     if (failure) std::rethrow_exception(failure);
                   });
  }
  context.run();
  asio::steady_timer idle_timer(context, 3s);  // Covers one heartbeat interval.
  idle_timer.async_wait([](boost::system::error_code /*ec*/) {});
  context.restart();
  context.run();
  if (mode == disconnect_mode::killed) ::raise(SIGKILL);
  channels.clear();
  context.restart();
  context.run();
}

implementation many_peers(const std::string& name, std::size_t peer_count, disconnect_mode mode) {
  const on_asio::entry_point server_entry = [peer_count](environment env) { return serve_many_peers(env, peer_count); };
  implementation result = on_asio::make_implementation({on_asio::transport::channel, name}, server_entry, server_entry);
  result.client = [=](session& run) {
    const weft::address server(run.options().host, static_cast<std::uint16_t>(run.receive_value()));
    const pid_t child = weft::test::check_syscall(::fork(), "fork");
    if (child == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      run_many_peers(server, run.options().provider, peer_count, mode);
      ::_exit(0);
    }
    ::waitpid(child, nullptr, 0);
    run.wait_until_finished();
  };
  return result;
}

const registration many_peers_timer({
    .name = "many-peers/timer",
    .title = "the maximum lateness of a 1 ms timer if above 20 ms, while channels connect, idle and disconnect",
    .reported_metric = max_stall_time(),
    .entries = {{many_peers("10,000, killed", 10'000, disconnect_mode::killed), at_most(50)},
                {many_peers("10,000, closing", 10'000, disconnect_mode::closing), at_most(50)}},
    .comparison_mode = comparison::none,
    .max_rounds = 3,
});

}  // namespace
}  // namespace bench
