// Buffers that cannot be accessed give `bad_address`, and leave the connection usable.

#include <sys/mman.h>
#include <sys/syscall.h>

#include "base/mapped_pages.hpp"
#include "memory/address_space.hpp"
#include "support/channels.hpp"
#include "support/check_syscall.hpp"
#include "support/sandbox.hpp"

namespace weft::test {
namespace {

const error_code bad_address_error = asio::error::fault;
const auto system_page_size = static_cast<std::size_t>(::getpagesize());

/// A mapping of a sparse file.
struct mapped_file {
  explicit mapped_file(std::size_t size) : pages(resize(size), size) {}

  const detail::descriptor& resize(std::size_t size) const {
    check_syscall(::ftruncate(file.get(), static_cast<off_t>(size)), "ftruncate");
    return file;
  }
  [[nodiscard]] asio::mutable_buffer get_buffer() const { return {pages.get_bytes().data(), pages.get_bytes().size()}; }
  void protect_middle_page(int protection) const {
    const asio::mutable_buffer second_half = get_buffer() + get_buffer().size() / 2;
    check_syscall(::mprotect(second_half.data(), system_page_size, protection), "mprotect");
  }

  detail::descriptor file{::memfd_create("bad-address-test", MFD_CLOEXEC)};
  detail::mapped_pages pages;
};

auto throws_bad_address(const std::string& reason) {
  return testing::Throws<setup_error>(
      testing::AllOf(testing::Property(&setup_error::code, Is(bad_address_error)),
                     testing::Property(&setup_error::what, testing::HasSubstr(reason))));
}

class bad_address_loop : public channel_loop {
 public:
  template <class Object>
  void expect_unreadable(connected_pair<Object>& ends, const grant& target, asio::mutable_buffer buffer,
                         const std::string& reason) {
    EXPECT_THAT(wait(ends.client.async_send(buffer, as_pending)), Is(bad_address_error));
    EXPECT_THAT(ends.client.error_text(), testing::HasSubstr(reason));
    EXPECT_THAT(wait(ends.client.async_put(buffer, target.ticket(), 0, as_pending)), Is(bad_address_error));
    EXPECT_THAT(wait(ends.client.async_get(buffer, target.ticket(), 0, as_pending)), Is(bad_address_error));
    EXPECT_THAT([&] { return ends.client.expose(buffer, remote_access::read); }, throws_bad_address(reason));
    EXPECT_THAT([&] { return memory_region(fabric, buffer, remote_access::read); }, throws_bad_address(reason));
    EXPECT_EQ(send_and_receive(ends.client, ends.server, "next"), "next");
  }

  template <class Object>
  void expect_unreadable_ranges(connected_pair<Object> ends) {
    const grant target = ends.server.expose(asio::buffer(valid_memory), remote_access::read_write);
    const mapped_file truncated(valid_memory.size());
    truncated.resize(valid_memory.size() - system_page_size);
    expect_unreadable(ends, target, truncated.get_buffer(), "beyond the end of the mapped file");

    const mapped_file guarded(valid_memory.size());
    guarded.protect_middle_page(PROT_NONE);
    expect_unreadable(ends, target, guarded.get_buffer(), "PROT_NONE");
    expect_unreadable(ends, target, {nullptr, valid_memory.size()}, "address 0x0 is not mapped");
  }

  void expect_unwritable_range(std::size_t size) {
    auto ends = make_channel_pair();
    const mapped_file constant(size);
    constant.protect_middle_page(PROT_READ);
    const asio::mutable_buffer buffer = constant.get_buffer();
    EXPECT_THAT([&] { return ends.server.expose(buffer, remote_access::write); }, throws_bad_address("read-only"));

    const std::string message = make_long_pattern(size);
    const auto sending = ends.client.async_send(asio::buffer(message), as_pending);
    EXPECT_THAT(wait(ends.server.async_receive(buffer, as_pending)), Is(bad_address_error));
    EXPECT_THAT(ends.server.error_text(), testing::HasSubstr("read-only"));
    EXPECT_TRUE(receive(ends.server) == message);
    EXPECT_EQ(wait_for_result(sending), size);
  }

  std::string valid_memory = std::string(std::size_t{2} << 20U, '.');
};

class ChannelBadAddress : public testing::Test, public bad_address_loop {};
class MsgBadAddress : public testing::Test, public bad_address_loop {};

TEST_F(ChannelBadAddress, UnreadableRangeFailsOnlyItsOperation) { expect_unreadable_ranges(make_channel_pair()); }

TEST_F(MsgBadAddress, UnreadableRangeFailsOnlyItsOperation) { expect_unreadable_ranges(make_msg_pair()); }

TEST_F(ChannelBadAddress, ReceiveIntoReadOnlyRangeLeavesMessageQueued) {
  for (const std::size_t size : {std::size_t{128} << 10U, valid_memory.size()}) expect_unwritable_range(size);
}

TEST_F(ChannelBadAddress, ShortRangeThatPeerWouldAccessIsChecked) {
  auto ends = make_channel_pair({.receive_window = 16 << 10});
  const mapped_file guarded(std::size_t{32} << 10U);
  guarded.protect_middle_page(PROT_NONE);
  const asio::mutable_buffer word = asio::buffer(guarded.get_buffer() + guarded.get_buffer().size() / 2, 8);
  EXPECT_THAT([&] { return ends.client.expose(word, remote_access::read); }, throws_bad_address("PROT_NONE"));
  EXPECT_THAT(wait(ends.client.async_send(guarded.get_buffer(), as_pending)), Is(bad_address_error));
  EXPECT_EQ(send_and_receive(ends.client, ends.server, "next"), "next");
}

TEST_F(MsgBadAddress, ShortSendOfUnreadableRangeDeliversNothing) {
  auto ends = make_msg_pair();
  if (ends.client.limits().needs_registration) GTEST_SKIP() << "the call copies a short message";
  const mapped_file guarded(std::size_t{32} << 10U);
  guarded.protect_middle_page(PROT_NONE);
  const auto received = ends.server.async_receive(asio::buffer(valid_memory), as_pending);
  EXPECT_THAT(wait(ends.client.async_send(guarded.get_buffer(), as_pending)), Is(bad_address_error));
  EXPECT_THAT(wait(received), Is(asio::error::eof));
}

TEST(AddressSpace, TracksFileMappingsAndTheirReplacements) {
  const std::size_t size = std::size_t{8} << 20U;  // Too large to be checked by faulting it in.
  const mapped_file file(size);
  const detail::segment bytes = file.pages.get_bytes();
  const detail::segment middle = bytes.subspan(system_page_size, size - 2 * system_page_size);
  detail::address_space addresses;
  ASSERT_FALSE(addresses.find_fault({&bytes, 1}, true));
  ASSERT_NE(::mmap(middle.data(), middle.size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
            MAP_FAILED);
  ASSERT_FALSE(addresses.find_fault({&middle, 1}, false));
  EXPECT_FALSE(addresses.may_map_file({&middle, 1}));
  EXPECT_FALSE(addresses.find_truncation({&bytes, 1}));

  file.resize(0);
  EXPECT_TRUE(addresses.find_truncation({&bytes, 1}, {}, size / 2));
  EXPECT_TRUE(addresses.find_truncation({&bytes, 1}, {0, size / 2}));
  EXPECT_FALSE(addresses.find_truncation({&bytes, 1}, {0, system_page_size}, middle.size()));
}

TEST_F(ChannelBadAddress, EveryBufferOfSequenceIsChecked) {
  auto ends = make_channel_pair();
  const mapped_file truncated(valid_memory.size());
  truncated.resize(valid_memory.size() / 2);
  const asio::mutable_buffer valid_prefix = asio::buffer(truncated.get_buffer(), 100'000);
  const std::vector<asio::mutable_buffer> buffers{asio::buffer(valid_memory), valid_prefix,
                                                  asio::buffer(truncated.get_buffer() + valid_memory.size() / 2, 1),
                                                  valid_prefix};
  EXPECT_THAT(wait(ends.client.async_send(buffers, as_pending)), Is(bad_address_error));
}

TEST_F(MsgBadAddress, CheckDoesNotCommitSparseRange) {
  const mapped_file sparse(std::size_t{1} << 30U);
  const std::size_t page_count = sparse.get_buffer().size() / system_page_size;
  const memory_region region(fabric, sparse.get_buffer(), remote_access::read_write);
  std::vector<unsigned char> residency(page_count);
  check_syscall(::mincore(sparse.get_buffer().data(), sparse.get_buffer().size(), residency.data()), "mincore");
  EXPECT_LE(std::ranges::count(residency, 1), 512);  // At most one huge page.
}

// As on kernels before 6.11, which have no `PROCMAP_QUERY`, and before 5.14, which have no `MADV_POPULATE_READ`.
const child_process_entry old_kernel_check("old-kernel-range-check", [](const child_process_entry::arguments&) {
  for (const long system_call : {SYS_ioctl, SYS_madvise}) {
    forbid_system_call(system_call);
    bad_address_loop test_loop;
    test_loop.expect_unreadable_ranges(test_loop.make_channel_pair());
    test_loop.expect_unwritable_range(test_loop.valid_memory.size());
  }
});

TEST_F(MsgBadAddress, CheckWorksWithoutNewerSystemCalls) {
  if (uses_verbs()) GTEST_SKIP() << "verbs needs ioctl";
  expect_success(old_kernel_check);
}

}  // namespace
}  // namespace weft::test
