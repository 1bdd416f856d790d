#include <weft/detail/core/foreign_queue.hpp>

#include <fcntl.h>
#include <rdma/fi_eq.h>

#include <array>

#include "ofi/handle.hpp"

namespace weft::detail {

foreign_queue::foreign_queue(fid_fabric* fabric, fid_cq* queue) noexcept
    : fabric_(fabric), queue_(queue ? &queue->fid : nullptr) {}

foreign_queue::foreign_queue(fid_fabric* fabric, fid_eq* queue) noexcept
    : fabric_(fabric), queue_(queue ? &queue->fid : nullptr) {}

int foreign_queue::duplicate_descriptor() const {
  if (!fabric_ || !queue_) throw failure(status::invalid_argument, "cannot wait on a null fabric or queue");
  // Other wait object types are larger than a descriptor, and not every provider supports FI_GETWAITOBJ.
  fi_wait_obj kind = FI_WAIT_FD;
  alignas(fi_mutex_cond) std::array<int, sizeof(fi_mutex_cond) / sizeof(int)> wait_object{};
  fi_control(queue_, FI_GETWAITOBJ, &kind);
  if (kind != FI_WAIT_FD || fi_control(queue_, FI_GETWAIT, wait_object.data()) != 0 ||
      wait_object != decltype(wait_object){wait_object[0]}) {
    throw failure(status::not_supported, "the queue has no descriptor to wait on; open it with wait_obj = FI_WAIT_FD");
  }
  const int duplicate_fd = ::fcntl(wait_object[0], F_DUPFD_CLOEXEC, 0);
  ofi::check_result(duplicate_fd < 0 ? -errno : 0, "duplicate the queue's wait descriptor");
  return duplicate_fd;
}

status foreign_queue::try_wait() const noexcept {
  fid* queue = queue_;
  return ofi::to_status(fi_trywait(fabric_, &queue, 1));
}

}  // namespace weft::detail
