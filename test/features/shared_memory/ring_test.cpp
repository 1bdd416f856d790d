// Unit tests of the shared-memory ring and file.

#include <rapidcheck.h>
#include <sys/mman.h>

#include <deque>

#include "support/fixture.hpp"
#include "transport/shm/layout.hpp"
#include "transport/shm/mapping.hpp"

namespace weft::test {
namespace {

namespace shm = detail::shm;
using shm::ring_memory;

struct test_ring {
  std::optional<std::string> read() {
    const auto record = reader.peek();
    if (!record) return std::nullopt;
    std::string bytes(detail::to_text(*record));
    reader.pop(*record);
    return bytes;
  }

  detail::mapped_pages memory{shm::layout::size};
  ring_memory ring = shm::layout(memory.get_bytes().data()).get_ring(shm::side::client, shm::ring_kind::packets);
  shm::ring_writer writer{ring};
  shm::ring_reader reader{ring};
};

TEST(RecordRing, PreservesRecordsInOrderAndNeverDeadlocks) {
  EXPECT_TRUE(rc::check([] {
    const auto sizes = rc::gen::resize(100, rc::gen::inRange<std::size_t>(0, ring_memory::max_record_size + 1));
    const std::string source = make_long_pattern(ring_memory::max_record_size + 200);
    test_ring fixture;
    std::deque<std::string_view> unread;
    for (std::size_t step = 0; step < 200; ++step) {
      const std::string_view record = std::string_view(source).substr(step, *sizes >> (step % 3 * 4));
      while (!fixture.writer.write(detail::to_bytes(record))) {
        RC_ASSERT(!unread.empty());
        RC_ASSERT(fixture.read() == std::optional(std::string(unread.front())));
        unread.pop_front();
      }
      unread.push_back(record);
    }
    for (const std::string_view record : unread) RC_ASSERT(fixture.read() == std::optional(std::string(record)));
    RC_ASSERT(!fixture.read());
  }));
}

TEST(RecordRing, StaleDataIsNeverParsedAsRecord) {
  test_ring fixture;
  // The second cache line of the first record holds what would be a valid header after the ring wraps.
  std::string forged(200, '\0');
  const std::uint64_t header = std::uint64_t{ring_memory::get_stamp(ring_memory::capacity + detail::cache_line_size)}
                               << 32U;
  std::memcpy(forged.data() + detail::cache_line_size - ring_memory::header_size, &header, sizeof header);
  ASSERT_TRUE(fixture.writer.write(detail::to_bytes(forged)));
  ASSERT_EQ(fixture.read(), forged);
  while (fixture.writer.get_position() <= ring_memory::capacity) {
    ASSERT_TRUE(fixture.writer.write(detail::to_bytes("x")));
    ASSERT_EQ(fixture.read(), "x");
  }
  EXPECT_EQ(fixture.read(), std::nullopt);
}

TEST(LinkFile, UnsealedOrShortFileIsRejected) {
  const detail::descriptor unsealed(::memfd_create("test", MFD_ALLOW_SEALING));
  ASSERT_EQ(::ftruncate(unsealed.get(), shm::layout::size), 0);
  EXPECT_THROW(shm::map_link_file(unsealed), detail::failure);
  ASSERT_EQ(::ftruncate(unsealed.get(), 4096), 0);
  ASSERT_EQ(::fcntl(unsealed.get(), F_ADD_SEALS, F_SEAL_SHRINK), 0);
  EXPECT_THROW(shm::map_link_file(unsealed), detail::failure);
  EXPECT_NE(::ftruncate(shm::make_link_file().get(), 0), 0);
}

}  // namespace
}  // namespace weft::test
