#include "stress/soak/node.hpp"

#include <malloc.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <format>
#include <iostream>
#include <list>

#include "stress/soak/calls.hpp"
#include "stress/soak/exchange.hpp"
#include "stress/soak/publications.hpp"
#include "support/resources.hpp"
#include "support/settings.hpp"

namespace weft::test::soak {
namespace {

using namespace std::chrono_literals;

const bool has_small_queues = use_small_rxm_queues();

// Under emulation, more clients would starve a peer until it times out.
const int client_count = uses_verbs() ? 1 : 6;
const std::chrono::microseconds mean_pause = uses_verbs() ? 400ms : 60ms;
const int idle_channel_count = uses_verbs() ? 2 : 200;
constexpr std::uint64_t reliable_tag_bit = 1;

/// The line indexes in a contact file.
enum service : std::size_t { msg_service, channel_service, stream_service, rpc_service, pubsub_service, rdm_service };

awaitable<void> pause_for(std::chrono::microseconds duration) {
  asio::steady_timer timer(co_await asio::this_coro::executor, duration);
  co_await timer.async_wait(asio::deferred);
}

class soak_node {
 public:
  soak_node(fabric owner_fabric, const child_process_entry::arguments& arguments)
      : fabric_(std::move(owner_fabric)),
        directory_(arguments.at(0)),
        generator_(std::stoull(arguments.at(1))),
        name_(arguments.at(2)) {
    write_contact_file(directory_ / name_, {msg_listener_.local_address(), channel_listener_.local_address(),
                                            stream_listener_.local_address(), rpc_server_.local_address(),
                                            publisher_.local_address(), rdm_endpoint_.local_address()});
    spawn(accept_all(msg_listener_));
    spawn(accept_all(channel_listener_));
    spawn(accept_all(stream_listener_));
    rpc_server_.handle(exchange, std::bind_front(&soak_node::serve_call, this));
    spawn(rpc_server_.async_run(asio::use_awaitable));
    spawn(run_rdm_receive_loop());
    spawn(publish_continuously(fabric_, publisher_, mean_pause / 8));
    spawn(run_control_loop());
  }

 private:
  void spawn(awaitable<void> work) const {
    asio::co_spawn(fabric_.get_executor(), std::move(work), [](const std::exception_ptr& failure) {
      if (failure) std::rethrow_exception(failure);
    });
  }

  [[nodiscard]] bool is_kill_target() const { return name_ == "target"; }
  [[nodiscard]] std::string get_partner_name() const { return name_ == "left" ? "right" : "left"; }

  /// Returns whether `work` succeeded within `timeout`. Rethrows its error if `must_succeed` is set.
  awaitable<bool> try_run(awaitable<void> work, const std::uint64_t& must_succeed, std::chrono::microseconds timeout) {
    ++active_count_;
    bool succeeded = true;
    try {
      co_await asio::co_spawn(fabric_.get_executor(), std::move(work), with_timeout(fabric_.get_executor(), timeout));
    } catch (const boost::system::system_error&) {
      if (must_succeed != 0) throw;
      ++counters_.interruptions;
      succeeded = false;
    }
    --active_count_;
    co_return succeeded;
  }

  template <class Listener>
  awaitable<void> accept_all(Listener& listener) {
    for (;; ++counters_.connections) spawn(serve_connection(co_await listener.async_accept()));
  }

  template <class Socket>
  awaitable<void> serve_connection(Socket peer) {
    exchange_header header;
    const bool succeeded =
        co_await try_run(run_server(std::move(peer), header), header.must_succeed, process::default_timeout / 2);
    if (succeeded && header.must_succeed != 0) ++counters_.calls_served;
  }

  awaitable<std::vector<std::string>> serve_call(rpc::call& call, exchange_request request) {
    try {
      co_await serve_rpc(call, request);
    } catch (const corruption_error&) {
      // The server would only report it to the client, which may be the kill target.
      asio::post(fabric_.get_executor(), [fault = std::current_exception()] { std::rethrow_exception(fault); });
      throw;
    }
    counters_.calls_served += request.header.must_succeed;
    co_return std::move(request.messages);
  }

  awaitable<void> run_client_loop() {
    for (++active_count_; !stopping_;) {
      const bool to_partner = generator_.next_below(4) > 0;
      const std::string other = to_partner ? get_partner_name() : is_kill_target() ? "right" : "target";
      const exchange_header header{generator_.next_value(),
                                   to_partner && !is_kill_target() && generator_.next_below(4) > 0 ? 1U : 0U};
      const auto timeout =
          header.must_succeed != 0 ? process::default_timeout / 2 : 1us * (2'000'000 >> generator_.next_below(16));
      const auto kind = static_cast<service>(generator_.next_below(rdm_service));
      const address server_address = read_contact_file(directory_ / other).at(kind);
      const auto start =
          std::array{run_client<msg_endpoint>, run_client<channel>, run_client<stream>, call_by_rpc, check_publications}
              .at(kind);
      if (co_await try_run(start(kind == msg_service ? msg_fabric_ : fabric_, server_address, header),
                           header.must_succeed, timeout))
        (kind == pubsub_service ? counters_.subscriptions : counters_.calls) += header.must_succeed;
      co_await pause_for(mean_pause * generator_.next_below(100) / 50);
    }
    --active_count_;
  }

  // The kill target holds these when it is killed: idle channels, and TCP sockets that send no handshake.
  awaitable<void> open_idle_connections() {
    const address server_address = read_contact_file(directory_ / "left").at(channel_service);
    for (int count = 0; count < idle_channel_count; ++count) {
      co_await idle_channels_.emplace_back(fabric_).async_connect(server_address, asio::as_tuple(asio::deferred));
      if (uses_verbs()) continue;
      asio::ip::tcp::socket& raw_socket = raw_sockets_.emplace_back(fabric_.get_executor());
      co_await raw_socket.async_connect({asio::ip::make_address(server_address.host()), server_address.port()},
                                        asio::deferred);
      if (count % 2 == 0) raw_socket.close();
    }
  }

  // A message's tag is its seed. Tags from the partner are odd and increase.
  awaitable<void> send_rdm_message(peer destination, std::uint64_t tag) {
    const std::string text = traffic_generator(tag).make_message();
    co_await rdm_endpoint_.async_send_to(asio::buffer(text), destination, tag);
    co_await rdm_endpoint_.async_flush(destination);
  }

  awaitable<void> run_rdm_send_loop() {
    const peer partner_peer =
        rdm_endpoint_.add_peer(read_contact_file(directory_ / get_partner_name()).at(rdm_service));
    for (++active_count_; !stopping_;) {
      const std::uint64_t must_succeed = is_kill_target() ? 0 : 1;
      const std::uint64_t tag =
          must_succeed != 0 ? counters_.rdm_messages_sent++ << 1U | reliable_tag_bit : generator_.next_value() << 1U;
      co_await try_run(send_rdm_message(partner_peer, tag), must_succeed, process::default_timeout / 2);
      co_await pause_for(mean_pause / 4);
    }
    --active_count_;
  }

  awaitable<void> run_rdm_receive_loop() {
    for (std::string buffer(traffic_generator::get_max_message_size(), '\0');;) {
      const auto [ec, received] =
          co_await rdm_endpoint_.async_receive_from(asio::buffer(buffer), match::any(), asio::as_tuple(asio::deferred));
      // The kill target may die during a rendezvous. The counters detect the loss of any other message.
      if (ec == asio::error::connection_reset) continue;
      if (ec) throw boost::system::system_error(ec);
      expect_same(std::string_view(buffer).substr(0, received.size), traffic_generator(received.tag).make_message(),
                  "RDM message");
      if ((received.tag & reliable_tag_bit) != 0 && received.tag >> 1U != counters_.rdm_messages_received++) {
        throw corruption_error(std::format("RDM message sequence {} does not match expected {}", received.tag >> 1U,
                                           counters_.rdm_messages_received - 1));
      }
    }
  }

  awaitable<void> wait_until(std::function<bool()> condition, std::string description) {
    for (const auto deadline = std::chrono::steady_clock::now() + process::default_timeout * 3 / 4; !condition();) {
      if (std::chrono::steady_clock::now() > deadline)
        throw std::runtime_error(name_ + " timed out waiting for " + description);
      co_await pause_for(10ms);
    }
  }

  static std::uint64_t count_connections(const fabric& source) {
    std::uint64_t connections = 0;
    for (const port_stats& port : source.stats().ports) connections += port.connections;
    return connections;
  }

  // Idle: only `rdm_endpoint_` remains, with the partner as its only peer.
  [[nodiscard]] bool is_idle() const {
    const bool has_other_connections =
        count_connections(fabric_) > 1 || (uses_rdm_rails() && count_connections(msg_fabric_) > 0);
    return active_count_ == 0 && !has_other_connections && rdm_endpoint_.peer_count() == 1;
  }

  void print_counters() {
    counters_.heap_bytes = get_heap_bytes();
    counters_.descriptors = count_open_descriptors();
    counters_.rss_bytes = get_rss_bytes();
    ::malloc_trim(0);
    counters_.trimmed_bytes = get_rss_bytes();
    counters_.for_each([](std::uint64_t count) { std::cout << count << ' '; });
    child_process_entry::print_line("");
  }

  awaitable<void> run_control_loop() {
    asio::signal_set signals(fabric_.get_executor(), SIGUSR1);
    child_process_entry::print_line("ready");
    for (const char* other : {"left", "right", "target"}) {
      co_await async_wait_for_contact_file(fabric_.get_executor(), directory_ / other);
    }
    for (;;) {
      stopping_ = false;
      for (int count = 0; count < (is_kill_target() ? 1 : client_count); ++count) spawn(run_client_loop());
      spawn(run_rdm_send_loop());
      if (is_kill_target()) spawn(open_idle_connections());
      co_await signals.async_wait(asio::deferred);
      stopping_ = true;
      co_await wait_until([this] { return active_count_ == 0; }, "its operations to complete");
      child_process_entry::print_line("stopped");
      co_await signals.async_wait(asio::deferred);
      co_await wait_until([this] { return is_idle(); }, "its connections and peers to be released");
      print_counters();
      co_await signals.async_wait(asio::deferred);
      child_process_entry::print_line("ready");
    }
  }

  fabric fabric_;
  std::filesystem::path directory_;
  traffic_generator generator_;
  std::string name_;
  // Peers keep connecting to a killed node, and must not reach another test that has been assigned its port.
  const address any_port_{uses_verbs() ? get_server_host() : "127.0.0.9", 0};
  // The provider of RDM rails has no `msg_endpoint`.
  fabric msg_fabric_ = uses_rdm_rails() ? fabric(fabric_.get_executor(), {.provider = get_test_provider()}) : fabric_;
  msg_listener msg_listener_{msg_fabric_, any_port_};
  channel_listener channel_listener_{fabric_, any_port_};
  stream_listener stream_listener_{fabric_, any_port_};
  rpc::server rpc_server_{fabric_, any_port_};
  publisher publisher_{fabric_, any_port_};
  rdm_endpoint rdm_endpoint_{fabric_, any_port_, {.peer_timeout = uses_verbs() ? 5s : 1s}};
  std::list<channel> idle_channels_;
  std::list<asio::ip::tcp::socket> raw_sockets_;
  node_counters counters_;
  int active_count_ = 0;
  bool stopping_ = false;
};

}  // namespace

const child_process_entry node("soak-node", [](const child_process_entry::arguments& arguments) {
  asio::io_context context(1);
  const soak_node self(fabric(context.get_executor(), {.provider = get_provider_option()}), arguments);
  context.run();
});

}  // namespace weft::test::soak
