#pragma once

#include <weft/detail/core/status.hpp>

struct fid;
struct fid_cq;
struct fid_eq;
struct fid_fabric;

namespace weft::detail {

/// A completion or event queue that the application's own libfabric code owns.
class foreign_queue {
 public:
  foreign_queue(fid_fabric* fabric, fid_cq* queue) noexcept;
  foreign_queue(fid_fabric* fabric, fid_eq* queue) noexcept;

  /// Duplicates the queue's wait descriptor. The caller closes the result. Throws `failure`.
  [[nodiscard]] int duplicate_descriptor() const;

  /// The result of `try_wait` if the queue must be read before blocking.
  static constexpr status try_again{EAGAIN};

  /// Returns `ok` if the descriptor will signal the next entry.
  [[nodiscard]] status try_wait() const noexcept;

 private:
  fid_fabric* fabric_;
  fid* queue_;
};

}  // namespace weft::detail
