// The rights of the memory that libfabric registers with a verbs device.

#include <dlfcn.h>

#include <atomic>

#include "features/rdm_endpoint/phases.hpp"
#include "tls_fixture.hpp"

namespace weft::test {
namespace {

constinit std::atomic<std::size_t> remote_registration_count = 0;

template <class Function>
Function* find_verbs_function(const char* name, std::size_t size, unsigned access) {
  constexpr unsigned remote_write_read_and_atomic = 0b1110;  // From enum ibv_access_flags.
  // `caches_registrations` briefly makes an empty page readable, before its domain has a queue pair.
  const bool is_cache_probe = size == 4096 && access == 0b100;
  if ((access & remote_write_read_and_atomic) != 0 && !is_cache_probe) ++remote_registration_count;
  // RTLD_NEXT would miss a library that a provider's plug-in has loaded.
  static void* const library = ::dlopen("libibverbs.so.1", RTLD_LAZY);
  return reinterpret_cast<Function*>(::dlsym(library, name));
}

TEST(TlsRegistration, VerbsGetsRemoteRightsOnlyWithoutEncryption) {
  if (!uses_verbs()) GTEST_SKIP() << "needs verbs; NicOverflow checks the same on the strict NIC";
  for (const bool encrypts_data : {true, false}) {
    tls_loop test;
    fabric_options options = test.make_options();
    options.shared_memory = false;
    options.tls = test.make_key('a', encrypts_data);
    remote_registration_count = 0;
    run_phases(options);
    EXPECT_EQ(remote_registration_count.exchange(0) == 0, encrypts_data) << "rdm_endpoint";
    test.listen(options.tls);
    auto pair = test.connect_client(options.tls);
    test.expect_transfers(pair, make_long_pattern(large_message_size));
    EXPECT_EQ(remote_registration_count == 0, encrypts_data) << "channel";
  }
}

}  // namespace
}  // namespace weft::test

extern "C" void* ibv_reg_mr(void* domain, void* start, std::size_t size, int access) {
  return weft::test::find_verbs_function<decltype(ibv_reg_mr)>("ibv_reg_mr", size, static_cast<unsigned>(access))(
      domain, start, size, access);
}

extern "C" void* ibv_reg_mr_iova2(void* domain, void* start, std::size_t size, std::uint64_t address, unsigned access) {
  return weft::test::find_verbs_function<decltype(ibv_reg_mr_iova2)>("ibv_reg_mr_iova2", size, access)(
      domain, start, size, address, access);
}
