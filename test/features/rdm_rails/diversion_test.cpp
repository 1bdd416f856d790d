// An RDM rail's diversion of messages to its bootstrap connection, which a recording rail replaces here.

#include <deque>
#include <functional>

#include "engine/engine.hpp"
#include "support/fixture.hpp"
#include "transport/rdm_rail/bootstrap_overflow.hpp"
#include "transport/rdm_rail/rail_endpoint.hpp"

namespace weft::detail::rdm {
namespace {

struct recording_rail final : rail {
  void start(observer& /*rail_observer*/) override {}
  packet_ptr allocate(std::size_t size) override { return packet_ptr::allocate_on_heap(size); }
  void send(packet_ptr outgoing) override { written.push_back(std::move(outgoing)); }
  bool defers_packets() override { return false; }
  void configure_receives(std::size_t /*size*/, std::size_t /*count*/) override {}
  std::optional<registered_memory> register_memory(segment /*chunk*/, segment /*buffer*/,
                                                   registration_purpose /*purpose*/) override {
    return std::nullopt;
  }
  rma_address expose(const persistent_memory& /*grant*/) override { return {}; }
  void close() noexcept override {}
  [[nodiscard]] bool is_closed() const noexcept override { return false; }
  [[nodiscard]] const connection_info& get_connection_info() const noexcept override { return info; }
  traffic_stats& get_counters() noexcept override { return counters; }

  std::deque<packet_ptr> written;
  connection_info info;
  traffic_stats counters;
};

struct path_end final : peer_path::owner {
  explicit path_end(rail_endpoint& endpoint) : path(endpoint, *this) { path.resume_delivery(); }

  [[nodiscard]] bool is_peer_connected() const noexcept override { return can_post; }
  void on_connected() override {}
  void on_failure(const failure& cause) override { ADD_FAILURE() << cause.what(); }
  void on_message(packet& incoming, trailer::type /*kind*/, bool /*may_retain*/) override {
    received.emplace_back(to_text(incoming.get_bytes()));
  }
  void on_queued() override { overflow.on_queued(); }

  void send(const std::string& text) {
    packet_ptr outgoing = path.allocate(text.size());
    std::ranges::copy(to_bytes(text), outgoing->data);
    outgoing->size = static_cast<std::uint32_t>(text.size());
    path.send(std::move(outgoing), trailer::type::packet);
  }

  bool can_post = false;
  std::vector<std::string> received;
  recording_rail bootstrap;
  peer_path path;
  bootstrap_overflow overflow{path, bootstrap, *this};
};

class RdmDiversion : public testing::Test, public test::fabric_loop {
 protected:
  RdmDiversion() : fabric_loop(fabric_options{.provider = "tcp;ofi_rxm"}) { io_engine->work_started(); }
  ~RdmDiversion() override { io_engine->work_finished(); }

  void run_unlocked_until(const std::function<bool()>& condition) {
    lock.reset();
    run_until(condition);
    lock.emplace(*io_engine);
  }

  std::shared_ptr<engine> io_engine = engine::from(access::core(fabric));
  std::optional<engine::guard> lock{std::in_place, *io_engine};
  rail_endpoint& endpoint = io_engine->use_service<rail_endpoints>().get_shared_endpoint({"127.0.0.1", 0}, 0);
  path_end sender{endpoint};
  path_end receiver{endpoint};
};

TEST_F(RdmDiversion, MessagesArriveOnceInOrderAndReturnToProvider) {
  sender.path.set_peer(endpoint.get_ep().local_address(), receiver.path.get_token());
  receiver.path.set_peer(endpoint.get_ep().local_address(), sender.path.get_token());
  const std::vector<std::string> expected{std::string(2000, 'a'), "", "diverted", "posted"};
  for (std::size_t index = 0; index < 3; ++index) sender.send(expected[index]);
  for (int sync_count = 0; sync_count < 2; ++sync_count) {
    run_unlocked_until([&] { return !sender.bootstrap.written.empty(); });
    for (int copy_count = sync_count; copy_count < 2; ++copy_count) {
      for (const packet_ptr& message : sender.bootstrap.written) receiver.overflow.on_message(message->get_bytes());
    }
    sender.bootstrap.written.clear();
    run_unlocked_until([&] { return !receiver.bootstrap.written.empty(); });
    sender.overflow.on_message(std::exchange(receiver.bootstrap.written, {}).front()->get_bytes());
  }
  EXPECT_EQ(receiver.received.size(), 3U) << "the duplicates should be dropped";

  sender.overflow.stop_sending();  // Only the provider remains.
  sender.can_post = true;
  sender.send(expected.back());
  run_unlocked_until([&] { return receiver.received.size() >= expected.size(); });
  EXPECT_EQ(receiver.received, expected);
}

TEST_F(RdmDiversion, MalformedMessagesAreRejected) {
  using enum control_message::type;
  const auto expect_rejection = [&](control_message::type kind, std::size_t size, const std::string& reason) {
    path_end target(endpoint);
    const std::string message = static_cast<char>(kind) + std::string(size, '\0');
    EXPECT_THAT([&] { target.overflow.on_message(to_bytes(message)); },
                testing::ThrowsMessage<failure>(testing::HasSubstr(reason)));
  };
  expect_rejection(last_fragment, 0, "fragments of 0 bytes");
  expect_rejection(last_fragment, trailer::size - 1, "fragments of 12 bytes");
  expect_rejection(fragment, endpoint.get_max_message_size() + trailer::size + 1, "outside the range");
  expect_rejection(sync_reply, 0, "has no request");
}

}  // namespace
}  // namespace weft::detail::rdm
