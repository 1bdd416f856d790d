#pragma once

#include <array>
#include <memory>

#include "channel/protocol/session_context.hpp"
#include "channel/protocol/target.hpp"

namespace weft::detail::protocol {

/// Puts and gets that have no bulk rail, copied through `copied_access` frames.
///
/// No provider references the buffers of either side, and the target finds the grant anew for each request. So a
/// cancellation or a revocation takes effect at once, and closes no rail.
class framed_access {
 public:
  framed_access(session_context& context, target& local_target) noexcept;
  ~framed_access();

  /// Starts `data_chunk` at `start`: a raw ticket's address and key if `is_raw`, and otherwise an offset and a grant.
  void launch(chunk& data_chunk, rma_address start, bool is_raw);
  /// Stops accessing the buffers of `data_chunk`. Its requests that were sent may still take effect.
  void cancel(const chunk& data_chunk, bool is_raw) noexcept;

  /// Throws `failure`.
  void on(const frame::copied_access& header, const_segment message);

 private:
  class request_stream;

  request_stream& get_stream(bool is_raw);
  void update_fence() noexcept;

  session_context& context_;
  target& target_;
  std::array<std::unique_ptr<request_stream>, 2> streams_;  // Indexed by `is_raw`, and created on first use.
};

}  // namespace weft::detail::protocol
