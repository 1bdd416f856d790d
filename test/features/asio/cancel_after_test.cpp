// asio::cancel_after takes its timer's executor from the initiation, so every initiation must provide one.

#include <boost/version.hpp>

#include <array>

#include "ofi/discovery.hpp"
#include "support/fixture.hpp"

namespace weft::test {
namespace {

#if BOOST_VERSION < 108600

TEST(CancelAfter, RequiresBoost186) { GTEST_SKIP() << "asio::cancel_after requires Boost 1.86"; }

#else

class CancelAfter : public FabricTest {
 protected:
  template <class Operation>
  void expect_cancelled(Operation deferred) {
    EXPECT_THAT(wait(std::move(deferred)(asio::cancel_after(1ms, as_pending))), Is(asio::error::operation_aborted));
  }

  std::array<char, 16> bytes{};
  const asio::mutable_buffer destination = asio::buffer(bytes);
};

TEST_F(CancelAfter, CancelsReceiveWithoutDataLoss) {
  auto [client, server] = make_pair<channel_listener, channel>();
  expect_cancelled(server.async_receive(destination));
  EXPECT_EQ(send_and_receive(client, server, "still here"), "still here");
}

TEST_F(CancelAfter, DoesNotAffectOperationThatCompletesInTime) {
  msg_listener listener(fabric, get_ephemeral_address());
  msg_endpoint client(fabric);
  const auto connected = client.async_connect(listener.local_address(), asio::cancel_after(1h, as_pending));
  connection_request request = wait_for_result(listener.async_next_request(asio::cancel_after(1h, as_pending)));
  msg_endpoint server = wait_for_result(request.async_accept(asio::cancel_after(1h, as_pending)));
  wait_for_result(connected);
  EXPECT_EQ(send_and_receive(client, server, "hello"), "hello");
  run_to_completion();
}

TEST_F(CancelAfter, CancelsEachOperationType) {
  auto messages = make_msg_pair();
  expect_cancelled(messages.server.async_receive(destination));
  auto streams = make_pair<stream_listener, stream>();
  expect_cancelled(asio::async_read(streams.server, destination));
  channel_listener listener(fabric, get_ephemeral_address());
  expect_cancelled(listener.async_accept());
  buffer_pool pool(fabric, 1, 64);
  const auto only_block = wait_for_result(pool.async_acquire(as_pending));
  expect_cancelled(pool.async_acquire());
  expect_cancelled(async_wait_for_contact_file(context.get_executor(), testing::TempDir() + "weft-never-written"));
}

TEST_F(CancelAfter, CancelsQueueWaiterWait) {
  namespace ofi = detail::ofi;
  const auto listen_address = ofi::socket_address::from_numeric({get_server_host(), 0});
  const auto owner = ofi::open_fabric(
      *ofi::provider::negotiate(get_test_provider(), FI_EP_MSG)->get_listen_info(listen_address.value()));
  fi_eq_attr attributes{.wait_obj = FI_WAIT_FD};
  const auto events =
      ofi::open_handle<fid_eq>("open", [&](auto out) { return fi_eq_open(owner.get(), &attributes, out, {}); });
  queue_waiter waiter(context.get_executor(), owner.get(), events.get());
  expect_cancelled(waiter.async_wait());
}

TEST_F(CancelAfter, WorksInCoroutines) {
  auto endpoints = make_pair<channel_listener, channel>();
  run([](channel& idle) -> asio::awaitable<void> {
    const auto [ec, message] = co_await idle.async_receive(asio::cancel_after(1ms, asio::as_tuple));
    EXPECT_THAT(ec, Is(asio::error::operation_aborted));
    EXPECT_THROW(co_await idle.async_receive(asio::cancel_after(1ms)), boost::system::system_error);
  }(endpoints.server));
}

#endif

}  // namespace
}  // namespace weft::test
