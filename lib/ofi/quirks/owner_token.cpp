#include "ofi/quirks/owner_token.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "base/random.hpp"

namespace weft::detail::ofi {
namespace {

// Parses the variable as libfabric parses a boolean.
bool is_cma_enabled() {
  const char* text = std::getenv("FI_SHM_DISABLE_CMA");
  const std::string value = to_lower_case(text ? text : "");
  return value != "1" && value != "yes" && value != "true" && value != "on";
}

}  // namespace

owner_check_result owner_identity::verify() const noexcept {
  static const bool is_needed = is_cma_enabled();
  std::uint64_t remote_token = 0;
  const iovec local{&remote_token, sizeof remote_token};
  const iovec remote{reinterpret_cast<void*>(address), sizeof remote_token};
  if (!is_needed || token == 0 || ::process_vm_readv(static_cast<pid_t>(process_id), &local, 1, &remote, 1, 0) < 0) {
    return owner_check_result::unverified;
  }
  return remote_token == token ? owner_check_result::owner : owner_check_result::other_process;
}

owner_token::owner_token() {
  const std::uint64_t token = generate_secret();
  std::memcpy(page_.get_bytes().data(), &token, sizeof token);
}

owner_identity owner_token::get_identity() const noexcept {
  owner_identity identity{static_cast<std::uint64_t>(::getpid()),
                          reinterpret_cast<std::uintptr_t>(page_.get_bytes().data())};
  std::memcpy(&identity.token, page_.get_bytes().data(), sizeof identity.token);
  return identity;
}

}  // namespace weft::detail::ofi
