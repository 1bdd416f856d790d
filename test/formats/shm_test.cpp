#include <gtest/gtest.h>

#include "base/mapped_pages.hpp"
#include "channel/protocol/hello.hpp"
#include "formats/recording.hpp"
#include "transport/shm/pool_exchange.hpp"

namespace weft::detail::shm {
namespace {

class SharedMemoryVersion2 : public testing::Test {
 protected:
  const std::map<std::string, std::string> recorded = formats::read_recording(2, "channel-shm.hex");
  const mapped_pages memory{layout::size};
  const layout view{memory.get_bytes().data()};
};

TEST_F(SharedMemoryVersion2, Hello) {
  const auto request = protocol::hello::decode(recorded.at("hello"));
  EXPECT_EQ(request.upgrade, protocol::hello::transport_upgrade::shm_requested);
  EXPECT_EQ(request.host_id, 0xabcd);
  EXPECT_EQ(request.encode(), recorded.at("hello"));
  EXPECT_LE(request.encode().size(), 55U) << "the private data limit of verbs";
}

TEST_F(SharedMemoryVersion2, Layout) {
  const auto get_offset = [&](const void* address) {
    return static_cast<const std::byte*>(address) - memory.get_bytes().data();
  };
  const side_state& server = view.get_state(side::server);
  EXPECT_EQ(layout::size, 6'619'136U);
  EXPECT_EQ(get_offset(&server.is_asleep), 768);
  EXPECT_EQ(get_offset(&server.bulk), 896);
  EXPECT_EQ(get_offset(view.get_ring(side::client, ring_kind::requests).consumed), 1152);
  EXPECT_EQ(get_offset(view.get_ring(side::server, ring_kind::requests).bytes), 1'376'256);
  EXPECT_EQ(get_offset(view.get_queue(side::client).consumed), 1408);
  EXPECT_EQ(get_offset(view.get_queue(side::server).blocks), 4'325'376);
}

TEST_F(SharedMemoryVersion2, PoolCommands) {
  using enum pool_exchange::command;
  std::vector<std::byte> encoded;
  for (const auto type : {offer, accept, decline, release}) encoded.push_back(pool_exchange::encode_command(type, 3));
  EXPECT_EQ(to_text(encoded), recorded.at("commands"));
}

TEST_F(SharedMemoryVersion2, Records) {
  if (std::endian::native != std::endian::little) GTEST_SKIP() << "the memory has the host's byte order";
  const ring_memory ring = view.get_ring(side::client, ring_kind::packets);
  ring_writer writer(ring);
  writer.write(to_bytes("first"));
  writer.write(to_bytes("hi"));
  EXPECT_EQ(to_text({ring.bytes + 64, 10}), recorded.at("record"));

  // Its memory is at offset 8 of the pool in slot 7.
  struct pool_owner final : copy_access::owner, pool_directory {
    [[nodiscard]] bool is_rail_open(rail_number /*rail*/) const noexcept override { return true; }
    std::optional<grant_view> find_region(rail_number /*rail*/, rma_address /*first*/, std::size_t /*size*/,
                                          remote_access /*required*/) override {
      return grant_view{block, remote_access::read, 5};
    }
    void on_access_complete(rail_number /*rail*/, transfer& /*op*/) override {}
    pool_lookup export_range(const_segment /*bytes*/) override { return {pool_reference{7, 8}}; }
    [[nodiscard]] const_segment get_peer_pool(std::size_t /*slot*/) const noexcept override { return {}; }

    std::array<std::byte, 4096> block{};
  } owner;
  traffic_stats stats;
  ring_access client(view, side::client, owner, owner, stats);
  ring_access server(view, side::server, owner, owner, stats);
  std::string data = "data";
  const std::array<segment, 2> buffers{std::as_writable_bytes(std::span(data)), owner.block};
  std::array<rma_transfer, 3> accesses;
  const auto start_access = [&](rma_transfer& op, transfer::opcode kind, const segment& buffer) {
    op.kind = kind;
    op.buffers = {&buffer, 1};
    op.size = buffer.size();
    op.remote = {5, 6};
    client.start(rail_number{2}, op);
    client.send_requests();
  };
  const auto pop_record = [](ring_reader& reader) {
    const const_segment record = reader.peek().value_or(const_segment());
    reader.pop(record);
    return to_text(record);
  };
  start_access(accesses[0], transfer::opcode::put, buffers[0]);
  EXPECT_EQ(pop_record(server.requests_in), recorded.at("put"));
  start_access(accesses[1], transfer::opcode::put, buffers[1]);
  EXPECT_EQ(pop_record(server.requests_in), recorded.at("put-by-reference"));
  start_access(accesses[2], transfer::opcode::get, buffers[1]);
  server.serve_requests();
  EXPECT_EQ(pop_record(client.replies_in), recorded.at("reply-by-reference"));
}

}  // namespace
}  // namespace weft::detail::shm
