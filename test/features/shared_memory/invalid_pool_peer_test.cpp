// A peer that breaks the protocol of mapped pools.

#include <sys/socket.h>

#include "features/shared_memory/mapped_pool_fixture.hpp"
#include "support/check_syscall.hpp"
#include "transport/shm/descriptor_passing.hpp"

namespace weft::test {
namespace {

using detail::shm::pool_exchange;

class InvalidPoolPeer : public MappedPool {
 protected:
  /// Writes a command for slot 0 to the Unix socket of `client`.
  void inject_command(pool_exchange::command type, const detail::descriptor& file) const {
    const std::byte encoded = pool_exchange::encode_command(type, 0);
    detail::shm::send_with_descriptor(detail::descriptor(::dup(client_socket)), {&encoded, 1}, file);
  }

  /// Makes `server` map a pool of `client`, whose request ring stays unused.
  void map_client_pool() {
    grant readable = client.expose(block.buffer(), remote_access::read);
    wait_for_result(server.async_get(asio::buffer(destination), readable.ticket(), 0, as_pending));
    wait_for_result(readable.async_revoke(as_pending));
  }

  void expect_isolated_failure(const char* reason) {
    EXPECT_THAT(get_receive_error(server), Is(error::malformed_frame));
    EXPECT_THAT(server.error_text(), testing::HasSubstr(reason));
    EXPECT_THAT(get_pool_mappings(), testing::IsEmpty());
    channels = std::move(unrelated_channels);
    EXPECT_EQ(count_put_copies(block.buffer()), 1U);
  }

  void expect_invalid_file(const detail::descriptor& file) {
    inject_command(pool_exchange::command::offer, file);
    expect_isolated_failure("is empty, or is not a sealed memfd");
  }

  // Only the client's socket is bound to the channel's name.
  const int client_socket = find_descriptor([](int fd, const std::string& /*target*/) {
    std::array<char, 128> name{};
    socklen_t size = name.size();
    return ::getsockname(fd, reinterpret_cast<sockaddr*>(name.data()), &size) == 0 &&
           std::string_view(name.data(), size).contains("weft-channel");
  });
  const detail::shm::layout memory{get_link_mappings().front().start};
  connected_pair<channel> unrelated_channels = make_channel_pair();
  lease block = make_pool_block(fabric, remote_access::read, 8192);
  std::string destination = std::string(block.size(), '\0');
};

TEST_F(InvalidPoolPeer, ShrinkableFileFailsOnlyItsChannel) {
  const detail::descriptor file = detail::create_memory_file("test", 4096);
  check_syscall(::fcntl(file.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE), "fcntl");
  expect_invalid_file(file);
}

TEST_F(InvalidPoolPeer, WritableFileFailsOnlyItsChannel) {
  const detail::descriptor file = detail::create_memory_file("test", 4096);
  detail::seal_memory_file(file);
  expect_invalid_file(file);
}

TEST_F(InvalidPoolPeer, EmptyFileFailsOnlyItsChannel) { expect_invalid_file(make_pool_file(0)); }

TEST_F(InvalidPoolPeer, DeviceFileFailsOnlyItsChannel) {
  expect_invalid_file(detail::descriptor(::open("/dev/null", O_RDONLY | O_CLOEXEC)));
}

TEST_F(InvalidPoolPeer, OfferForUsedSlotFailsOnlyItsChannel) {
  map_client_pool();
  inject_command(pool_exchange::command::offer, make_pool_file(1));
  expect_isolated_failure("slot 0, which is in use");
}

TEST_F(InvalidPoolPeer, UnsolicitedResponseFailsOnlyItsChannel) {
  inject_command(pool_exchange::command::accept, make_pool_file(1));
  expect_isolated_failure("matches no offer");
}

TEST_F(InvalidPoolPeer, UnknownCommandFailsOnlyItsChannel) {
  inject_command(pool_exchange::command{15}, make_pool_file(1));
  expect_isolated_failure("command 0xf0");
}

TEST_F(InvalidPoolPeer, ReferenceBeyondEndOfFileFailsOnlyItsChannel) {
  namespace shm = detail::shm;
  map_client_pool();
  const grant writable = server.expose(asio::buffer(destination), remote_access::write);
  std::array<std::byte, 36> request{};
  detail::byte_writer(request.data())(
      detail::copy_access::message_type::put_by_reference, memory.get_state(shm::side::client).bulk.load(),
      detail::access::value(writable.ticket()).range.grant, std::uint16_t{1},
      reinterpret_cast<std::uint64_t>(destination.data()), std::uint32_t{8192}, std::uint8_t{0}, std::uint64_t{1});
  shm::ring_writer(memory.get_ring(shm::side::client, shm::ring_kind::requests)).write(request);
  send(server, "wake up");
  expect_isolated_failure("8192 bytes at offset 1 are outside the peer's pool of 8192 bytes");
}

}  // namespace
}  // namespace weft::test
