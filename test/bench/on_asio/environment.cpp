#include "on_asio/environment.hpp"

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/deferred.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/steady_timer.hpp>

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <exception>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "harness/statistics.hpp"
#include "on_asio/idle.hpp"

namespace bench::on_asio {
namespace {

// The file exists until the process exits.
std::string create_key_file() {
  const std::string digits(64, '7');
  const int file = ::memfd_create("key", MFD_CLOEXEC);
  if (::fchmod(file, S_IRUSR) != 0 || ::write(file, digits.data(), digits.size()) < 0)
    throw std::runtime_error("cannot create a key file");
  return "/proc/self/fd/" + std::to_string(file);
}

weft::fabric_options make_fabric_options(const configuration& config, const settings& options) {
  weft::fabric_options result{.provider = config.provider.empty() ? options.provider : config.provider};
  if (config.transport_type == transport::rdm_on_rxm) result.provider += ";ofi_rxm";
  if (config.transport_type == transport::rdm_on_shm) result.provider = "shm";
  if (config.use_shared_memory) result.provider.clear();
  if (config.sleeping) result.busy_poll = {};
  if (config.never_sleeps) result.busy_poll = std::chrono::hours(1);
  if (config.tls != tls_mode::none)
    result.tls = {.pre_shared_key_file = create_key_file(), .encrypt_data = config.tls == tls_mode::encrypt};
  return result;
}

asio::awaitable<void> measure_timer_lateness(environment env, series& lateness) {
  asio::steady_timer timer(env.context);
  for (;;) {
    timer.expires_after(std::chrono::milliseconds(1));
    co_await timer.async_wait(asio::deferred);
    const std::chrono::duration<double> late = std::chrono::steady_clock::now() - timer.expiry();
    if (env.run.is_measuring()) lateness.push_back(late.count());
  }
}

asio::awaitable<void> run_then_stop(environment env, entry_point entry) {
  co_await entry(env);
  env.context.stop();
}

void run_entry_point(session& run, const configuration& config, const entry_point& entry, double& seconds_late) {
  const bool on_weft = config.transport_type != transport::tcp_socket;
  series lateness;
  const bool needs_locking = on_weft || config.thread_count > 1;
  asio::io_context context(needs_locking ? static_cast<int>(config.thread_count) : BOOST_ASIO_CONCURRENCY_HINT_UNSAFE);
  std::optional<weft::fabric> fabric;
  if (on_weft) fabric.emplace(context.get_executor(), make_fabric_options(config, run.options()));
  const environment env{run, config, context, fabric};

  asio::posix::stream_descriptor finished(context, ::dup(run.finished_descriptor()));
  finished.async_wait(asio::posix::descriptor_base::wait_read, [&](boost::system::error_code) { context.stop(); });
  env.spawn(run_then_stop(env, entry));
  if (config.has_timer) env.spawn(measure_timer_lateness(env, lateness));
  while (config.polled && !context.stopped()) context.poll();
  std::vector<std::jthread> threads;
  while (threads.size() + 1 < config.thread_count) threads.emplace_back([&] { context.run(); });
  try {
    context.run();
  } catch (...) {
    context.stop();
    throw;
  }
  // A timer that never fired was late by the whole run.
  if (config.has_timer) seconds_late = lateness.empty() ? run.options().seconds : median(lateness);
}

asio::awaitable<void> run_both_sides(environment env, per_process<session&> sessions,
                                     per_process<const entry_point&> entries) {
  const idle_set idle = co_await open_idle_connections(env, side::accepting);
  const environment server{sessions.server, env.config, env.context, env.fabric};
  const environment client{sessions.client, env.config, env.context, env.fabric};
  // The client blocks until it receives the server's address, so the server starts first.
  env.spawn(entries.server(server));
  co_await asio::co_spawn(env.context, entries.client(client), asio::deferred);
}

// Blocks once the connections are open, so that it sends nothing that would be counted.
asio::awaitable<void> hold_remote_idle_connections(environment env) {
  const idle_set idle = co_await open_idle_connections(env, side::connecting);
  env.run.wait_until_finished();
}

}  // namespace

void environment::spawn(asio::awaitable<void> coroutine, const asio::any_io_executor& executor) const {
  asio::co_spawn(executor, std::move(coroutine), [&run = run](const std::exception_ptr& failure) {
    if (failure && !run.is_finished()) std::rethrow_exception(failure);
  });
}

implementation make_implementation(const configuration& config, const entry_point& server, const entry_point& client) {
  const auto as_server = [config](const entry_point& entry) {
    return [config, entry](session& run) { run_entry_point(run, config, entry, run.result().seconds_late.server); };
  };
  if (!config.one_thread) {
    return {config.name, as_server(server),
            [=](session& run) { run_entry_point(run, config, client, run.result().seconds_late.client); }};
  }
  const auto run_on_one_thread = [=](session& run) {
    const side_channel channel;
    session server_session = run.with_socket(channel.sockets.server);
    session client_session = run.with_socket(channel.sockets.client);
    const entry_point both_sides = [&](environment env) {
      return run_both_sides(env, {server_session, client_session}, {server, client});
    };
    run_entry_point(run, config, both_sides, run.result().seconds_late.client);
  };
  return {config.name, as_server(hold_remote_idle_connections), run_on_one_thread};
}

}  // namespace bench::on_asio
