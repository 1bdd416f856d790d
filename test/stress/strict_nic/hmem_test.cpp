// The strict NIC's FI_HMEM, on the memory of the test CUDA driver.

#include <dlfcn.h>

#include <string>

#include "common/cuda_memory.hpp"
#include "stress/cuda/driver/controls.hpp"
#include "stress/strict_nic/raw_endpoint.hpp"

namespace weft::test {
namespace {

class NicHmem : public NicTest, public testing::WithParamInterface<bool> {
 protected:
  NicHmem() {
    strict_nic::emulate_nic({.late_writes = GetParam()});
    connect_raw_pair(client, server);
  }

  static int register_device_memory(const raw_endpoint& owner, sample::memory_block& memory,
                                    raw_handle<fid_mr>& result) {
    const iovec segment{memory.data(), size};
    const fi_mr_attr attributes{.mr_iov = &segment, .iov_count = 1, .access = any_access, .iface = FI_HMEM_CUDA};
    fid_mr* opened = nullptr;
    const int error = fi_mr_regattr(owner.domain.get(), &attributes, 0, &opened);
    result.reset(opened);
    return error;
  }

  static constexpr std::size_t size = 16;
  void* driver = ::dlopen(WEFT_TEST_CUDA_DRIVER, RTLD_NOW);
  sample::memory_block local_memory{size, true};
  sample::memory_block remote_memory{size, true};
  raw_endpoint client{{.requests_hmem = true}};
  raw_endpoint server{{.requests_hmem = true}};
  raw_handle<fid_mr> local_region;
  raw_handle<fid_mr> remote_region;
};

INSTANTIATE_TEST_SUITE_P(LateWrites, NicHmem, testing::Bool());

TEST_P(NicHmem, WritesAndReadsDeviceMemory) {
  local_memory.write(0, boost::asio::buffer("abcd............", size));
  remote_memory.write(0, boost::asio::buffer("0123456789ABCDEF", size));
  sample::cuda_function<>("cuCtxSynchronize")();
  ASSERT_EQ(register_device_memory(client, local_memory, local_region), 0);
  ASSERT_EQ(register_device_memory(server, remote_memory, remote_region), 0);
  void* const descriptor = fi_mr_desc(local_region.get());
  const auto address = reinterpret_cast<std::uintptr_t>(remote_memory.data());
  const std::uint64_t key = fi_mr_key(remote_region.get());
  ASSERT_EQ(fi_write(client.get_ep(), local_memory.data(), 4, descriptor, 0, address + 3, key, nullptr), 0);
  EXPECT_EQ(client.wait_for_completion().err, 0);
  ASSERT_EQ(fi_read(client.get_ep(), local_memory.data() + 8, 8, descriptor, 0, address + 1, key, nullptr), 0);
  EXPECT_EQ(client.wait_for_completion().err, 0);
  std::string text(size, '?');
  local_memory.read(0, boost::asio::buffer(text));
  EXPECT_EQ(text, "abcd....12abcd78");
}

TEST_P(NicHmem, RejectsDeviceMemoryThatIsTreatedAsHostMemory) {
  fid_mr* opened = nullptr;
  EXPECT_EQ(fi_mr_reg(client.domain.get(), local_memory.data(), size, any_access, 0, 0, 0, &opened, nullptr),
            -FI_EFAULT);
  EXPECT_THAT(violations.take(), is_single_violation("without FI_HMEM_CUDA"));
  EXPECT_EQ(fi_inject(client.get_ep(), local_memory.data(), size, 0), -FI_EINVAL);
  EXPECT_THAT(violations.take(), is_single_violation("is device memory, which cannot be injected"));
  EXPECT_EQ(fi_send(client.get_ep(), local_memory.data(), size, client.get_descriptor(), 0, nullptr), -FI_EINVAL);
  EXPECT_THAT(violations.take(), is_single_violation("is outside its registration"));
}

TEST_P(NicHmem, RegistrationNeedsCapabilityAndPeerMemoryDriver) {
  EXPECT_EQ(get_tcp_info(1, 0, verbs_mr_mode | FI_MR_HMEM)->caps & FI_HMEM, 0U);
  raw_endpoint plain_client;
  raw_endpoint plain_server;
  connect_raw_pair(plain_client, plain_server);
  EXPECT_EQ(register_device_memory(plain_server, local_memory, local_region), -FI_ENOSYS);

  cuda_controls& controls = *reinterpret_cast<get_cuda_controls_function>(::dlsym(driver, "weft_get_cuda_controls"))();
  controls.rejects_registration = true;
  EXPECT_EQ(register_device_memory(client, local_memory, local_region), -FI_EINVAL);
  controls.rejects_registration = false;
}

}  // namespace
}  // namespace weft::test
