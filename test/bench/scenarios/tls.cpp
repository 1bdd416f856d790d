// The cost of authentication and of encryption.

#include <boost/asio/ssl.hpp>

#include <cstdlib>

#include "on_asio/calls.hpp"
#include "on_asio/links.hpp"
#include "raw/rpc_peers.hpp"
#include "support/certificates.hpp"

namespace bench::secured {
namespace {

namespace asio = boost::asio;
using on_asio::configuration;
using on_asio::environment;
using on_asio::tls_mode;

// With the cipher suite that weft prefers.
asio::awaitable<void> transfer_on_ssl_stream(environment env, side local_side) {
  using link = on_asio::connected_link<on_asio::tcp_connections>;
  const bool is_server = local_side == side::accepting;
  asio::ssl::context context(asio::ssl::context::tlsv13);
  SSL_CTX_set_ciphersuites(context.native_handle(), "TLS_AES_128_GCM_SHA256");
  if (is_server) {
    const weft::test::certificate_authority authority;
    const weft::test::certificate_files files = authority.issue("server", "");
    context.use_certificate_chain_file(files.certificate);
    context.use_private_key_file(files.private_key, asio::ssl::context::pem);
  }
  const auto connection = co_await link::open(env, local_side);
  asio::ssl::stream<asio::ip::tcp::socket&> stream(connection->socket, context);
  co_await stream.async_handshake(is_server ? asio::ssl::stream_base::server : asio::ssl::stream_base::client,
                                  asio::deferred);
  const asio::mutable_buffer buffer = asio::buffer(connection->data);
  if (is_server) {
    for (;;) co_await asio::async_write(stream, buffer, link::transfer_all_unlimited, asio::deferred);
  }
  while (env.run.next_batch(1)) co_await asio::async_read(stream, buffer, link::transfer_all_unlimited, asio::deferred);
}

implementation make_ssl_stream_implementation() {
  configuration config = on_asio::asio_tcp_polled();
  config.name = "asio::ssl::stream, polled";
  return on_asio::make_implementation(
      config, [](environment env) { return transfer_on_ssl_stream(env, side::accepting); },
      [](environment env) { return transfer_on_ssl_stream(env, side::connecting); });
}

// The program reads its credentials from the environment.
implementation make_grpc_implementation() {
  const implementation plain = rpc_peers::grpc(64);
  const auto serve = [plain](session& run) {
    {
      const weft::test::certificate_authority authority;
      const weft::test::certificate_files files = authority.issue("server", "IP:" + run.options().host);
      ::setenv("WEFT_BENCH_CERTIFICATE", weft::test::read_file(files.certificate).c_str(), 1);
      ::setenv("WEFT_BENCH_PRIVATE_KEY", weft::test::read_file(files.private_key).c_str(), 1);
      run.send_text(weft::test::read_file(files.ca));
    }
    plain.server(run);
  };
  const auto measure = [plain](session& run) {
    ::setenv("WEFT_BENCH_CA", run.receive_text().c_str(), 1);
    plain.client(run);
  };
  return {"gRPC with TLS", serve, measure, plain.prepare};
}

configuration make_configuration(const char* name, tls_mode mode) {
  return {.transport_type = on_asio::transport::channel, .name = name, .tls = mode};
}

scenario make_cost_scenario(const std::string& name, const std::string& title, const metric& reported_metric,
                            implementation (*make_workload)(const configuration&), std::size_t size,
                            const target& bound) {
  return {.name = "tls/" + name,
          .title = title,
          .reported_metric = reported_metric,
          .entries = {{make_workload(make_configuration("authenticated", tls_mode::authenticate))},
                      {make_workload(make_configuration("no credentials", tls_mode::none)), bound},
                      {make_workload(make_configuration("encrypted", tls_mode::encrypt))}},
          .sizes = {size}};
}

const registration latency(make_cost_scenario("latency", "64-byte round trips", microseconds_per_operation(),
                                              on_asio::round_trips, small_size, at_most(1.03)));
const registration rate(make_cost_scenario("rate", "64-byte messages, each send awaited", thousands_per_second(),
                                           on_asio::messages, small_size, at_least(0.97)));
const registration bandwidth(make_cost_scenario("bandwidth", "1 MiB messages, each awaited", mebibytes_per_second(),
                                                on_asio::messages, mebibyte, at_least(0.97)));
const registration put_rate(make_cost_scenario("put", "1 MiB puts, each awaited", mebibytes_per_second(), on_asio::puts,
                                               mebibyte, at_least(0.97)));

const registration encrypted_bandwidth({
    .name = "tls/encrypted-bandwidth",
    .title = "encrypted 1 MiB messages, each awaited",
    .reported_metric = mebibytes_per_second(),
    .entries = {{on_asio::messages(make_configuration("weft", tls_mode::encrypt))},
                {make_ssl_stream_implementation(), at_least(1)}},
    .sizes = {mebibyte},
});

const registration encrypted_calls({
    .name = "tls/encrypted-calls",
    .title = "encrypted 64-byte calls, 64 outstanding",
    .reported_metric = thousands_per_second(),
    .entries = {{on_asio::small_calls(make_configuration("weft", tls_mode::encrypt), {.depth = 64})},
                {make_grpc_implementation(), at_least(10)}},
});

}  // namespace
}  // namespace bench::secured
