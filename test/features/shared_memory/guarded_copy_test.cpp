// Memory that its owner reclaims while a peer copies it from a mapped pool.

#include "transport/shm/guarded_copy.hpp"

#include <sys/mman.h>

#include <csignal>
#include <thread>

#include "features/shared_memory/mapped_pool_fixture.hpp"
#include "support/check_syscall.hpp"

namespace weft::test {
namespace {

/// `owner` has the pool. `reader` belongs to another event loop, which a page fault suspends in the middle of a copy.
class SuspendedPoolReader : public testing::Test, public local_loop {
 protected:
  void SetUp() override {
    channel_listener listener(fabric, get_ephemeral_address());
    const auto accepted = listener.async_accept(as_pending);
    wait_with_reader(reader.async_connect(listener.local_address(), as_pending));
    wait_with_reader(accepted);
    owner = std::move(accepted.value());
  }

  void wait_with_reader(const pending_base& operation) {
    const auto work = asio::make_work_guard(reader_loop.context);
    run_until([&] {
      reader_loop.context.restart();
      reader_loop.context.poll();
      return operation.is_done();
    });
  }

  /// Creates `block`, and maps its pool. The reader's next copy from it stops halfway, until `take_back` has returned
  /// and the block has been overwritten.
  void prepare_block(const std::function<void()>& take_back, std::size_t size = large_message_size) {
    block = buffer_pool(fabric, 1, size, remote_access::read).try_acquire();
    std::memset(block.data(), 'n', size);
    destination.resize(size);
    const auto received = reader.async_receive(asio::buffer(destination), as_pending);
    wait_with_reader(owner.async_send(block.buffer(), as_pending));
    wait_with_reader(received);
    std::ranges::fill(destination, 'o');

    const auto page_size = static_cast<std::size_t>(::getpagesize());
    fault_offset = (size / 2 / page_size | 1U) * page_size;  // Not at the start of a request.
    std::byte* const page = get_pool_mappings().at(0) + fault_offset;
    on_fault = [=, this] {
      ::sigaction(SIGSEGV, &original_action_, nullptr);
      ::mprotect(page, page_size, PROT_READ);
      std::jthread(take_back).join();  // This thread is inside the reader's event loop.
      std::memset(block.data(), 'x', size);
    };
    struct sigaction action{};
    action.sa_handler = [](int /*signal*/) { on_fault(); };
    check_syscall(::sigaction(SIGSEGV, &action, &original_action_), "sigaction");
    check_syscall(::mprotect(page, page_size, PROT_NONE), "mprotect");
  }

  void expect_each_byte_old_or_new() {
    EXPECT_EQ(block.data()[0], std::byte{'x'});
    EXPECT_EQ(destination.find_first_not_of("no"), std::string::npos);
    EXPECT_EQ(destination[fault_offset - 1024], 'n');
    EXPECT_EQ(destination[fault_offset], 'o');
  }

  void expect_usable_channel() {
    const auto received = reader.async_receive(as_pending);
    wait_with_reader(owner.async_send(asio::buffer("next", 4), as_pending));
    wait_with_reader(received);
    EXPECT_TRUE(received.value().text() == "next");
  }

  /// Returns the error of a get, during which `take_back` runs.
  error_code interrupt_get(const std::function<void()>& take_back) {
    prepare_block(take_back);
    exported = owner.expose(block.buffer(), remote_access::read);
    const auto get = reader.async_get(asio::buffer(destination), exported.ticket(), 0, as_pending);
    wait_with_reader(get);
    expect_each_byte_old_or_new();
    return get.error();
  }

  /// Returns the error of a send of `size` bytes, which is cancelled while the reader copies it.
  error_code interrupt_send(std::size_t size) {
    prepare_block([this] { cancel_transfer(); }, size);
    received_size = reader.async_receive(asio::buffer(destination), as_pending);
    wait_with_reader(transfer = owner.async_send(block.buffer(), as_pending));
    return transfer.error();
  }

  void cancel_transfer() {
    transfer.cancel();
    wait(transfer);
  }

  static inline std::function<void()> on_fault;

  local_loop reader_loop;
  channel reader{reader_loop.fabric};
  channel owner{fabric};
  lease block;
  std::string destination;
  std::size_t fault_offset = 0;
  grant exported;
  pending<error_code, std::size_t> transfer;
  pending<error_code, std::size_t> received_size;

 private:
  struct sigaction original_action_{};
};

TEST_F(SuspendedPoolReader, GetReadsNothingAfterGrantIsDropped) {
  EXPECT_THAT(interrupt_get([&] { exported = {}; }), Is(asio::error::access_denied));
  expect_usable_channel();
}

TEST_F(SuspendedPoolReader, GetReadsNothingAfterRevoke) {
  EXPECT_THAT(interrupt_get([&] { wait_for_result(exported.async_revoke(as_pending)); }),
              Is(asio::error::access_denied));
  expect_usable_channel();
}

TEST_F(SuspendedPoolReader, GetReadsNothingAfterCloseAndDrop) {
  EXPECT_TRUE(interrupt_get([&] {
    owner.close();
    exported = {};
  }));
}

TEST_F(SuspendedPoolReader, CancelledPutWritesNoReusedByte) {
  prepare_block([&] { cancel_transfer(); });
  exported = reader.expose(asio::buffer(destination), remote_access::write);
  wait_with_reader(transfer = owner.async_put(block.buffer(), exported.ticket(), 0, as_pending));
  EXPECT_THAT(transfer.error(), Is(asio::error::operation_aborted));
  wait_with_reader(owner.async_fence(as_pending));
  expect_each_byte_old_or_new();
  expect_usable_channel();
}

TEST_F(SuspendedPoolReader, CancelledCommittedSendDeliversOriginalBytes) {
  ASSERT_THAT(interrupt_send(large_message_size), Is(success));
  wait_with_reader(received_size);
  EXPECT_EQ(block.data()[0], std::byte{'x'});
  EXPECT_EQ(destination.find_first_not_of('n'), std::string::npos);
  expect_usable_channel();
}

TEST_F(SuspendedPoolReader, CancelledUncommittedSendDeliversNothing) {
  ASSERT_THAT(interrupt_send(5 * large_message_size), Is(asio::error::operation_aborted));
  wait_with_reader(owner.async_send(asio::buffer("n", 1), as_pending));
  wait_with_reader(received_size);
  EXPECT_EQ(received_size.value(), 1U);
  expect_each_byte_old_or_new();
}

TEST_F(SuspendedPoolReader, PoolDestroyedDuringOfferIsUnmapped) {
  destination.resize(8192);
  exported = reader.expose(asio::buffer(destination), remote_access::write);
  const auto start_put = [&] { return owner.async_put(block.buffer(), exported.ticket(), 0, as_pending); };
  block = make_pool_block(fabric, remote_access::none, destination.size());
  for (int count = 0; count < 2; ++count) wait_with_reader(start_put());  // The key is cached from the second use on.

  block = make_pool_block(fabric, remote_access::read, destination.size());
  EXPECT_THAT(wait(owner.async_put(block.buffer(), exported.ticket(), 0, with_timeout(10ms, as_pending))),
              Is(asio::error::timed_out));
  block = make_pool_block(fabric, remote_access::read, destination.size());
  std::memset(block.data(), 'n', block.size());
  wait_with_reader(start_put());
  EXPECT_EQ(destination.find_first_not_of('n'), std::string::npos);
  EXPECT_EQ(get_pool_mappings().size(), 1U);
}

TEST(GuardedCopy, CopiesEverySizeAndAlignmentOnlyWhileGuardIsUnchanged) {
  const std::atomic guard{detail::rail_number{1}};
  const std::string pattern = make_pattern(700);
  for (std::size_t size = 0; size < pattern.size(); size += 7) {
    for (std::size_t offset = 0; offset < 64; ++offset) {
      const std::string_view source = std::string_view(pattern).substr(pattern.size() - size);
      std::string expected(offset + size + 1, '-');
      std::string destination = expected;
      const auto copy = [&](detail::rail_number rail) {
        return detail::shm::copy_guarded(detail::to_bytes(source),
                                         reinterpret_cast<std::byte*>(destination.data() + offset), guard, rail);
      };
      ASSERT_EQ(copy(detail::rail_number{2}), 0U);
      ASSERT_EQ(destination, expected);
      ASSERT_EQ(copy(detail::rail_number{1}), size);
      ASSERT_EQ(destination, expected.replace(offset, size, source));
    }
  }
}

}  // namespace
}  // namespace weft::test
