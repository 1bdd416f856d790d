#pragma once

#include <rdma/fi_endpoint.h>
#include <rdma/fi_eq.h>

#include <optional>

#include "ofi/handle.hpp"

namespace weft::detail::ofi {

/// An event queue for errors that belong to no operation. efa aborts the process on them if an endpoint has none.
class internal_error_queue {
 public:
  /// The constructor and `bind_endpoint` throw `failure`.
  explicit internal_error_queue(fid_fabric& fabric) {
    fi_eq_attr attributes{.wait_obj = FI_WAIT_NONE};
    queue_ = open_handle<fid_eq>("open an event queue",
                                 [&](auto out) { return fi_eq_open(&fabric, &attributes, out, nullptr); });
  }

  /// `endpoint` must be closed before this object is destroyed.
  void bind_endpoint(fid_ep& endpoint) {
    check_result(fi_ep_bind(&endpoint, &queue_->fid, 0), "bind an endpoint to its event queue");
  }

  std::optional<std::string> read_error() {
    fi_eq_err_entry entry{};
    if (fi_eq_readerr(queue_.get(), &entry, 0) <= 0) return std::nullopt;
    return fi_eq_strerror(queue_.get(), entry.prov_errno, nullptr, nullptr, 0);
  }

 private:
  handle<fid_eq> queue_;
};

}  // namespace weft::detail::ofi
