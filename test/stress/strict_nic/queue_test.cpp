// The strict NIC enforces queue sizes.

#include <poll.h>

#include "stress/strict_nic/raw_endpoint.hpp"

namespace weft::test {
namespace {

using testing::IsEmpty;

using NicQueues = NicTest;

TEST_F(NicQueues, UnreadPostsAreLimitedToEndpointQueueSize) {
  raw_endpoint client({.depth = 3});
  raw_endpoint server;
  connect_raw_pair(client, server, {.early_receives = 8});
  ASSERT_EQ(client.send(1), 0);
  ASSERT_EQ(client.write(1, server), 0);
  ASSERT_EQ(client.read(1, server), 0);
  EXPECT_EQ(client.send(1), -FI_EAGAIN);
  EXPECT_EQ(client.write(1, server), -FI_EAGAIN);
  EXPECT_EQ(client.read(1, server), -FI_EAGAIN);
  EXPECT_EQ(fi_inject(client.get_ep(), "x", 1, 0), -FI_EAGAIN);
  client.wait_for_completion();
  EXPECT_EQ(client.send(1), 0);
  EXPECT_EQ(client.send(1), -FI_EAGAIN);

  for (int count = 0; count < 3; ++count) ASSERT_EQ(client.receive(1), 0);
  EXPECT_EQ(client.receive(1), -FI_EAGAIN);
}

TEST_F(NicQueues, ReceiveOccupiesSlotUntilCompletionIsRead) {
  raw_endpoint client;
  raw_endpoint server({.depth = 1});
  connect_raw_pair(client, server, {.early_receives = 1});
  client.send(1);
  client.wait_for_completion();
  // The read's response proves that the server has received the message.
  client.read(1, server);
  client.wait_for_completion();
  EXPECT_EQ(server.receive(1), -FI_EAGAIN);
  server.wait_for_completion();
  EXPECT_EQ(server.receive(1), 0);
}

TEST_F(NicQueues, UnreadSendCompletionsOverrunQueue) {
  raw_endpoint client({.queue_size = 2});
  raw_endpoint server;
  connect_raw_pair(client, server, {.early_receives = 8});
  client.send(1);
  client.send(1);
  client.wait_for_completion();
  client.send(1);
  fi_inject(client.get_ep(), "x", 1, 0);
  EXPECT_THAT(violations.take(), IsEmpty());
  client.send(1);
  EXPECT_THAT(violations.take(), is_single_violation("completion queue of size 2"));
}

TEST_F(NicQueues, ReceivesCountOnceTheirMessagesAreSent) {
  raw_endpoint client;
  raw_endpoint server({.queue_size = 2});
  connect_raw_pair(client, server, {.early_receives = 8});
  client.send(1);
  client.send(1);
  EXPECT_THAT(violations.take(), IsEmpty());
  client.send(1);
  EXPECT_THAT(violations.take(), is_single_violation("completion queue of size 2"));
}

TEST_F(NicQueues, ReceivesFlushedByCloseCount) {
  raw_endpoint client;
  raw_endpoint server({.queue_size = 2});
  connect_raw_pair(client, server, {.early_receives = 3});
  EXPECT_THAT(violations.take(), IsEmpty());
  server.endpoint.reset();
  EXPECT_THAT(violations.take(), is_single_violation("completion queue of size 2"));
}

TEST_F(NicQueues, SelectiveCompletionSuppressesEntry) {
  raw_endpoint client({.queue_size = 1, .bind_flags = FI_SELECTIVE_COMPLETION});
  raw_endpoint server;
  connect_raw_pair(client, server, {.early_receives = 2});
  client.send(1);
  const fi_msg empty{.context = this};
  fi_sendmsg(client.get_ep(), &empty, FI_COMPLETION);
  EXPECT_EQ(client.wait_for_completion().op_context, this);
}

TEST_F(NicQueues, QueueSizesAreQueryable) {
  raw_endpoint client({.queue_size = 5});
  raw_endpoint server({.queue_size = 0});
  connect_raw_pair(client, server);
  EXPECT_THAT(strict_nic::get_queue_sizes(), testing::ElementsAre(5, 1024));
  client.endpoint.reset();
  client.queue.reset();
  EXPECT_THAT(strict_nic::get_queue_sizes(), testing::ElementsAre(1024));
}

TEST_F(NicQueues, BlockingReadReturnsApplicationContext) {
  raw_endpoint client;
  raw_endpoint server;
  connect_raw_pair(client, server);
  server.receive(10, this);
  fi_inject(client.get_ep(), "abc", 3, 0);
  fi_cq_read(client.queue.get(), nullptr, 0);
  fi_cq_msg_entry entry{};
  ASSERT_EQ(fi_cq_sread(server.queue.get(), &entry, 1, nullptr, 60'000), 1);
  EXPECT_EQ(entry.op_context, this);
  EXPECT_EQ(entry.len, 3);
}

TEST_F(NicQueues, SynthesizedCompletionSignalsWaitDescriptor) {
  strict_nic::emulate_nic({.late_writes = true});
  raw_endpoint client;
  raw_endpoint server;
  connect_raw_pair(client, server);
  fid* queue = &client.queue->fid;
  pollfd poll_request{.events = POLLIN};
  ASSERT_EQ(fi_control(queue, FI_GETWAIT, &poll_request.fd), 0);
  ASSERT_EQ(fi_trywait(client.fabric.get(), &queue, 1), 0);
  client.write(1, server);
  EXPECT_EQ(::poll(&poll_request, 1, 0), 1);
  EXPECT_EQ(fi_trywait(client.fabric.get(), &queue, 1), -FI_EAGAIN);
}

}  // namespace
}  // namespace weft::test
