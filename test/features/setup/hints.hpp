#pragma once

#include <weft/diagnosis.hpp>

#include <rdma/fabric.h>

#include <cstdint>
#include <cstring>
#include <string>

#include "ofi/handle.hpp"
#include "ofi/legacy.hpp"
#include "ofi/library.hpp"

namespace weft::test {

inline constexpr int basic_mr_bits = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

/// A user's hints. Both tcp and verbs accept the initial values.
class hints {
 public:
  explicit hints(const std::string& provider, fi_ep_type type = FI_EP_MSG) {
    if (!provider.empty()) info_->fabric_attr->prov_name = ::strdup(provider.c_str());
    info_->ep_attr->type = type;
    info_->caps = FI_MSG | FI_RMA;
    info_->mode = FI_CONTEXT | FI_RX_CQ_DATA;
    info_->domain_attr->mr_mode = basic_mr_bits;
  }

  fi_info* operator->() const { return info_.get(); }
  fi_info& operator*() const { return *info_; }

  /// Returns the result of `fi_getinfo`.
  [[nodiscard]] detail::ofi::info query_info(const char* node = nullptr, const char* service = nullptr,
                                             std::uint64_t flags = 0) const {
    fi_info* list = nullptr;
    fi_getinfo(detail::ofi::api_version, node, service, flags, info_.get(), &list);
    return detail::ofi::info(list);
  }

  [[nodiscard]] diagnosis diagnose(const char* node = nullptr, const char* service = nullptr,
                                   std::uint64_t flags = 0) const {
    return weft::diagnose(detail::ofi::api_version, node, service, flags, info_.get());
  }

 private:
  detail::ofi::info info_ = detail::ofi::duplicate_info(nullptr);
};

}  // namespace weft::test
