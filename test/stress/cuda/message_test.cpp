// Device memory within one process: messages, errors, and the moment at which a copy ends.

#include <weft/pubsub.hpp>

#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "stress/cuda/gpu.hpp"
#include "tagged/protocol/frames.hpp"

namespace weft::test {
namespace {

class CudaMemory : public cuda_fixture {
 protected:
  // The channels exist before the fabric has device memory.
  connected_pair<channel> channels = make_channel_pair();
  channel& client = channels.client;
  channel& server = channels.server;
  test_memory source{fabric, memory_kind::device, pattern};
  test_memory destination{fabric, memory_kind::device};
};

TEST_F(CudaMemory, RegionAndExposeFindDeviceMemory) {
  std::string host_bytes = "host";
  EXPECT_EQ(source.region->get_memory_type(), memory_type::cuda);
  EXPECT_EQ(memory_region(fabric, asio::buffer(host_bytes)).get_memory_type(), memory_type::host);

  destination.region.reset();
  EXPECT_THAT(wait(client.async_send(destination.get_buffer(), as_pending)), Is(asio::error::fault));
  EXPECT_THAT(client.error_text(), testing::HasSubstr("is CUDA memory"));
  const grant exposed = server.expose(destination.get_buffer(), remote_access::read_write);
  wait_for_result(client.async_put(asio::buffer(host_bytes), exposed.ticket(), 0, as_pending));
  EXPECT_EQ(destination.read(4), "host");
}

TEST_F(CudaMemory, RegionInAnAddressReservationMustBeMapped) {
  SKIP_ON_REAL_GPU();
  controls->uses_reservation = true;
  const test_memory mapped(fabric, memory_kind::exported);
  EXPECT_EQ(mapped.region->get_memory_type(), memory_type::cuda);
  const auto [first, last] =
      std::minmax({driver::get_address(source.get_buffer().data()), driver::get_address(mapped.get_buffer().data())});
  const asio::mutable_buffer with_gap(reinterpret_cast<void*>(first), last - first + 1);
  EXPECT_THROW(memory_region(fabric, with_gap, remote_access::read), setup_error);
}

TEST_F(CudaMemory, SlowerCopiesAreLogged) {
  SKIP_ON_REAL_GPU();
  controls->rejects_registration = true;
  const grant exposed = server.expose(destination.get_buffer(), remote_access::write);
  const std::vector<extent> extents{{0, 3, 1}, {1, 2, 1}, {2, 1, 1}, {3, 0, 1}};
  for (const bool is_pinned : {true, false}) {
    (is_pinned ? controls->rejects_module : controls->rejects_pinning) = true;
    ++controls->context_id;  // weft then loads the kernel and pins its buffers again.
    destination.write("....");
    wait_for_result(client.async_put(source.get_buffer(), exposed.ticket(), extents, as_pending));
    EXPECT_EQ(destination.read(4), std::string(pattern.rend() - 4, pattern.rend()));
    EXPECT_TRUE(log_contains(is_pinned ? "cannot compile the copy kernel" : "pinning has failed"));
  }
  ++controls->context_id;
}

TEST_F(CudaMemory, SurveyReportsFasterPaths) {
  const std::vector<survey::notice> warnings = survey_machine("tcp").warnings;
  const auto notice = std::ranges::find(warnings, "cuda", &survey::notice::topic);
  ASSERT_TRUE(notice != warnings.end());
  EXPECT_THAT(notice->text, testing::HasSubstr("remote_access::read_write"));
}

TEST_F(CudaMemory, UnsupportedUsesFailWithoutTouchingTheMemory) {
  const grant exposed = server.expose(destination.get_buffer(), remote_access::read_write);
  EXPECT_THAT(wait(client.async_fetch_add(exposed.ticket(), 0, 1, as_pending)),
              Is(asio::error::operation_not_supported));
  EXPECT_THAT(client.error_text(), testing::HasSubstr("CUDA memory"));
  if (uses_link_transport()) return;
  auto [raw_client, raw_server] = make_msg_pair();
  EXPECT_THAT(wait(raw_client.async_send(source.get_buffer(8), as_pending)), Is(asio::error::operation_not_supported));
  EXPECT_THAT(wait(raw_server.async_receive(destination.get_buffer(8), as_pending)),
              Is(asio::error::operation_not_supported));
  EXPECT_THROW(std::ignore = raw_server.expose(source.get_buffer(), remote_access::read), setup_error);
  EXPECT_EQ(send_and_receive(raw_client, raw_server, "host"), "host");
}

TEST_F(CudaMemory, HostAndDeviceMessagesKeepTheirOrder) {
  const std::string header = "header";
  const std::array<asio::const_buffer, 2> mixed{asio::buffer(header), source.get_buffer(large_message_size)};
  EXPECT_FALSE(client.try_send(source.get_buffer(8)));
  const auto first = client.async_send(mixed, as_pending);
  EXPECT_FALSE(client.try_send(asio::buffer(header)));
  const auto second = client.async_send(asio::buffer(header), as_pending);
  const auto third = client.async_send(source.get_buffer(), as_pending);
  const auto fourth = client.async_send(source.get_buffer(0), as_pending);
  const auto shutdown = client.async_shutdown(as_pending);

  EXPECT_THAT(wait(server.async_receive(destination.get_buffer(8), as_pending)), Is(asio::error::message_size));
  std::string received_header(header.size(), '\0');
  const auto into_mixed = server.async_receive(
      std::array{asio::mutable_buffer(asio::buffer(received_header)), destination.get_buffer()}, as_pending);
  EXPECT_EQ(receive(server), header);
  EXPECT_EQ(wait_for_result(into_mixed), header.size() + large_message_size);
  EXPECT_TRUE(received_header + destination.read(large_message_size) == header + pattern.substr(0, large_message_size));
  EXPECT_TRUE(receive(server) == pattern);
  EXPECT_EQ(wait_for_result(server.async_receive(destination.get_buffer(), as_pending)), 0U);
  EXPECT_THAT(wait(server.async_receive(destination.get_buffer(), as_pending)), Is(asio::error::eof));
  for (const auto& sent : {first, second, third, fourth}) wait_for_result(sent);
  wait_for_result(shutdown);
}

TEST_F(CudaMemory, CancellationLosesAndDuplicatesNoMessage) {
  for (const std::size_t size : {std::size_t{100}, test_memory_size / 2}) {
    for (int step_count = 0; step_count < 1000; step_count = 3 * step_count + 1) {
      const auto sent = client.async_send(source.get_buffer(size), as_pending);
      const auto cancelled = server.async_receive(destination.get_buffer(), as_pending);
      run_steps(step_count, cancelled);
      cancelled.cancel();
      const bool was_received = !wait(cancelled);
      EXPECT_TRUE((was_received ? destination.read(size) : receive(server)) == pattern.substr(0, size));
      wait_for_result(sent);

      const auto withdrawn = client.async_send(source.get_buffer(size), as_pending);
      const auto received = server.async_receive(destination.get_buffer(), as_pending);
      run_steps(step_count, withdrawn);
      withdrawn.cancel();
      if (wait(withdrawn)) send(client, "next");
      EXPECT_EQ(wait_for_result(received), withdrawn.error() ? 4 : size);
    }
  }
}

TEST_F(CudaMemory, StreamCarriesDeviceMemory) {
  auto [writer, reader] = make_pair<stream_listener, stream>();
  const auto written = asio::async_write(writer, source.get_buffer(), as_pending);
  wait_for_result(asio::async_read(reader, destination.get_buffer(), as_pending));
  wait_for_result(written);
  EXPECT_TRUE(destination.read() == pattern);
}

TEST_F(CudaMemory, NothingCompletesWhileACopyIsInProgress) {
  SKIP_ON_REAL_GPU();
  grant exposed = server.expose(destination.get_buffer(), remote_access::read_write);
  const std::array<asio::const_buffer, 2> mixed{asio::buffer("x", 1), asio::buffer("y", 1)};
  wait_for_result(client.async_put(mixed, exposed.ticket(), 0, as_pending));
  if (client.stats().device_bytes_rdma > 0) GTEST_SKIP() << "the NIC needs no copy";

  const auto notified = exposed.async_wait_notification(as_pending);
  const auto put = start_paused(
      [&] { return client.async_put(asio::buffer(pattern), exposed.ticket(), 0, put_notification{1}, as_pending); });
  EXPECT_EQ(send_and_receive(client, server, "the loop runs"), "the loop runs");
  EXPECT_FALSE(notified.is_done());
  const auto revoked = exposed.async_revoke(as_pending);
  run_for(20ms);
  EXPECT_FALSE(revoked.is_done());
  set_paused(false);
  wait_for_result(revoked);
  EXPECT_THAT(wait(put), Is(asio::error::access_denied));

  send(client, "message");
  const auto cancelled = start_paused([&] { return server.async_receive(destination.get_buffer(), as_pending); });
  cancelled.cancel();
  run_for(20ms);
  EXPECT_FALSE(cancelled.is_done());
  set_paused(false);
  EXPECT_THAT(wait(cancelled), Is(asio::error::operation_aborted));
  EXPECT_EQ(receive(server), "message");
}

TEST_F(CudaMemory, CudaErrorFailsOnlyItsOperation) {
  SKIP_ON_REAL_GPU();
  controls->rejects_registration = controls->rejects_ipc = true;
  const grant exposed = server.expose(destination.get_buffer(), remote_access::read_write);
  const auto expect_failure = [&](auto start) {
    controls->fails_next_copy = true;
    EXPECT_THAT(wait(start()), Is(error_code(EIO, boost::system::system_category())));
  };
  expect_failure([&] { return client.async_put(asio::buffer(pattern), exposed.ticket(), 0, as_pending); });
  EXPECT_THAT(client.error_text(), testing::HasSubstr("CUDA_ERROR_ILLEGAL_ADDRESS"));
  // The target may still be copying chunks of the failed put, and one of them would take the next injected error.
  wait_for_result(client.async_put(asio::buffer(std::string_view("after")), exposed.ticket(), 0, as_pending));
  expect_failure([&] { return client.async_send(source.get_buffer(8), as_pending); });
  const auto received = server.async_receive(as_pending);
  expect_failure([&] { return client.async_send(source.get_buffer(), as_pending); });
  send(client, "first");
  EXPECT_EQ(wait_for_result(received).text(), "first");
  send(client, "second");
  expect_failure([&] { return server.async_receive(destination.get_buffer(), as_pending); });
  EXPECT_EQ(receive(server), "second");
  wait_for_result(client.async_put(source.get_buffer(), exposed.ticket(), 0, as_pending));
  EXPECT_TRUE(destination.read() == pattern);
}

TEST_F(CudaMemory, CopiesSucceedDuringGraphCaptureAndAfterDeviceReset) {
  SKIP_ON_REAL_GPU();
  for (const std::string text : {"before the reset", "after the reset"}) {
    send(client, text);
    controls->is_capturing = true;
    wait_for_result(server.async_receive(destination.get_buffer(), as_pending));
    controls->is_capturing = false;
    EXPECT_EQ(destination.read(text.size()), text);
    ++controls->context_id;
  }
}

TEST_F(CudaMemory, StreamWaitLogsTheErrorOfEarlierWork) {
  SKIP_ON_REAL_GPU();
  driver::stream stream = nullptr;
  driver::check_result(driver::get_driver().create_stream(&stream, driver::stream_non_blocking, 0), "create a stream");
  driver::get_driver().fill_async(0, 0, 1, stream);
  EXPECT_THAT(wait(cuda::async_wait(fabric, stream, as_pending)),
              Is(error_code(EIO, boost::system::system_category())));
  EXPECT_TRUE(log_contains("CUDA_ERROR_ILLEGAL_ADDRESS"));
}

TEST_F(CudaMemory, DestroyedContextAbandonsTransfersInProgress) {
  for (const int step_count : {0, 5, 20}) {
    std::optional<channel_loop> temporary_loop(std::in_place);
    auto [sender, receiver] = temporary_loop->make_channel_pair();
    const test_memory memory(temporary_loop->fabric, memory_kind::device);
    const grant exposed = receiver.expose(memory.get_buffer(), remote_access::read_write);
    const std::array operations{sender.async_put(memory.get_buffer(), exposed.ticket(), 0, as_pending),
                                sender.async_send(memory.get_buffer(), as_pending),
                                sender.async_send(memory.get_buffer(8), as_pending),
                                receiver.async_receive(memory.get_buffer(), as_pending)};
    temporary_loop->run_steps(step_count, operations.front());
    temporary_loop.reset();
    for (const auto& operation : operations) EXPECT_TRUE(operation.is_done() || operation.is_abandoned());
  }
}

TEST_F(CudaMemory, PublicationIsRefused) {
  publisher readout(fabric, get_ephemeral_address());
  for (const std::size_t size : {std::size_t{8}, test_memory_size}) {
    EXPECT_FALSE(readout.try_publish(0, source.get_buffer(size)));
    EXPECT_THAT(wait(readout.async_publish(0, source.get_buffer(size), as_pending)),
                Is(asio::error::operation_not_supported));
  }
  EXPECT_EQ(readout.stats().published_count, 0U);
}

TEST_F(CudaMemory, StreamWaitEndsAfterEarlierWork) {
  driver::stream stream = nullptr;
  driver::check_result(driver::get_driver().create_stream(&stream, driver::stream_non_blocking, 0), "create a stream");
  static std::atomic<bool> is_blocked;
  is_blocked = true;
  driver::get_driver().add_stream_callback(
      stream, [](driver::stream, driver::result, void*) { is_blocked.wait(true); }, nullptr, 0);
  const auto finished = cuda::async_wait(fabric, stream, as_pending);
  const auto cancelled = cuda::async_wait(fabric, stream, as_pending);
  cancelled.cancel(asio::cancellation_type::total);
  EXPECT_THAT(wait(cancelled), Is(asio::error::operation_aborted));
  EXPECT_THAT(wait(cuda::async_wait(fabric, stream, with_timeout(10ms, as_pending))), Is(asio::error::timed_out));
  EXPECT_FALSE(finished.is_done());
  is_blocked = false;
  is_blocked.notify_all();
  wait_for_result(finished);
  run([](weft::fabric owner) -> awaitable<void> { co_await cuda::async_wait(owner, nullptr); }(fabric));
}

// Prints the result of a stream wait, in a process that has not loaded the test driver.
const child_process_entry stream_waiter("cuda-stream-waiter", [](const child_process_entry::arguments& /*args*/) {
  if (::dlopen("libcuda.so.1", RTLD_NOW)) return child_process_entry::print_line("installed");
  fabric_loop events;
  child_process_entry::print_line(events.wait(cuda::async_wait(events.fabric, nullptr, as_pending)).message());
});

TEST(CudaWithoutDriver, StreamWaitIsNotSupported) {
  const std::string result = stream_waiter.start().read_line();
  if (result == "installed") GTEST_SKIP() << "this machine has a CUDA driver";
  EXPECT_EQ(result, error_code(asio::error::operation_not_supported).message());
}

class CudaRdm : public cuda_fixture {
 protected:
  auto start_send(asio::const_buffer bytes, std::uint64_t tag = 0) {
    return sender.async_send_to(bytes, target, tag, as_pending);
  }
  auto start_receive(std::uint64_t tag = 0) {
    return receiver.async_receive_from(destination.get_buffer(), match::tag(tag), as_pending);
  }
  void expect_message(std::string_view expected, std::uint64_t tag = 0) {
    EXPECT_EQ(wait_for_result(start_receive(tag)).size, expected.size());
    EXPECT_TRUE(destination.read(expected.size()) == expected) << expected.size();
  }

  rdm_endpoint sender{fabric, get_ephemeral_address()};
  rdm_endpoint receiver{fabric, get_ephemeral_address()};
  peer target = sender.add_peer(receiver.local_address());
  test_memory source{fabric, memory_kind::device, pattern};
  test_memory destination{fabric, memory_kind::device};
};

TEST_F(CudaRdm, MessagesTakeTheChannelsPathsAndBlockNoOthers) {
  constexpr std::size_t size = test_memory_size - 3;
  const std::array unmatched{start_send(source.get_buffer(size, 1), 1), start_send(source.get_buffer(size, 2), 1),
                             start_send(asio::buffer(pattern) + 3, 1)};
  for (const std::size_t short_size : {std::size_t{9}, large_message_size}) {
    const std::array sent{start_send(source.get_buffer(short_size, 1)), start_send(asio::buffer("x", 1))};
    expect_message(pattern.substr(1, short_size));
    expect_message("x");
    for (const auto& operation : sent) wait_for_result(operation);
  }
  EXPECT_TRUE(log_contains("staged whole in host memory"));
  for (std::size_t index = 0; index < unmatched.size(); ++index) {
    expect_message(pattern.substr(index + 1, size), 1);
    wait_for_result(unmatched[index]);
  }
  // Only the receiver counts a message that is not staged whole.
  EXPECT_EQ(get_device_bytes(sender.stats()), detail::tagged::message_header_size + 9 + large_message_size);
  EXPECT_EQ(get_device_bytes(receiver.stats()), 11 + large_message_size + 3 * size);
  EXPECT_EQ(receiver.stats().messages_received, 7U);

  const grant exposed = receiver.expose(destination.get_buffer(), remote_access::write);
  wait_for_result(sender.async_put(source.get_buffer(), target, exposed.ticket(), 0, as_pending));
  EXPECT_TRUE(destination.read() == pattern);
}

TEST_F(CudaRdm, CancellationLosesAndDuplicatesNoMessage) {
  std::size_t offset = 0;
  for (const std::size_t size : {std::size_t{100}, large_message_size, test_memory_size / 2}) {
    for (int step_count = 0; step_count < 2000; step_count = 4 * step_count + 1) {
      const auto sent = start_send(source.get_buffer(size, ++offset));
      const auto cancelled = start_receive();
      run_steps(step_count, cancelled);
      cancelled.cancel();
      if (wait(cancelled)) wait_for_result(start_receive());
      EXPECT_TRUE(destination.read(size) == pattern.substr(offset, size)) << step_count;
      wait_for_result(sent);

      const auto withdrawn = start_send(source.get_buffer(size));
      const auto received = start_receive();
      run_steps(step_count, withdrawn);
      withdrawn.cancel();
      if (wait(withdrawn)) wait_for_result(start_send(asio::buffer("next", 4)));
      EXPECT_EQ(wait_for_result(received).size, withdrawn.error() ? 4 : size);
    }
  }
}

TEST_F(CudaRdm, CudaErrorFailsOnlyItsOperationAndCloseWaitsForTheCopy) {
  SKIP_ON_REAL_GPU();
  controls->rejects_registration = true;
  const error_code io_error(EIO, boost::system::system_category());
  controls->fails_next_copy = true;
  EXPECT_THAT(wait(start_send(source.get_buffer(8))), Is(io_error));
  const auto sent = start_send(asio::buffer(pattern));
  controls->fails_next_copy = true;
  EXPECT_THAT(wait(start_receive()), Is(io_error));
  expect_message(pattern);
  wait_for_result(sent);

  const auto resent = start_send(asio::buffer(pattern));
  controls->fails_next_copy = controls->rejects_allocation = true;
  EXPECT_THAT(wait(start_receive()), Is(asio::error::no_memory));
  expect_message(pattern);
  wait_for_result(resent);

  const auto interrupted = start_send(asio::buffer(pattern));
  const auto received = start_paused([&] { return start_receive(); });
  receiver.close();
  EXPECT_THAT(resume_and_wait(received), Is(asio::error::operation_aborted));
  EXPECT_THAT(wait(interrupted), Is(asio::error::connection_reset));
}

TEST_F(CudaRdm, DestroyedContextAbandonsMessagesInProgress) {
  for (const std::size_t size : {std::size_t{8}, test_memory_size}) {
    for (const int step_count : {0, 5, 20}) {
      std::optional<channel_loop> temporary_loop(std::in_place);
      const test_memory memory(temporary_loop->fabric, memory_kind::device);
      rdm_endpoint endpoint(temporary_loop->fabric, get_ephemeral_address());
      const peer self = endpoint.add_peer(endpoint.local_address());
      temporary_loop->wait_for_result(endpoint.async_send_to(memory.get_buffer(1), self, 1, as_pending));
      const auto sent = endpoint.async_send_to(memory.get_buffer(size), self, 0, as_pending);
      const auto received = endpoint.async_receive_from(memory.get_buffer(), match::tag(0), as_pending);
      temporary_loop->run_steps(step_count, received);
      temporary_loop.reset();
      EXPECT_TRUE((sent.is_done() || sent.is_abandoned()) && (received.is_done() || received.is_abandoned()));
    }
  }
}

TEST_F(CudaRdm, MessageWithoutIntroductionsIsCountedAndLogged) {
  if (uses_link_transport() || uses_encryption()) GTEST_SKIP() << "this transport needs introductions";
  sender = rdm_endpoint(fabric, get_ephemeral_address(), {.introductions = false});
  receiver = rdm_endpoint(fabric, get_ephemeral_address(), {.introductions = false});
  target = sender.add_peer(receiver.local_address());
  const auto sent = start_send(source.get_buffer(100, 1));
  expect_message(pattern.substr(1, 100));
  wait_for_result(sent);
  EXPECT_EQ(sender.stats().device_bytes_staged + receiver.stats().device_bytes_staged, 200U);
  EXPECT_TRUE(log_contains("introductions is false"));
}

}  // namespace
}  // namespace weft::test
