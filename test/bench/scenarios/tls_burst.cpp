// How long a real client's connect takes while thousands of others stall or fail in their TLS handshakes.

#include <weft/weft.hpp>

#include <boost/asio/deferred.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>

#include <netinet/in.h>
#include <sys/socket.h>

#include <list>
#include <vector>

#include "on_asio/environment.hpp"
#include "support/certificates.hpp"

namespace bench::tls_burst {
namespace {

namespace asio = boost::asio;
using namespace std::chrono_literals;
using asio::ip::tcp;
using on_asio::environment;
using std::chrono::steady_clock;

// The test suite only checks that each scenario runs, with a very short duration.
std::size_t get_bad_client_count(const environment& env) { return env.run.options().seconds < 0.01 ? 100 : 2000; }

enum class credentials { wrong_key, right_key, other_root };

enum class behaviour {
  stalls,              // After its request, which is the same recording for all.
  stalls_after_fresh,  // After a request of its own.
  sends_client_hello,
};

struct workload {
  credentials bad_credentials;
  behaviour bad_behaviour;
  bool shares_host;  // Whether the bad clients have the real client's address.
};

struct burst_state {
  tcp::endpoint server;
  std::vector<std::string> requests{};
  std::string client_hello{};
  std::list<tcp::socket> sockets{};
  std::size_t answered_count = 0;
};

weft::fabric make_fabric(const environment& env, weft::tls_options tls) {
  return weft::fabric(env.context.get_executor(), {.provider = "tcp", .tls = std::move(tls)});
}

weft::fabric make_fabric(const environment& env, const weft::test::certificate_files& files) {
  return make_fabric(
      env, weft::tls_options{
               .certificate_file = files.certificate, .private_key_file = files.private_key, .ca_file = files.ca});
}

void update_maximum(double& max_seconds, steady_clock::time_point start) {
  max_seconds = std::max(max_seconds, std::chrono::duration<double>(steady_clock::now() - start).count());
}

asio::awaitable<void> measure_timer_lateness(environment env) {
  for (asio::steady_timer timer(env.context);;) {
    timer.expires_after(1ms);
    co_await timer.async_wait(asio::deferred);
    update_maximum(env.run.result().seconds_late.server, timer.expiry());
  }
}

asio::awaitable<void> accept_clients(environment env, workload load) {
  const weft::fabric fabric =
      load.bad_credentials == credentials::other_root
          ? make_fabric(env, weft::test::certificate_files{env.run.receive_text(), env.run.receive_text(),
                                                           env.run.receive_text()})
          : *env.fabric;
  weft::channel_listener listener(fabric, weft::address("127.0.0.1", 0));
  env.run.send_value(listener.local_address().port());
  env.spawn(measure_timer_lateness(env));
  for (;;) co_await listener.async_accept();
}

asio::awaitable<std::string> read_bytes(tcp::socket& socket) {
  std::string bytes(2048, '\0');
  bytes.resize(co_await socket.async_read_some(asio::buffer(bytes), asio::deferred));
  co_return bytes;
}

// The bad clients replay these bytes, so they cost much less than the server's work.
asio::awaitable<void> record_bad_clients(environment env, weft::fabric fabric, workload load, burst_state& burst) {
  tcp::acceptor relay(env.context, {asio::ip::address_v4::loopback(), 0});
  while (burst.requests.size() <
         (load.bad_behaviour == behaviour::stalls_after_fresh ? get_bad_client_count(env) : 1)) {
    weft::channel client(fabric);
    client.async_connect(weft::address(relay.local_endpoint()), asio::detached);
    tcp::socket downstream = co_await relay.async_accept(asio::deferred);
    burst.requests.push_back(co_await read_bytes(downstream));
    if (load.bad_behaviour != behaviour::sends_client_hello) continue;
    tcp::socket upstream(env.context);
    upstream.connect(burst.server);
    asio::write(upstream, asio::buffer(burst.requests.back()));
    const std::string acceptance = co_await read_bytes(upstream);
    asio::write(downstream, asio::buffer(acceptance));
    burst.client_hello = co_await read_bytes(downstream);
  }
}

asio::awaitable<void> run_bad_client(std::shared_ptr<burst_state> burst, tcp::socket* socket, workload load) {
  try {
    co_await read_bytes(*socket);
    if (load.bad_behaviour == behaviour::sends_client_hello) {
      asio::write(*socket, asio::buffer(burst->client_hello));
      co_await read_bytes(*socket);
    }
  } catch (const boost::system::system_error&) {
    // The handshake has timed out in the server's queue.
  }
  ++burst->answered_count;
}

asio::awaitable<void> start_bad_clients(environment env, std::shared_ptr<burst_state> burst, workload load) {
  while (burst->sockets.size() < get_bad_client_count(env)) {
    tcp::socket& socket = burst->sockets.emplace_back(env.context, tcp::v4());
    // A port search in `bind` gets slower with each socket, and the real client shares this core.
    const int is_enabled = 1;
    ::setsockopt(socket.native_handle(), IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &is_enabled, sizeof is_enabled);
    socket.bind({asio::ip::make_address(load.shares_host ? "127.0.0.1" : "127.0.0.2"), 0});
    socket.connect(burst->server);
    asio::write(socket, asio::buffer(burst->requests[burst->sockets.size() % burst->requests.size()]));
    env.spawn(run_bad_client(burst, &socket, load));
    if (burst->sockets.size() % 16 == 0) co_await asio::post(env.context, asio::deferred);
  }
}

asio::awaitable<void> measure_connects(environment env, workload load) {
  const weft::test::temporary_directory directory;
  const weft::test::certificate_authority authority;
  const weft::test::certificate_authority other_authority;
  weft::fabric fabric = *env.fabric;
  weft::fabric bad_fabric = fabric;
  if (load.bad_credentials == credentials::wrong_key) {
    bad_fabric =
        make_fabric(env, weft::tls_options{weft::test::write_private_file(directory, "key", std::string(64, 'b'))});
  } else if (load.bad_credentials == credentials::other_root) {
    const auto files = authority.issue("node", "IP:127.0.0.1");
    for (const std::string& path : {files.certificate, files.private_key, files.ca}) env.run.send_text(path);
    fabric = make_fabric(env, files);
    bad_fabric = make_fabric(env, other_authority.issue("node", ""));
  }
  const auto port = static_cast<std::uint16_t>(env.run.receive_value());
  const auto burst = std::make_shared<burst_state>(tcp::endpoint(asio::ip::address_v4::loopback(), port));
  co_await record_bad_clients(env, bad_fabric, load, *burst);
  env.spawn(start_bad_clients(env, burst, load));
  while (burst->answered_count < get_bad_client_count(env)) {
    weft::channel client(fabric);
    const auto start = steady_clock::now();
    co_await client.async_connect(weft::address(burst->server));
    update_maximum(env.run.result().seconds, start);
  }
  env.run.result().operations = 1;
  env.run.finish();
}

implementation make_burst(const char* name, workload load) {
  return on_asio::make_implementation(
      {.transport_type = on_asio::transport::channel,
       .name = name,
       .provider = "tcp",
       .tls = on_asio::tls_mode::encrypt},
      [load](environment env) { return accept_clients(env, load); },
      [load](environment env) { return measure_connects(env, load); });
}

using enum credentials;
using enum behaviour;

const registration burst_connects({
    .name = "tls/burst",
    .title = "the longest connect of a real client, while 2,000 bad clients connect at once",
    .reported_metric = {metric::kind::time,
                        max_stall_time().primary,
                        {{"ms late (server's timer)",
                          [](const measurement& run) { return run.seconds_late.server * 1e3; }}}},
    .entries = {{make_burst("stalled, other host", {wrong_key, stalls, false}), at_most(50)},
                {make_burst("wrong key, other host", {wrong_key, sends_client_hello, false}), at_most(50)},
                {make_burst("stalled, same host", {wrong_key, stalls, true}), at_most(50)},
                {make_burst("wrong key, same host", {wrong_key, sends_client_hello, true}), at_most(50)},
                {make_burst("other root, same host", {other_root, sends_client_hello, true}), at_most(50)},
                {make_burst("replayed, same host", {right_key, sends_client_hello, true}), at_most(50)},
                {make_burst("stalled with the key, other host", {right_key, stalls_after_fresh, false}), at_most(50)},
                {make_burst("stalled with the key, same host", {right_key, stalls_after_fresh, true}), at_most(50)}},
    .comparison_mode = comparison::none,
    .max_rounds = 3,
});

}  // namespace
}  // namespace bench::tls_burst
