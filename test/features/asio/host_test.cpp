// Coexistence with the host program: its child processes, and its own libfabric code.

#include <fcntl.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ofi/handle.hpp"
#include "support/child_process_entry.hpp"
#include "support/fixture.hpp"

namespace weft::test {
namespace {

namespace ofi = detail::ofi;

// Listens, accepts and connects, then spawns a program that inherits every descriptor without FD_CLOEXEC.
const child_process_entry spawning_parent("spawning-parent", [](const child_process_entry::arguments& args) {
  fabric_loop test_loop;
  stream_listener listener(test_loop.fabric, address(args.at(1), 0));
  child_process_entry::print_line(std::to_string(listener.local_address().port()));
  const stream accepted = test_loop.wait_for_result(listener.async_accept(as_pending));
  stream outgoing(test_loop.fabric);
  test_loop.wait_for_result(outgoing.async_connect(address::parse(args.at(0)), as_pending));

  // The child exits when its stdout is closed. Unlike fork, posix_spawnp runs no pthread_atfork handler.
  std::array<std::string, 3> arguments{"sh", "-c", "while echo running; do sleep 1; done"};
  const std::array<char*, 4> command{arguments[0].data(), arguments[1].data(), arguments[2].data(), nullptr};
  pid_t child = 0;
  ASSERT_EQ(::posix_spawnp(&child, command[0], nullptr, nullptr, command.data(), environ), 0);
  test_loop.run_for(process::default_timeout);
});

class ChildProcess : public FabricTest, public testing::WithParamInterface<std::string> {};

TEST_P(ChildProcess, DoesNotInheritListenersOrConnections) {
  const channel_options no_timeout_options{.peer_timeout = 0ms};
  stream_listener listener(fabric, get_ephemeral_address(), no_timeout_options);
  process parent = spawning_parent.start({listener.local_address().to_string(), GetParam()});
  const auto port = static_cast<std::uint16_t>(std::stoi(parent.read_line()));
  stream outgoing(fabric, no_timeout_options);
  wait_for_result(outgoing.async_connect(address(get_server_host(), port), as_pending));
  stream accepted = wait_for_result(listener.async_accept(as_pending));
  ASSERT_EQ(run_blocking([&] { return parent.read_line(); }), "running");

  parent.signal(SIGKILL);
  siginfo_t child_info{};
  ASSERT_EQ(::waitid(P_PID, static_cast<id_t>(parent.id()), &child_info, WEXITED | WNOWAIT), 0);
  std::array<char, 1> receive_buffer{};
  EXPECT_THAT(wait(outgoing.async_read_some(asio::buffer(receive_buffer), as_pending)),
              Is(asio::error::connection_reset));
  EXPECT_THAT(wait(accepted.async_read_some(asio::buffer(receive_buffer), as_pending)),
              Is(asio::error::connection_reset));
  EXPECT_NO_THROW(stream_listener(fabric, address(GetParam(), port)));
}

std::set<int> list_inheritable_descriptors() {
  std::set<int> descriptors;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    if (::fcntl(fd, F_GETFD) == 0) descriptors.insert(fd);
  }
  return descriptors;
}

const child_process_entry descriptor_check("inheritable-descriptors", [](const child_process_entry::arguments&) {
  const std::set<int> initial_descriptors = list_inheritable_descriptors();
  fabric_loop test_loop;
  const auto connected = test_loop.make_msg_pair();
  msg_listener listener(test_loop.fabric, fabric_loop::get_ephemeral_address());
  msg_endpoint client(test_loop.fabric);
  client.async_connect(listener.local_address(), as_pending);
  const connection_request request = test_loop.wait_for_result(listener.async_next_request(as_pending));
  EXPECT_EQ(list_inheritable_descriptors(), initial_descriptors);
});

TEST(ProviderDescriptors, NoneIsInheritableDuringHandshake) {
  if (uses_verbs()) GTEST_SKIP() << "rdma-core creates the descriptors of verbs";
  expect_success(descriptor_check);
}

INSTANTIATE_TEST_SUITE_P(On, ChildProcess, testing::Values(get_server_host(), "0.0.0.0"),
                         [](const auto& info) { return info.index == 0 ? "OneAddress" : "All"; });

/// A server in plain libfabric that never blocks or spins, and a `msg_endpoint` as its client.
class QueueWaiter : public FabricTest {
 protected:
  explicit QueueWaiter(const std::string& name = get_test_provider()) {
    const ofi::info hints = ofi::duplicate_info(nullptr);
    hints->caps = FI_MSG;
    hints->addr_format = FI_SOCKADDR_IN;
    hints->ep_attr->type = FI_EP_MSG;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = ::strdup(name.c_str());
    info = ofi::open_handle<fi_info>("find the provider", [&](auto out) {
      return fi_getinfo(FI_VERSION(1, 17), get_server_host().c_str(), "0", FI_SOURCE, hints.get(), out);
    });
    raw_fabric = ofi::open_fabric(*info);
    domain = ofi::open_handle<fid_domain>("open",
                                          [&](auto out) { return fi_domain(raw_fabric.get(), info.get(), out, {}); });
    fi_eq_attr attributes{.wait_obj = FI_WAIT_FD};
    events =
        ofi::open_handle<fid_eq>("open", [&](auto out) { return fi_eq_open(raw_fabric.get(), &attributes, out, {}); });
    completions = open_queue(FI_WAIT_FD);
  }

  ofi::handle<fid_cq> open_queue(fi_wait_obj kind) {
    fi_cq_attr attributes{.format = FI_CQ_FORMAT_MSG, .wait_obj = kind};
    return ofi::open_handle<fid_cq>("open", [&](auto out) { return fi_cq_open(domain.get(), &attributes, out, {}); });
  }

  ofi::info read_event(queue_waiter& waiter, std::uint32_t expected) {
    alignas(fi_eq_cm_entry) std::array<char, 512> bytes{};
    std::uint32_t kind = 0;
    long result = 0;
    while ((result = fi_eq_read(events.get(), &kind, bytes.data(), bytes.size(), 0)) == -FI_EAGAIN) {
      wait_for_result(waiter.async_wait(as_pending));
    }
    ofi::check_result(result, "read an event");
    EXPECT_EQ(kind, expected);
    return ofi::info(kind == FI_CONNREQ ? reinterpret_cast<fi_eq_cm_entry*>(bytes.data())->info : nullptr);
  }

  void accept_client() {
    queue_waiter waiter(context.get_executor(), raw_fabric.get(), events.get());
    passive_endpoint = ofi::open_handle<fid_pep>(
        "open", [&](auto out) { return fi_passive_ep(raw_fabric.get(), info.get(), out, {}); });
    ofi::check_result(fi_pep_bind(passive_endpoint.get(), &events->fid, 0), "bind");
    ofi::check_result(fi_listen(passive_endpoint.get()), "listen");
    sockaddr_in name{};
    std::size_t size = sizeof name;
    ofi::check_result(fi_getname(&passive_endpoint->fid, &name, &size), "get the port");
    const auto connected = client.async_connect(address(get_server_host(), ntohs(name.sin_port)), as_pending);

    const ofi::info request = read_event(waiter, FI_CONNREQ);
    region = ofi::open_handle<fid_mr>("register", [&](auto out) {
      return fi_mr_reg(domain.get(), receive_buffer.data(), receive_buffer.size(), FI_RECV, 0, 1, 0, out, {});
    });
    server =
        ofi::open_handle<fid_ep>("open", [&](auto out) { return fi_endpoint(domain.get(), request.get(), out, {}); });
    ofi::check_result(fi_ep_bind(server.get(), &events->fid, 0), "bind");
    ofi::check_result(fi_ep_bind(server.get(), &completions->fid, FI_TRANSMIT | FI_RECV), "bind");
    ofi::check_result(fi_enable(server.get()), "enable");
    ofi::check_result(fi_accept(server.get(), nullptr, 0), "accept");
    read_event(waiter, FI_CONNECTED);
    wait_for_result(connected);
  }

  std::array<char, 16> receive_buffer{};
  ofi::info info;
  ofi::handle<fid_fabric> raw_fabric;
  ofi::handle<fid_eq> events;
  ofi::handle<fid_domain> domain;
  ofi::handle<fid_cq> completions;
  ofi::handle<fid_mr> region;
  ofi::handle<fid_pep> passive_endpoint;
  ofi::handle<fid_ep> server;
  msg_endpoint client{fabric};
};

TEST_F(QueueWaiter, WakesForEachEventAndCompletionAndBlocksOtherwise) {
  accept_client();
  queue_waiter waiter(context.get_executor(), raw_fabric.get(), completions.get());
  fi_cq_msg_entry entry{};
  const auto post_receive = [&] {
    ofi::check_result(
        fi_recv(server.get(), receive_buffer.data(), receive_buffer.size(), fi_mr_desc(region.get()), 0, this),
        "receive");
  };
  for (int round = 0; round < 200; ++round) {
    post_receive();
    const std::string message = std::to_string(round);
    const auto sent = client.async_send(asio::buffer(message), as_pending);
    if (round % 2 == 0) wait_for_result(sent);  // The entry may come before the wait, or during it.
    do {
      wait_for_result(waiter.async_wait(as_pending));
    } while (fi_cq_read(completions.get(), &entry, 1) == -FI_EAGAIN);
    ASSERT_EQ(std::string(receive_buffer.data(), entry.len), message);
    wait_for_result(sent);
  }

  post_receive();
  for (int empty_wakeups = 0; wait(waiter.async_wait(with_timeout(50ms, as_pending))) != asio::error::timed_out;) {
    ASSERT_EQ(fi_cq_read(completions.get(), &entry, 1), -FI_EAGAIN);
    ASSERT_LT(++empty_wakeups, 5);
  }
}

TEST_F(QueueWaiter, CancelAndCloseLeaveQueueOpen) {
  for (int iteration = 0; iteration < 2; ++iteration) {
    queue_waiter waiter(context.get_executor(), raw_fabric.get(), completions.get());
    const auto cancelled = waiter.async_wait(as_pending);
    waiter.cancel();
    EXPECT_THAT(wait(cancelled), Is(asio::error::operation_aborted));
    const auto closed = waiter.async_wait(as_pending);
    waiter.close();
    EXPECT_THAT(wait(closed), Is(asio::error::operation_aborted));
    EXPECT_THAT(wait(waiter.async_wait(as_pending)), Is(asio::error::bad_descriptor));
  }
}

TEST_F(QueueWaiter, RejectsQueueWithoutDescriptor) {
  const auto polled = open_queue(FI_WAIT_NONE);
  EXPECT_THAT([&] { queue_waiter(context.get_executor(), raw_fabric.get(), polled.get()); },
              testing::ThrowsMessage<setup_error>(testing::HasSubstr("FI_WAIT_FD")));
  error_code ec;
  const queue_waiter waiter(context.get_executor(), nullptr, completions.get(), ec);
  EXPECT_THAT(ec, Is(asio::error::invalid_argument));
  EXPECT_FALSE(waiter.is_open());
}

class QueueWaiterOnSockets : public QueueWaiter {
 protected:
  QueueWaiterOnSockets() : QueueWaiter("sockets") {}
};

// The provider does not report its wait object type, and returns two pointers instead of a descriptor.
TEST_F(QueueWaiterOnSockets, RejectsQueueWithConditionVariable) {
  const auto signalled = open_queue(FI_WAIT_MUTEX_COND);
  EXPECT_THAT([&] { queue_waiter(context.get_executor(), raw_fabric.get(), signalled.get()); },
              testing::ThrowsMessage<setup_error>(testing::HasSubstr("FI_WAIT_FD")));
}

}  // namespace
}  // namespace weft::test
