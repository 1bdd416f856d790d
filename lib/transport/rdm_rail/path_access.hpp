#pragma once

#include "base/format.hpp"
#include "transport/copy_access.hpp"
#include "transport/rdm_rail/wire.hpp"

namespace weft::detail::rdm {

/// Puts and gets as messages on a shared endpoint, which cannot be closed to reclaim a buffer, so the provider sees
/// only copies. `Path` is `peer_path`, except in the fuzzer.
template <class Path>
class path_access final : public copy_access {
 public:
  path_access(Path& path, owner& link, traffic_stats& stats) noexcept
      : copy_access(
            {.max_data_size = path.get_max_message_size() - max_header_size - entry_size, .max_pending = max_requests},
            link, stats),
        path_(path) {}

 private:
  static constexpr std::size_t max_requests = 32;
  // Well above the requests, replies and packets that are queued while the peer observes `max_requests`.
  static constexpr std::size_t max_backlog = 8 * max_requests;

  std::byte* reserve(bool is_reply, std::size_t size) override {
    if (const std::size_t backlog = path_.get_backlog_size(); is_reply && backlog > max_backlog) {
      throw_rail_protocol_error(format_text("unsent message count {} exceeds limit {}", backlog, max_backlog));
    }
    outgoing_ = path_.allocate(size);
    return outgoing_->data;
  }
  void commit(bool /*is_reply*/, std::size_t size) override {
    outgoing_->size = static_cast<std::uint32_t>(size);
    path_.send(std::move(outgoing_), trailer::type::access);
  }

  Path& path_;
  packet_ptr outgoing_;
};

}  // namespace weft::detail::rdm
