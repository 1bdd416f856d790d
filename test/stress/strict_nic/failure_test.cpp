// The strict NIC reports the same attributes and errors as verbs.

#include <array>
#include <stdexcept>

#include "stress/strict_nic/raw_endpoint.hpp"

namespace weft::test {
namespace {

namespace verbs_status = strict_nic::verbs_status;
using strict_nic::verb;

using NicIdentity = NicTest;

TEST_F(NicIdentity, EntriesAndRequestsReportTcpWithVerbsProtocolAndModes) {
  for (const bool iwarp : {false, true}) {
    strict_nic::emulate_nic({.iwarp = iwarp});
    raw_endpoint client;
    raw_endpoint server;
    server.other = &client;
    client.connect(server.listen());
    const std::array entries{get_tcp_info(0, FI_SOURCE), server.wait_for_request()};
    for (const auto& entry : entries) {
      EXPECT_EQ(entry->ep_attr->protocol, iwarp ? FI_PROTO_IWARP : FI_PROTO_RDMA_CM_IB_RC);
      EXPECT_EQ(entry->domain_attr->mr_mode, verbs_mr_mode);
    }
    EXPECT_STREQ(entries[0]->fabric_attr->prov_name, "tcp");

    ASSERT_EQ(fi_reject(server.listener.get(), entries[1]->handle, "no", 2), 0);
    const fi_eq_err_entry rejection = client.wait_for_rejection();
    EXPECT_EQ(rejection.err, FI_ECONNREFUSED);
    EXPECT_EQ(rejection.prov_errno, iwarp ? FI_ECONNREFUSED : -28);
  }
}

TEST_F(NicIdentity, HintsLackingRequiredModeMatchNoEntry) {
  for (const int bit : {FI_MR_LOCAL, FI_MR_VIRT_ADDR, FI_MR_ALLOCATED, FI_MR_PROV_KEY}) {
    EXPECT_EQ(get_tcp_info(0, FI_SOURCE, verbs_mr_mode & ~bit), nullptr);
  }
}

class NicFailures : public NicPairTest {
 protected:
  void expect_failure(const void* context, int status, const char* expected_text) {
    const fi_cq_err_entry failed = client.wait_for_completion();
    EXPECT_EQ(failed.op_context, context);
    EXPECT_EQ(failed.err, status == verbs_status::flushed ? FI_ECANCELED : FI_EIO);
    EXPECT_EQ(failed.prov_errno, status);
    std::array<char, 64> text{};
    EXPECT_STREQ(fi_cq_strerror(client.queue.get(), status, failed.err_data, text.data(), text.size()), expected_text);
  }

  void expect_flush(const void* context) {
    expect_failure(context, verbs_status::flushed, "Work Request Flushed Error");
  }

  const strict_nic::connection client_connection = strict_nic::get_connections().at(0);
  int first = 0;
  int second = 0;
};

TEST_F(NicFailures, FailedSendBreaksConnection) {
  strict_nic::fail_next(client_connection, verb::send, verbs_status::retry_exceeded);
  server.receive(10);
  client.receive(10, &first);
  client.send(1, &second);
  expect_failure(&second, verbs_status::retry_exceeded, "transport retry counter exceeded");
  expect_flush(&first);
  EXPECT_EQ(server.wait_for_completion().err, FI_ECANCELED);
  server.wait_for_event(FI_SHUTDOWN);

  EXPECT_EQ(client.send(1, &first), 0);
  expect_flush(&first);
}

TEST_F(NicFailures, OnlySelectedOperationTypeFailsAfterEarlierCompletions) {
  strict_nic::fail_next(client_connection, verb::write, verbs_status::local_protection_error);
  server.receive(10);
  client.send(1, &first);
  EXPECT_EQ(server.wait_for_completion().err, 0);
  client.bytes[0] = 'w';
  client.write(1, server, &second);
  EXPECT_EQ(client.wait_for_completion().err, 0);
  expect_failure(&second, verbs_status::local_protection_error, "local protection error");
  server.wait_for_event(FI_SHUTDOWN);
  EXPECT_EQ(server.bytes[0], '.');
}

TEST_F(NicFailures, InFlightReadFailsAndNextIsFlushed) {
  client.read(1, server, &first);
  client.read(1, server, &second);
  strict_nic::fail_next(client_connection, verb::read, verbs_status::retry_exceeded);
  expect_failure(&first, verbs_status::retry_exceeded, "transport retry counter exceeded");
  expect_flush(&second);
  server.wait_for_event(FI_SHUTDOWN);
}

TEST_F(NicFailures, OffsetInsteadOfAddressIsRemoteAccessError) {
  fi_write(client.get_ep(), client.bytes.data(), 1, client.get_descriptor(), 0, 0, server.get_key(), &first);
  expect_failure(&first, verbs_status::remote_access_error, "remote access error");
}

TEST_F(NicFailures, PostCannotBeCancelled) {
  client.receive(10, &first);
  EXPECT_EQ(fi_cancel(&client.get_ep()->fid, &first), -FI_ENOSYS);
}

TEST_F(NicFailures, UnknownConnectionIsRejected) {
  EXPECT_THROW(strict_nic::fail_next({client_connection.local, client_connection.local}, verb::send, 12),
               std::invalid_argument);
}

}  // namespace
}  // namespace weft::test
