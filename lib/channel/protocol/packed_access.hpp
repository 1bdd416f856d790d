#pragma once

#include "channel/protocol/session_context.hpp"
#include "transport/copy_access.hpp"

namespace weft::detail::protocol {

/// Puts and gets of many small segments, in the packets of bulk rails. Over a socket, copying the segments is many
/// times faster than a post for each. The key of a request is the grant's id, so no lookup is needed.
class packed_access final : private copy_access::owner {
 public:
  static constexpr std::size_t max_data_size = std::size_t{256} << 10U;
  static constexpr std::size_t max_segments = copy_access::max_segments;
  static constexpr std::size_t max_packet_size =
      copy_access::max_header_size + max_segments * copy_access::entry_size + max_data_size;

  explicit packed_access(session_context& context) noexcept : context_(context) {}

  /// Sends `data_chunk` as one request. Its offsets are relative to `grant_offset` in `grant`.
  void launch(chunk& data_chunk, grant_id grant, std::uint64_t grant_offset) {
    copy_access& access = get_access(*context_.bulk.find(data_chunk.rail));
    context_.chunks.prepare_chunk(data_chunk);
    data_chunk.remote = {grant_offset, std::to_underlying(grant)};
    access.start(rail_number::main, data_chunk);
    access.send_next();
    WEFT_ASSERT(!access.has_unsent());
  }

  /// Throws `failure`.
  void on_packet(rail_state& from, const_segment bytes) { get_access(from).on_message(bytes); }
  void on_rail_lost(rail_id id) noexcept {
    if (is_bulk(id)) accesses_[get_path_index(id)].reset();
  }

 private:
  class rail_access final : public copy_access {
   public:
    rail_access(rail_state& bulk, owner& access_owner) noexcept
        : copy_access({.max_data_size = max_data_size, .max_segments = max_segments, .has_rail_numbers = false},
                      access_owner, bulk.stats),
          rail_(bulk.transport) {}

   private:
    std::byte* reserve(bool is_reply, std::size_t size) override {
      if (is_reply && !rail_.can_send()) {
        throw failure(status::credit_overrun, format_text("unsent reply count of a bulk rail exceeds limit {}",
                                                          rail_.get_capabilities().max_sends));
      }
      outgoing_ = rail_.allocate(size);
      return outgoing_->data;
    }

    void commit(bool /*is_reply*/, std::size_t size) override {
      outgoing_->size = static_cast<std::uint32_t>(size);
      rail_.send(std::move(outgoing_));
    }

    rail& rail_;
    packet_ptr outgoing_;
  };

  copy_access& get_access(rail_state& bulk) {
    auto& access = accesses_[get_path_index(bulk.id)];
    if (!access) access = std::make_unique<rail_access>(bulk, static_cast<owner&>(*this));
    return *access;
  }

  [[nodiscard]] bool is_rail_open(rail_number /*rail*/) const noexcept override { return true; }
  std::optional<grant_view> find_region(rail_number /*rail*/, rma_address first, std::size_t /*size*/,
                                        remote_access /*required*/) override {
    return context_.host.find_grant(grant_id{first.key});
  }
  bool is_truncated(std::span<const segment> buffers, position start, std::size_t size) override {
    return context_.host.is_truncated(buffers, start, size);
  }
  void on_access_complete(rail_number /*rail*/, transfer& op) override { context_.chunks.on_transferred(op); }

  session_context& context_;
  std::array<std::unique_ptr<rail_access>, max_paths> accesses_;  // Created on a bulk rail's first request.
};

}  // namespace weft::detail::protocol
