// How the accesses on shared memory are split into requests.

#include "transport/copy_access.hpp"
#include "support/fixture.hpp"

namespace weft::test {
namespace {

using detail::copy_access;

class request_counter final : copy_access::owner, public copy_access {
 public:
  request_counter()
      : copy_access({.max_data_size = 32'768, .max_segments = 64, .max_referenced_size = 65'536}, *this, stats_) {}

  /// For a get into `buffer_count` buffers, which are extents or have one contiguous source.
  std::size_t count_requests(std::size_t buffer_count, std::size_t buffer_size, bool are_extents) {
    std::vector<std::byte> bytes(buffer_size);
    const std::vector<detail::segment> buffers(buffer_count, bytes);
    const std::vector<std::uint64_t> offsets(are_extents ? buffer_count : 0);
    detail::rma_transfer op;
    op.kind = detail::transfer::opcode::get;
    op.buffers = buffers;
    op.offsets = offsets;
    op.size = buffer_count * buffer_size;
    start(detail::rail_number::main, op);
    std::size_t count = 0;
    while (send_next() > 0) ++count;
    cancel(detail::rail_number::main);
    return count;
  }

 private:
  std::byte* reserve(bool /*is_reply*/, std::size_t size) override {
    request_.resize(size);
    return request_.data();
  }
  void commit(bool /*is_reply*/, std::size_t /*size*/) override {}
  [[nodiscard]] bool is_rail_open(detail::rail_number /*rail*/) const noexcept override { return true; }
  std::optional<detail::grant_view> find_region(detail::rail_number /*rail*/, detail::rma_address /*first*/,
                                                std::size_t /*size*/, remote_access /*required*/) override {
    return std::nullopt;
  }
  void on_access_complete(detail::rail_number /*rail*/, detail::transfer& /*op*/) override {}

  traffic_stats stats_;
  std::vector<std::byte> request_;
};

TEST(CopyAccess, OnlySmallExtentsShareRequests) {
  request_counter access;
  const std::size_t min_size = copy_access::min_referenced_size;
  EXPECT_EQ(access.count_requests(128, 100, true), 2);
  EXPECT_EQ(access.count_requests(64, 1000, true), 2);
  EXPECT_EQ(access.count_requests(10, min_size, true), 10);
  EXPECT_EQ(access.count_requests(10, 100, false), 10);
}

}  // namespace
}  // namespace weft::test
