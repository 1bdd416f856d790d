#pragma once

#include <rdma/fabric.h>

#include <cstdint>
#include <string>

#include "ofi/rdm_traits.hpp"

namespace weft::detail::ofi {

/// The authorization key that a provider requires two processes to share.
class job_key {
 public:
  job_key() = default;
  /// `text` is `fabric_options::job_key` and may be empty. Throws `failure` if `provider` does not accept it.
  job_key(const std::string& text, const std::string& provider);

  /// Sets the `auth_key` of an entry from which a domain or an endpoint will be opened.
  void apply(fi_info& entry) const;

  /// A hash that is equal in two processes if their keys are compatible, as far as weft can check. It does not reveal
  /// the key.
  [[nodiscard]] std::uint32_t get_fingerprint() const noexcept { return fingerprint_; }

 private:
  std::string auth_key_;
  std::uint32_t fingerprint_ = 0;
};

}  // namespace weft::detail::ofi
