#include "channel/protocol/framed_access.hpp"

#include "transport/copy_access.hpp"

namespace weft::detail::protocol {

/// The requests of both sides that use one kind of address, and their replies.
class framed_access::request_stream final : private copy_access::owner, private copy_access {
 public:
  request_stream(session_context& context, target& local_target, bool is_raw) noexcept
      : copy_access(make_settings(context.packets), *this, unrecorded_stats_),
        context_(context),
        target_(local_target),
        is_raw_(is_raw) {}

  void start_chunk(chunk& data_chunk) {
    data_chunk.copy_serial = ++last_serial_;
    start(rail_number{data_chunk.copy_serial}, data_chunk);
    send_all();
  }

  void cancel_chunk(const chunk& data_chunk) noexcept {
    copy_access::cancel(rail_number{data_chunk.copy_serial});
    if (data_chunk.kind == transfer::opcode::put) fence_request_count_ = request_count_;
  }

  void process_message(const_segment message) {
    if (!message.empty() && static_cast<message_type>(message.front()) == message_type::reply) ++reply_count_;
    on_message(message);
    context_.packets.get_stats().bytes_copied += std::exchange(unrecorded_stats_.bytes_copied, 0);
  }

  /// Whether the peer may still apply a cancelled put.
  [[nodiscard]] bool has_cancelled_puts() const noexcept { return reply_count_ < fence_request_count_; }

 private:
  // The rail number is not sent, so locally it identifies the chunk for `copy_access::cancel`.
  static settings make_settings(const packetiser& packets) noexcept {
    const std::size_t segment_limit = std::min(max_segments, packets.get_max_payload() / 8 / entry_size);
    return {.max_data_size = packets.get_max_payload() - max_header_size - segment_limit * entry_size,
            .max_segments = segment_limit,
            .max_pending = packets.get_max_copy_requests(),
            .has_rail_numbers = false};
  }

  std::byte* reserve(bool is_reply, std::size_t size) override {
    const frame::copied_access header{static_cast<std::uint8_t>(is_raw_), static_cast<std::uint16_t>(size)};
    return (is_reply ? context_.packets.write_response(header, size) : context_.packets.write(header, size)).data();
  }
  void commit(bool is_reply, std::size_t /*size*/) override {
    if (!is_reply) ++request_count_;
  }

  [[nodiscard]] bool is_rail_open(rail_number /*rail*/) const noexcept override { return true; }
  std::optional<grant_view> find_region(rail_number /*rail*/, rma_address first, std::size_t size,
                                        remote_access required) override {
    return is_raw_ ? context_.host.find_raw_grant(first, size, required)
                   : context_.host.find_grant(grant_id{first.key});
  }
  bool has_memory_fault(std::uint64_t key, const grant_view& region) override {
    return !is_raw_ && target_.has_memory_fault(grant_id{key}, region);
  }
  bool is_truncated(std::span<const segment> buffers, position start, std::size_t size) override {
    return context_.host.is_truncated(buffers, start, size);
  }
  void on_access_complete(rail_number /*rail*/, transfer& op) override { context_.chunks.on_transferred(op); }

  session_context& context_;
  target& target_;
  const bool is_raw_;
  traffic_stats unrecorded_stats_;  // The primary rail's statistics do not outlive a failover.
  std::uint32_t last_serial_ = 0;
  std::uint64_t request_count_ = 0;
  std::uint64_t reply_count_ = 0;
  std::uint64_t fence_request_count_ = 0;  // `request_count_` when a put was last cancelled.
};

framed_access::framed_access(session_context& context, target& local_target) noexcept
    : context_(context), target_(local_target) {}
framed_access::~framed_access() = default;

framed_access::request_stream& framed_access::get_stream(bool is_raw) {
  auto& stream = streams_[is_raw ? 1 : 0];
  if (!stream) stream = std::make_unique<request_stream>(context_, target_, is_raw);
  return *stream;
}

void framed_access::launch(chunk& data_chunk, rma_address start, bool is_raw) {
  request_stream& stream = get_stream(is_raw);
  context_.chunks.prepare_chunk(data_chunk);
  data_chunk.remote = start;
  stream.start_chunk(data_chunk);
}

void framed_access::cancel(const chunk& data_chunk, bool is_raw) noexcept {
  streams_[is_raw ? 1 : 0]->cancel_chunk(data_chunk);
  update_fence();
}

void framed_access::on(const frame::copied_access& header, const_segment message) {
  if (header.is_raw > 1) throw_malformed("copied_access address kind {} is unknown", header.is_raw);
  get_stream(header.is_raw != 0).process_message(message);
  update_fence();
}

void framed_access::update_fence() noexcept {
  context_.chunks.set_copy_fence(
      std::ranges::any_of(streams_, [](const auto& stream) { return stream && stream->has_cancelled_puts(); }));
}

}  // namespace weft::detail::protocol
