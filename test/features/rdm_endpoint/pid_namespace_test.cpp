// Two containers that share /dev/shm, and whose processes both have pid 1 and the same memory layout.

#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "support/network.hpp"

namespace weft::test {
namespace {

/// Both processes run this entry, so that their memory layouts are identical.
const child_process_entry container_process(
    "rdm-container-process", [](const child_process_entry::arguments& arguments) {
      const bool is_owner = arguments.at(0) == "owner";
      const bool use_introductions = arguments.at(1) == "introduced";
      static std::array<char, 100'000> memory;
      memory.fill(is_owner ? 'o' : 'r');
      rdm_loop self("shm");
      rdm_endpoint endpoint = self.open({.introductions = use_introductions, .zero_copy = true});
      const grant exposed = endpoint.expose(asio::buffer(memory), remote_access::read);
      child_process_entry::print_line(endpoint.local_address().to_string());
      child_process_entry::print_line(exposed.ticket().to_string());
      if (is_owner) return void(self.receive(endpoint, match::tag(0)));

      const peer owner = endpoint.add_peer(address::parse(arguments.at(2)));
      std::string received(memory.size(), '-');
      const error_code ec =
          self.wait(endpoint.async_get(asio::buffer(received), owner, ticket::parse(arguments.at(3)), 0, as_pending));
      child_process_entry::print_line(ec ? endpoint.error_text() : received.substr(0, 3));
      self.send(endpoint, owner, "done");
      if (!use_introductions) return;
      // No flush: the owner may have exited, and a flush would wait for it to restart.
      EXPECT_EQ(self.wait_for_event(endpoint).kind, peer_event::joined);
      EXPECT_EQ(self.wait_for_event(endpoint).kind, peer_event::left);
    });

std::string get_between_containers(const std::string& kind) {
  const auto make_container_command = [&](const child_process_entry::arguments& arguments) {
    std::vector<std::string> command{"unshare", "--pid", "--kill-child", "setarch", "-R"};
    std::ranges::copy(container_process.make_command(arguments), std::back_inserter(command));
    return command;
  };
  process owner(make_container_command({"owner", kind}));
  const std::string owner_address = owner.read_line();
  process reader(make_container_command({"reader", kind, owner_address, owner.read_line()}));
  reader.read_line();
  reader.read_line();
  std::string result = reader.read_line();
  EXPECT_EQ(owner.wait().status, 0);
  EXPECT_EQ(reader.wait().status, 0);
  return result;
}

class RdmPidNamespaces : public testing::Test {
  void SetUp() override {
    SKIP_WITHOUT_NAMESPACES();
    if (uses_verbs()) GTEST_SKIP() << "covered by the tcp run";
    if (process({"setarch", "-R", "true"}).wait().status != 0)
      GTEST_SKIP() << "cannot disable address space randomization";
  }
};

TEST_F(RdmPidNamespaces, GetReturnsOwnerMemory) { EXPECT_EQ(get_between_containers("introduced"), "ooo"); }

TEST_F(RdmPidNamespaces, GetFailsWithoutIntroductions) {
  EXPECT_THAT(get_between_containers("plain"), testing::HasSubstr("FI_SHM_DISABLE_CMA"));
}

}  // namespace
}  // namespace weft::test
