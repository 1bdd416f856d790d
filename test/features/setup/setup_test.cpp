// Addresses, and making a fabric.

#include <weft/detail/default_fabric.hpp>

#include <rapidcheck/gtest.h>

#include <cstdlib>
#include <unordered_set>

#include "support/child_process_entry.hpp"
#include "support/fixture.hpp"

namespace weft::test {
namespace {

using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

TEST(Address, ParsesCommonNotations) {
  const std::pair<const char*, const char*> valid_inputs[] = {
      {"192.168.1.17:12345", "192.168.1.17:12345"},
      {" \t192.168.1.17:80\r\n", "192.168.1.17:80"},
      {"[::1]:80", "[::1]:80"},
      {"[FE80:0:0::AB]:65535", "[fe80::ab]:65535"},
      {"[fe80::1%eth0]:80", "[fe80::1%eth0]:80"},
      {"[::]:0", "[::]:0"},
      {"*:80", "0.0.0.0:80"},
      {":80", "0.0.0.0:80"},
      {"LocalHost:80", "localhost:80"},
      {"Node-7.Example:80", "node-7.example:80"},
      {"fi_ns://Node", "fi_ns://Node"},
      {"'fi_ns://a,b/'", "fi_ns://a,b/"},
      {"\"node1:7000\"\n", "node1:7000"},
      {"' [::1]:80 '", "[::1]:80"},
      {"\u201Cnode1:7000\u201D", "node1:7000"},
      {"<node1:7000>", "node1:7000"},
      {"\uFEFFnode1:7000\u00A0\u200B", "node1:7000"},
      {"node1:7000/", "node1:7000"},
      {"[127.0.0.1]:80", "127.0.0.1:80"},
      {"tcp:7000", "tcp:7000"},
  };
  for (const auto& [input, expected] : valid_inputs) {
    error_code ec;
    EXPECT_EQ(address::parse(input, ec).to_string(), expected) << input;
    EXPECT_THAT(ec, Is(success)) << input;
  }
}

TEST(Address, RejectsInvalidTextWithReason) {
  const std::pair<std::string, const char*> invalid_inputs[] = {
      {"", "empty"},
      {"localhost", "port"},
      {"localhost:", "port"},
      {"localhost:65536", "65535"},
      {"host:-1", "port"},
      {"host:80x", "port"},
      {"host:http", "port"},
      {"host:99999999999999999999", "port"},
      {"::1:80", "bracket"},
      {"[::1]", "port"},
      {"[::1:80", "]"},
      {"[::g]:80", "IPv6"},
      {"1.2.3.256:80", "IPv4"},
      {"1.2.3:80", "IPv4"},
      {"two words:80", "space"},
      {std::string("a\0b:80", 6), "control"},
      {std::string(300, 'a') + ":80", "long"},
  };
  for (const auto& [input, reason] : invalid_inputs) {
    const std::string& text = input;
    EXPECT_THAT([&] { address::parse(text); }, ThrowsMessage<setup_error>(HasSubstr(reason))) << printable(text);
    error_code ec;
    EXPECT_EQ(address::parse(text, ec), address());
    EXPECT_THAT(ec, Is(asio::error::invalid_argument)) << printable(text);
  }
}

TEST(Address, NamesSurroundingSyntaxInsteadOfBlamingIpv6) {
  const std::pair<const char*, const char*> invalid_inputs[] = {
      {"node1:7000,node2:7000", "list"},
      {"node1:7000 node2:7000", "list"},
      {"node1:7000\nnode2:7000\n", "list"},
      {"[::1]:7000;[::2]:7000", "list"},
      {"[\"a:1\", \"b:2\"]", "list"},
      {"node1:7000,", "trailing ','"},
      {"node[1-4,7]:7000", "host range"},
      {"tcp:127.0.0.1:7000", "scheme such as \"tcp:\""},
      {"tcp:[::1]:7000", "scheme such as \"tcp:\""},
      {"tcp:node1", "scheme such as \"tcp:\""},
      {"psm3:node1:7000", "scheme such as \"psm3:\""},
      {"HTTP://node1:7000/", "scheme such as \"http://\""},
      {"//node1:7000", "leading \"//\""},
      {"user@node1:7000", "user name"},
      {"user:secret@node1:7000", "user name"},
      {"node1:7000/path", "\"/path\""},
      {"10.0.0.1/24:7000", "prefix length"},
      {"node1:7000 # server", "comment"},
      {"\"node1:7000", "quote"},
      {"''", "quote"},
      {"node1 7000", "white space"},
      {"node1: 7000", "white space"},
      {"SERVER=node1:7000", "\"SERVER=\""},
      {"${HOST}:7000", "variable"},
      {"node1::7000", "too many colons"},
      {"10.0.0.1::7000", "too many colons"},
      {"node1:7000:7001", "colons|includes a port"},
      {"node1\uFF1A7000", "non-ASCII"},
      {"\xff\xfen", "UTF-16"},
      {"[node1:7000]", "brackets|includes a port"},
  };
  for (const auto& [input, reason] : invalid_inputs) {
    const auto names_reason = ThrowsMessage<setup_error>(testing::AllOf(
        testing::ContainsRegex(std::string("not an address: .*(") + reason + ")"), Not(HasSubstr("IPv6"))));
    EXPECT_THAT([&] { address::parse(input); }, names_reason) << printable(input);
    // Programs pass text that may lack a port as a host.
    EXPECT_THAT([&] { address(input, 0); }, names_reason) << printable(input);
  }
  EXPECT_THAT([] { address("node1:7000", 1); }, ThrowsMessage<setup_error>(HasSubstr("includes a port")));
  EXPECT_THAT([] { address::parse("7000"); }, ThrowsMessage<setup_error>(HasSubstr("only a port")));
}

TEST(Address, EscapesQuotedInput) {
  EXPECT_THAT([] { address::parse("\x1b[2J:80"); }, ThrowsMessage<setup_error>(Not(HasSubstr("\x1b"))));
}

TEST(Address, HasValueSemantics) {
  const address loopback(asio::ip::tcp::endpoint(asio::ip::address_v6::loopback(), 80));
  EXPECT_EQ(loopback.host(), "::1");
  EXPECT_EQ(loopback.port(), 80);
  EXPECT_EQ((std::unordered_set{loopback, address("[::1]", 80), address("0::1", 80), address("::1", 81)}.size()), 2);
  EXPECT_EQ(address("", 80), address("*", 80));
}

RC_GTEST_PROP(Address, ParsedAddressRoundTripsThroughText, (std::uint16_t port)) {
  const auto host =
      *rc::gen::resize(12, rc::gen::container<std::string>(rc::gen::elementOf(std::string("01fA:.[]%* -/"))));
  error_code ec;
  const address parsed = address::parse(host + ':' + std::to_string(port), ec);
  if (ec) {
    RC_ASSERT(ec == asio::error::invalid_argument);
  } else {
    RC_ASSERT(address::parse(parsed.to_string()) == parsed);
  }
}

using Fabric = FabricTest;

TEST_F(Fabric, IsSharedHandle) {
  const weft::fabric copy = fabric;  // NOLINT(performance-unnecessary-copy-initialization)
  EXPECT_TRUE(copy == fabric);
  EXPECT_FALSE(weft::fabric(context.get_executor(), make_test_options()) == fabric);
  EXPECT_TRUE(copy.get_executor() == asio::any_io_executor(context.get_executor()));
}

TEST_F(Fabric, ReportsUnknownProviderOrInterface) {
  auto make_fabric = [&](fabric_options options) { return weft::fabric(context.get_executor(), std::move(options)); };
  EXPECT_THAT([&] { make_fabric({.provider = "nonexistent"}); }, ThrowsMessage<setup_error>(HasSubstr("nonexistent")));
  EXPECT_THAT([&] { make_fabric({.provider = get_test_provider(), .interfaces = {"absent0"}}); },
              ThrowsMessage<setup_error>(HasSubstr("absent0")));
}

TEST_F(Fabric, FailedFabricFailsLaterOperations) {
  error_code ec;
  const weft::fabric broken(context.get_executor(), {.provider = "nonexistent"}, ec);
  EXPECT_THAT(ec, Is(error::no_provider));
  EXPECT_THROW(msg_listener(broken, get_ephemeral_address()), setup_error);
  msg_endpoint endpoint(broken);
  EXPECT_THAT(wait(endpoint.async_connect({get_server_host(), 1}, as_pending)), Is(error::no_provider));
}

TEST_F(Fabric, RequiresIoContext) {
  asio::thread_pool pool(1);
  EXPECT_THAT([&] { weft::fabric(pool.get_executor(), make_test_options()); },
              ThrowsMessage<setup_error>(HasSubstr("io_context")));
  EXPECT_THROW(weft::fabric(asio::make_strand(pool), make_test_options()), setup_error);
  EXPECT_THROW(weft::fabric(asio::any_io_executor(), make_test_options()), setup_error);
  const auto tracked = asio::execution::outstanding_work_t::tracked;
  EXPECT_THROW(weft::fabric(asio::require(pool.get_executor(), tracked), make_test_options()), setup_error);
  EXPECT_THROW(weft::fabric(asio::system_executor(), make_test_options()), setup_error);
  EXPECT_NO_THROW(weft::fabric(asio::require(context.get_executor(), tracked), make_test_options()));
}

/// Hides the type of its inner executor, as Asio's `trampoline<any_io_executor>` does.
struct opaque_executor {
  [[nodiscard]] asio::execution_context& query(asio::execution::context_t property) const noexcept {
    return asio::query(inner, property);
  }
  [[nodiscard]] opaque_executor require(asio::execution::blocking_t::never_t property) const {
    return {asio::require(inner, property)};
  }
  void execute(auto function) const { inner.execute(std::move(function)); }
  bool operator==(const opaque_executor&) const noexcept = default;

  asio::any_io_executor inner;
};

TEST_F(Fabric, RequiresProofThatContextIsIoContext) {
  asio::thread_pool pool(1);
  const opaque_executor on_pool{pool.get_executor()};
  EXPECT_THROW(weft::fabric(on_pool, make_test_options()), setup_error);
  EXPECT_THROW(weft::fabric(asio::make_strand(on_pool), make_test_options()), setup_error);
  EXPECT_THROW(detail::default_fabric::get_or_create(on_pool), setup_error);
  // The fixture's fabric has proved the type of this context.
  EXPECT_NO_THROW(weft::fabric(opaque_executor{context.get_executor()}, make_test_options()));

  const auto open_on_new_context = [](auto adapt) {
    asio::io_context new_context;
    EXPECT_NO_THROW(weft::fabric(adapt(new_context.get_executor()), make_test_options()));
  };
  open_on_new_context([](auto executor) { return asio::make_strand(executor); });
  open_on_new_context([](asio::any_io_executor executor) { return asio::make_strand(executor); });
  open_on_new_context([](asio::any_io_executor executor) { return asio::make_strand(asio::make_strand(executor)); });
#if __has_include(<boost/asio/trampoline.hpp>)
  const asio::any_io_executor erased_pool = pool.get_executor();
  EXPECT_THROW(weft::fabric(asio::make_trampoline(erased_pool, 4), make_test_options()), setup_error);
  open_on_new_context([](auto executor) { return asio::make_trampoline(executor, 4); });
  open_on_new_context([](asio::any_io_executor executor) { return asio::make_trampoline(executor, 4); });
#endif
}

TEST_F(Fabric, UnsupportedExecutorFailsConstructionAndLaterOperations) {
  asio::thread_pool pool(1);
  error_code ec;
  const weft::fabric broken(pool.get_executor(), make_test_options(), ec);
  EXPECT_THAT(ec, Is(asio::error::invalid_argument));
  EXPECT_THROW(msg_listener(broken, get_ephemeral_address()), setup_error);
  EXPECT_THROW(rdm_endpoint(broken, get_ephemeral_address()), setup_error);
  channel client(broken);
  error_code connected;
  client.async_connect(address(get_server_host(), 1), [&](error_code result) { connected = result; });
  pool.join();
  EXPECT_THAT(connected, Is(asio::error::invalid_argument));
}

TEST_F(Fabric, SelectsBestProviderAndAcceptsOthers) {
  const weft::fabric default_fabric(context.get_executor());
  msg_listener listener(default_fabric, get_ephemeral_address());
  msg_endpoint default_endpoint(default_fabric);
  EXPECT_EQ(connect(default_endpoint, listener).provider(), get_test_provider());

  msg_endpoint tcp_endpoint(weft::fabric(context.get_executor(), {.provider = "tcp"}));
  msg_endpoint server = connect(tcp_endpoint, listener);
  EXPECT_EQ(server.provider(), "tcp");
  EXPECT_EQ(send_and_receive(tcp_endpoint, server, "hello"), "hello");
}

TEST_F(Fabric, UsesOnlyConfiguredInterfaces) {
  const route allowed = get_routes()[0];
  const weft::fabric restricted_fabric(context.get_executor(),
                                       {.provider = get_test_provider(), .interfaces = {allowed.client}});
  EXPECT_THAT([&] { msg_listener(restricted_fabric, get_ephemeral_address()); },
              ThrowsMessage<setup_error>(HasSubstr("interfaces")));
  msg_listener listener(fabric, get_ephemeral_address());
  msg_endpoint client(restricted_fabric);
  EXPECT_EQ(connect(client, listener).remote_address().host(), allowed.client);
}

}  // namespace
}  // namespace weft::test
