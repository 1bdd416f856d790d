#include "ofi/registration.hpp"

#include <rdma/fi_endpoint.h>

#include "base/mapped_pages.hpp"
#include "base/random.hpp"
#include "ofi/errors.hpp"

namespace weft::detail::ofi {
namespace {

std::uint64_t generate_random_key(std::size_t key_size) {
  const std::uint64_t key = generate_secret();
  return key_size == 0 || key_size >= sizeof key ? key >> 1U : key >> (64 - 8 * key_size);
}

int register_cuda_memory(fid_domain& domain, segment memory, access_flags access, std::uint64_t key, int device,
                         fid_mr*& region) noexcept {
  const iovec range{memory.data(), memory.size()};
  fi_mr_attr attributes{};
  attributes.mr_iov = &range;
  attributes.iov_count = 1;
  attributes.access = std::to_underlying(access);
  attributes.requested_key = key;
  attributes.iface = FI_HMEM_CUDA;
  attributes.device.cuda = device;
  return fi_mr_regattr(&domain, &attributes, 0, &region);
}

}  // namespace

registration::registration(const registration_scope& scope, segment memory, access_flags access,
                           std::optional<int> cuda_device)
    : bytes_(memory) {
  constexpr int max_attempts = 16;  // A random key may already be in use.
  fid_mr* region = nullptr;
  int result = -FI_ENOKEY;
  for (int attempt = 0; attempt < max_attempts && result == -FI_ENOKEY; ++attempt) {
    const std::uint64_t key = scope.traits.provider_keys ? 0 : generate_random_key(scope.key_size);
    result = cuda_device ? register_cuda_memory(*scope.domain, memory, access, key, *cuda_device, region)
                         : fi_mr_reg(scope.domain, memory.data(), memory.size(), std::to_underlying(access), 0, key, 0,
                                     &region, nullptr);
  }
  if (result != 0 && cuda_device) {
    throw failure(status::not_supported,
                  std::string("the provider refuses to register CUDA memory: ") + fi_strerror(-result));
  }
  if (result != 0) throw explain_registration_failure(result, memory.size());
  region_.reset(region);
  if (scope.endpoint) {
    check_result(fi_mr_bind(region, &scope.endpoint->fid, 0), "bind memory to an endpoint");
    check_result(fi_mr_enable(region), "enable registered memory");
  }
  if (scope.traits.needs_refresh) {
    const iovec range{memory.data(), memory.size()};
    check_result(fi_mr_refresh(region, &range, 1, 0), "refresh registered memory");
  }
  descriptor_ = fi_mr_desc(region);
  base_ = {scope.traits.virtual_addresses ? reinterpret_cast<std::uintptr_t>(memory.data()) : 0, fi_mr_key(region)};
}

bool caches_registrations(const registration_scope& scope) {
  if (!scope.traits.may_cache_registrations) return false;
  // A dedicated page, because a cache would leave adjacent data accessible to peers.
  const mapped_pages page(4096);
  // With remote access, because otherwise Soft-RoCE gives every registration the key 0.
  const registration first(scope, page.get_bytes(), access_flags::remote_read);
  const registration second(scope, page.get_bytes(), access_flags::remote_read);
  return first.get_rma_address(page.get_bytes().data()).key == second.get_rma_address(page.get_bytes().data()).key;
}

}  // namespace weft::detail::ofi
