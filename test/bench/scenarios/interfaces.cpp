// Each feature through each interface, at sizes and depths that the library was not tuned to. Each row is compared with
// another library if one does the same work, and otherwise with weft's plain form.

#include "on_asio/interfaces.hpp"

#include "harness/callgrind.hpp"
#include "http/requests.hpp"
#include "raw/loops.hpp"
#include "raw/ucx.hpp"

namespace bench::interfaces {
namespace {

using on_asio::call_options;
using on_asio::transport;
using on_asio::workload;

constexpr std::size_t untuned_depth = 7;
constexpr call_options pipelined{.depth = untuned_depth};

scenario make_wide_scenario(const std::string& name, const std::string& title, std::vector<entry> entries) {
  return {.name = "wide/" + name,
          .title = title,
          .reported_metric = thousands_per_second(),
          .entries = std::move(entries),
          .comparison_mode = comparison::with_reference,
          .sizes = {100, 3000, 700 * kibibyte}};
}

/// Builds the scenarios of shared memory or of the provider under test.
struct scenario_builder {
  [[nodiscard]] entry make_row(transport type, std::string name, workload work, call_options options,
                               std::string reference = {}) const {
    const on_asio::configuration config{
        .transport_type = type, .name = std::move(name), .use_shared_memory = use_shared_memory};
    return {.subject = on_asio::use_interface(config, work, options), .reference = std::move(reference)};
  }

  [[nodiscard]] scenario make_scenario(const std::string& name, const std::string& title,
                                       std::vector<entry> entries) const {
    return make_wide_scenario((use_shared_memory ? "local-" : "network-") + name, title, std::move(entries));
  }

  [[nodiscard]] scenario make_message_scenario(workload work) const {
    const bool is_unidirectional = work == workload::unidirectional;
    const auto make_ucx = is_unidirectional ? ucx::messages : ucx::round_trips;
    const implementation peer = use_shared_memory   ? make_ucx(ucx::release::newest, ucx::transport::shared_memory)
                                : is_unidirectional ? raw::messages()
                                                    : raw::round_trips();
    std::vector<entry> rows{{peer}};
    const auto add_row = [&](transport type, std::string name, call_options options, std::string reference) {
      if (is_unidirectional) options.depth = untuned_depth;
      rows.push_back(make_row(type, std::move(name), work, options, std::move(reference)));
    };
    const auto add_forms = [&](transport type, const std::string& name, const std::string& reference) {
      add_row(type, name, {}, reference);
      add_row(type, name + ", callbacks", {.uses_callbacks = true}, name);
      add_row(type, name + ", strand", {.uses_strand = true}, name);
      add_row(type, name + ", with_timeout", {.has_timeout = true}, name);
    };
    add_forms(transport::channel, "channel", peer.name);
    add_row(transport::channel, "channel, into a message", {.receives_message = true}, "channel");
    if (!use_shared_memory) add_forms(transport::msg_endpoint, "msg_endpoint", peer.name);
    add_forms(transport::stream, "stream", use_shared_memory ? "channel" : "Asio TCP");
    if (!use_shared_memory) {
      add_row(transport::tcp_socket, "Asio TCP", {}, {});
      add_row(transport::tcp_socket, "Asio TCP, strand", {.uses_strand = true}, "Asio TCP");
    }
    return is_unidirectional ? make_scenario("one-way", "messages in one direction, 7 outstanding", rows)
                             : make_scenario("round-trip", "a message and its echo", rows);
  }

  [[nodiscard]] scenario make_access_scenario() const {
    const auto make_peer = [&](std::string name, auto make_ucx, auto make_raw) {
      implementation peer =
          use_shared_memory ? make_ucx(ucx::release::newest, ucx::transport::shared_memory) : make_raw();
      peer.name = std::move(name);
      return entry{peer};
    };
    const std::string peer = use_shared_memory ? "UCX " : "libfabric ";
    return make_scenario("access", "remote access on a channel, 7 outstanding, with extents of 700 bytes",
                         {make_peer(peer + "put", ucx::puts, raw::puts),
                          make_row(transport::channel, "put", workload::put, pipelined, peer + "put"),
                          make_row(transport::channel, "put, extents", workload::put_extents, pipelined, "put"),
                          make_peer(peer + "get", ucx::gets, raw::gets),
                          make_row(transport::channel, "get", workload::get, pipelined, peer + "get"),
                          make_row(transport::channel, "get, extents", workload::get_extents, pipelined, "get")});
  }

  [[nodiscard]] scenario make_atomic_scenario() const {
    scenario result = make_scenario(
        "atomic", "operations on one word, each awaited or 7 outstanding",
        {make_row(transport::channel, "message round trip", workload::round_trips, {}),
         make_row(transport::channel, "fetch_add, awaited", workload::fetch_add, {}, "message round trip"),
         make_row(transport::channel, "get, awaited", workload::get, {}, "message round trip"),
         make_row(transport::channel, "fetch_add", workload::fetch_add, pipelined, "fetch_add, awaited")});
    result.sizes = {sizeof(std::uint64_t)};
    return result;
  }

  bool use_shared_memory;
};

constexpr scenario_builder local{true};
constexpr scenario_builder network{false};

const registration local_round_trips(local.make_message_scenario(workload::round_trips));
const registration local_unidirectional(local.make_message_scenario(workload::unidirectional));
const registration local_access(local.make_access_scenario());
const registration local_atomics(local.make_atomic_scenario());
const registration network_round_trips(network.make_message_scenario(workload::round_trips));
const registration network_unidirectional(network.make_message_scenario(workload::unidirectional));
const registration network_access(network.make_access_scenario());
const registration network_atomics(network.make_atomic_scenario());

implementation count_round_trips(transport type, std::string name, call_options options) {
  const on_asio::configuration config{
      .transport_type = type, .name = std::move(name), .use_shared_memory = true, .one_thread = true};
  return callgrind::with_instruction_count(on_asio::use_interface(config, workload::round_trips, options));
}

const registration timeout_instructions({
    .name = "instructions/with-timeout",
    .title = "for each round trip of 64 bytes on shared memory",
    .reported_metric = instructions_excluding_provider(),
    .entries = {{count_round_trips(transport::channel, "plain", {})},
                {count_round_trips(transport::channel, "with_timeout", {.has_timeout = true}), at_most(1.5)}},
    .comparison_mode = comparison::growth,
});

entry make_beast_row(std::string name, bool use_shared_memory) {
  const on_asio::configuration config{
      .transport_type = transport::stream, .name = std::move(name), .use_shared_memory = use_shared_memory};
  return {.subject = on_asio::http_requests(config, 1), .reference = "Asio TCP"};
}

const registration http(make_wide_scenario("http", "responses of a Beast server, on one connection",
                                           {{on_asio::http_requests(on_asio::asio_tcp(), 1)},
                                            make_beast_row("beast_stream", false),
                                            make_beast_row("beast_stream, shared memory", true)}));

}  // namespace
}  // namespace bench::interfaces
