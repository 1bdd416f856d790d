// The strict NIC's buffer checks, for every libfabric post function.

#include <ostream>
#include <vector>

#include "stress/strict_nic/raw_endpoint.hpp"

namespace weft::test {
namespace {

using testing::IsEmpty;

/// Posts one buffer. A remote access targets `remote_iov`.
struct post_function {
  const char* name;
  std::uint64_t access;
  ssize_t (*call)(fid_ep* ep, iovec segment, void* descriptor, fi_rma_iov remote_iov);
};

void PrintTo(const post_function& function, std::ostream* out) { *out << function.name; }

template <auto Call>
ssize_t post_buffer_message(fid_ep* ep, iovec segment, void* descriptor, fi_rma_iov /*remote_iov*/) {
  return Call(ep, segment.iov_base, segment.iov_len, descriptor, 0, nullptr);
}

template <auto Call>
ssize_t post_vector_message(fid_ep* ep, iovec segment, void* descriptor, fi_rma_iov /*remote_iov*/) {
  return Call(ep, &segment, &descriptor, 1, 0, nullptr);
}

template <auto Call>
ssize_t post_struct_message(fid_ep* ep, iovec segment, void* descriptor, fi_rma_iov /*remote_iov*/) {
  const fi_msg message{&segment, &descriptor, 1};
  return Call(ep, &message, FI_COMPLETION);
}

ssize_t post_data_message(fid_ep* ep, iovec segment, void* descriptor, fi_rma_iov /*remote_iov*/) {
  return fi_senddata(ep, segment.iov_base, segment.iov_len, descriptor, 7, 0, nullptr);
}

template <auto Call>
ssize_t post_buffer_access(fid_ep* ep, iovec segment, void* descriptor, fi_rma_iov remote_iov) {
  return Call(ep, segment.iov_base, segment.iov_len, descriptor, 0, remote_iov.addr, remote_iov.key, nullptr);
}

template <auto Call>
ssize_t post_vector_access(fid_ep* ep, iovec segment, void* descriptor, fi_rma_iov remote_iov) {
  return Call(ep, &segment, &descriptor, 1, 0, remote_iov.addr, remote_iov.key, nullptr);
}

template <auto Call>
ssize_t post_struct_access(fid_ep* ep, iovec segment, void* descriptor, fi_rma_iov remote_iov) {
  const fi_msg_rma message{&segment, &descriptor, 1, 0, &remote_iov, 1};
  return Call(ep, &message, FI_COMPLETION);
}

ssize_t post_data_access(fid_ep* ep, iovec segment, void* descriptor, fi_rma_iov remote_iov) {
  return fi_writedata(ep, segment.iov_base, segment.iov_len, descriptor, 7, 0, remote_iov.addr, remote_iov.key,
                      nullptr);
}

class NicBuffers : public NicPairTest, public testing::WithParamInterface<post_function> {
 protected:
  void post(void* descriptor, std::size_t offset = 0) {
    const iovec segment{memory.data() + offset, size};
    ASSERT_EQ(GetParam().call(client.get_ep(), segment, descriptor, {server.get_address(), size, server.get_key()}), 0);
  }

  /// Posts the server's matching operation, and reads the client's completion.
  void complete() {
    if (access == FI_SEND) server.receive(size);
    if (access == FI_RECV) server.send(size);
    EXPECT_EQ(client.wait_for_completion().err, 0);
    if (access == FI_SEND || access == FI_RECV) server.wait_for_completion();
  }

  static constexpr std::size_t size = 10;
  const std::uint64_t access = GetParam().access;
  std::string memory = std::string(2 * size, 'm');
};

TEST_P(NicBuffers, RegisteredBufferTransfersData) {
  const auto region = client.register_memory(memory, access);
  post(fi_mr_desc(region.get()), size);
  complete();
  EXPECT_EQ(memory.substr(size), server.bytes.substr(0, size));
}

TEST_P(NicBuffers, BufferRequiresOwnDescriptorWithAccessBit) {
  const auto expect_violation = [&](void* descriptor, const std::string& expected_text) {
    post(descriptor);
    EXPECT_THAT(violations.take(), is_single_violation(expected_text));
    complete();
  };
  expect_violation(nullptr, "no descriptor");
  expect_violation(client.get_descriptor(), "outside its registration");
  const auto foreign = server.register_memory(memory, access);
  expect_violation(fi_mr_desc(foreign.get()), "another domain");
  const auto wrong_access = client.register_memory(memory, any_access & ~access);
  expect_violation(fi_mr_desc(wrong_access.get()), "access bit");
  void* const stale = fi_mr_desc(client.register_memory(memory, access).get());
  expect_violation(stale, "no descriptor");
}

TEST_P(NicBuffers, BufferMustStayRegisteredUntilCompletionIsRead) {
  auto region = client.register_memory(memory, access);
  post(fi_mr_desc(region.get()));
  region.reset();
  EXPECT_THAT(violations.take(), is_single_violation("deregistered while a post still uses it"));
  complete();
}

INSTANTIATE_TEST_SUITE_P(EveryCall, NicBuffers,
                         testing::Values(post_function{"fi_send", FI_SEND, post_buffer_message<fi_send>},
                                         post_function{"fi_sendv", FI_SEND, post_vector_message<fi_sendv>},
                                         post_function{"fi_sendmsg", FI_SEND, post_struct_message<fi_sendmsg>},
                                         post_function{"fi_senddata", FI_SEND, post_data_message},
                                         post_function{"fi_recv", FI_RECV, post_buffer_message<fi_recv>},
                                         post_function{"fi_recvv", FI_RECV, post_vector_message<fi_recvv>},
                                         post_function{"fi_recvmsg", FI_RECV, post_struct_message<fi_recvmsg>},
                                         post_function{"fi_read", FI_READ, post_buffer_access<fi_read>},
                                         post_function{"fi_readv", FI_READ, post_vector_access<fi_readv>},
                                         post_function{"fi_readmsg", FI_READ, post_struct_access<fi_readmsg>},
                                         post_function{"fi_write", FI_WRITE, post_buffer_access<fi_write>},
                                         post_function{"fi_writev", FI_WRITE, post_vector_access<fi_writev>},
                                         post_function{"fi_writemsg", FI_WRITE, post_struct_access<fi_writemsg>},
                                         post_function{"fi_writedata", FI_WRITE, post_data_access}));

using NicMemory = NicPairTest;

TEST_F(NicMemory, CloseOrShutdownReleasesPostedBuffers) {
  ASSERT_EQ(client.receive(10), 0);
  ASSERT_EQ(server.receive(10), 0);
  client.endpoint.reset();
  client.region.reset();
  fi_shutdown(server.get_ep(), 0);
  server.region.reset();
  EXPECT_THAT(violations.take(), IsEmpty());
  EXPECT_EQ(client.wait_for_completion().err, FI_ECANCELED);
}

TEST_F(NicMemory, PeerCloseDoesNotReleasePostedBuffers) {
  ASSERT_EQ(client.receive(10), 0);
  server.endpoint.reset();
  client.region.reset();
  EXPECT_THAT(violations.take(), is_single_violation("still uses it"));
}

TEST_F(NicMemory, OnlyInlineDataNeedsNoRegistration) {
  const std::string max_inline(get_tcp_info(0, FI_SOURCE)->tx_attr->inject_size, 'i');
  ASSERT_EQ(fi_inject(client.get_ep(), max_inline.data(), max_inline.size(), 0), 0);
  ASSERT_EQ(server.receive(max_inline.size()), 0);
  EXPECT_EQ(server.wait_for_completion().len, max_inline.size());
  EXPECT_THAT(server.bytes, testing::StartsWith(max_inline));
  EXPECT_THAT(violations.take(), IsEmpty());

  const std::string oversized = max_inline + "i";
  EXPECT_EQ(fi_inject(client.get_ep(), oversized.data(), oversized.size(), 0), -FI_EINVAL);
  EXPECT_THAT(violations.take(), is_single_violation("inject_size"));
  EXPECT_EQ(
      fi_inject_write(client.get_ep(), oversized.data(), oversized.size(), 0, server.get_address(), server.get_key()),
      -FI_EINVAL);
  EXPECT_THAT(violations.take(), is_single_violation("inject_size"));
}

TEST_F(NicMemory, EachOfUpToFourBuffersIsChecked) {
  const std::vector segments(5, iovec{client.bytes.data(), 10});
  std::vector descriptors(5, client.get_descriptor());
  EXPECT_EQ(fi_sendv(client.get_ep(), segments.data(), descriptors.data(), 5, 0, nullptr), -FI_EINVAL);
  EXPECT_THAT(violations.take(), is_single_violation("iov_limit"));
  descriptors[3] = nullptr;
  EXPECT_EQ(fi_sendv(client.get_ep(), segments.data(), descriptors.data(), 4, 0, nullptr), 0);
  EXPECT_THAT(violations.take(), is_single_violation("no descriptor"));
}

}  // namespace
}  // namespace weft::test
