// On the strict NIC, each message needs a posted receive.

#include "stress/strict_nic/raw_endpoint.hpp"

namespace weft::test {
namespace {

using testing::IsEmpty;

std::string make_hello(char major, char minor) { return std::string("weft") + major + minor + "and the rest"; }

class NicReceives : public NicTest {
 protected:
  const std::string hello = make_hello(2, 0);
  raw_endpoint client;
  raw_endpoint server;
};

TEST_F(NicReceives, EachSendConsumesOneReceive) {
  connect_raw_pair(client, server, {hello, hello, 2});
  EXPECT_TRUE(strict_nic::get_connections().at(0).counts_receives);
  client.send(100);
  fi_inject(client.get_ep(), "x", 1, 0);
  EXPECT_THAT(violations.take(), IsEmpty());
  client.send(1);
  EXPECT_THAT(violations.take(), is_single_violation("finds no receive posted"));

  // The first receive matches the message that arrived early.
  server.receive(100);
  server.receive(100);
  client.send(1);
  EXPECT_THAT(violations.take(), IsEmpty());
  fi_inject(client.get_ep(), "x", 1, 0);
  EXPECT_THAT(violations.take(), is_single_violation("finds no receive posted"));
}

TEST_F(NicReceives, MessageMustFitNextReceive) {
  connect_raw_pair(client, server, {hello, hello});
  client.receive(10);
  client.receive(1000);
  server.send(11);
  EXPECT_THAT(violations.take(), is_single_violation("is longer than its receive of 10"));
  const fi_cq_err_entry failed = client.wait_for_completion();
  EXPECT_EQ(failed.err, FI_EIO);
  EXPECT_EQ(failed.prov_errno, strict_nic::verbs_status::local_length_error);
}

TEST_F(NicReceives, ServerSendRequiresReceiveBeforeClientSeesConnected) {
  server.other = &client;
  client.connect(server.listen(), hello);
  server.open_endpoint(*server.wait_for_request());
  server.accept(hello);
  server.wait_for_event(FI_CONNECTED);
  server.send(1);
  EXPECT_THAT(violations.take(), is_single_violation("finds no receive posted"));
}

TEST_F(NicReceives, ReceivePostedAfterAcceptIsTooLateIfClientSendsFirst) {
  connect_raw_pair(client, server, {hello, hello});
  server.receive(100);
  client.send(1);
  EXPECT_THAT(violations.take(), is_single_violation("posted after fi_accept"));
}

TEST_F(NicReceives, ReceivePostedAfterAcceptIsInTimeIfServerSendsFirst) {
  connect_raw_pair(client, server, {hello, hello});
  client.receive(100);
  server.receive(100);
  server.send(1);
  client.wait_for_completion();
  client.send(1);
  EXPECT_THAT(violations.take(), IsEmpty());
}

TEST_F(NicReceives, NoReceiveIsRequiredAfterPeerCloses) {
  connect_raw_pair(client, server, {hello, hello});
  server.endpoint.reset();
  client.send(1);
  EXPECT_THAT(violations.take(), IsEmpty());
}

TEST_F(NicReceives, ReceivesAreCountedOnlyWithCreditHellosOrSetting) {
  const auto count_violations = [&](const std::string& request, const std::string& acceptance) {
    raw_endpoint local;
    raw_endpoint remote;
    connect_raw_pair(local, remote, {request, acceptance});
    local.send(1);
    remote.send(1);
    return violations.take().size();
  };
  EXPECT_EQ(count_violations(hello, make_hello(2, 1)), 2);
  for (const std::string& other : {make_hello(2, '\xff'), make_hello(1, 1), hello.substr(0, 5), std::string()}) {
    EXPECT_EQ(count_violations(hello, other), 0);
    EXPECT_EQ(count_violations(other, hello), 0);
  }
  strict_nic::emulate_nic({.count_all_receives = true});
  EXPECT_EQ(count_violations("", ""), 2);
}

}  // namespace
}  // namespace weft::test
