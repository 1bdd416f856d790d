#pragma once

#include <memory>
#include <vector>

#include "base/ring_buffer.hpp"
#include "channel/protocol/packet_sizer.hpp"
#include "channel/protocol/rail_state.hpp"
#include "channel/protocol/session_clock.hpp"

namespace weft::detail::protocol {

/// Delivers frames to the peer exactly once and in order, over any live rail.
///
/// Frames are written directly into numbered packets, which all use one rail, the primary. With several rails, a packet
/// is kept until it is acknowledged, and is retransmitted on the new primary after a failover.
class packetiser {
 public:
  packetiser(session_clock& time, const negotiated_parameters& parameters) : time_(time), parameters_(parameters) {}

  /// `peer_receive_count` is from the peer's hello on this rail.
  rail_state& attach(rail_id id, rail& transport, std::uint8_t peer_receive_count);
  void detach(rail_id id);
  [[nodiscard]] rail_state* find(rail_id id) const noexcept;
  [[nodiscard]] rail_state& get_state(const rail& transport) const noexcept {
    const std::unique_ptr<rail_state>* state = rails_.data();
    while (&(*state)->transport != &transport) ++state;
    return **state;
  }
  /// The first element is the primary rail.
  [[nodiscard]] const std::vector<std::unique_ptr<rail_state>>& get_rails() const noexcept { return rails_; }
  /// The main rail of a path, or null.
  [[nodiscard]] rail_state* find_on_path(std::size_t index) const noexcept;

  /// The statistics of the primary rail, or of the path of `id` if that has a main rail.
  [[nodiscard]] traffic_stats& get_stats() noexcept { return *stats_; }
  [[nodiscard]] traffic_stats& get_stats(rail_id id) noexcept;
  [[nodiscard]] const traffic_stats& get_unassigned_stats() const noexcept { return unassigned_stats_; }

  /// Queues a frame, and returns the storage for its `bytes` of payload. After `clear` it does nothing, so that a
  /// session can end without allocating.
  template <class Frame>
  segment write(Frame frame_fields, std::size_t bytes = 0) {
    if (!primary_) return {};
    reserve_bytes(frame::max_size + bytes);
    byte_writer out(cursor_);
    out(Frame::code);
    frame_fields.fields(out);
    cursor_ += out.get_written().size() + bytes;
    return {cursor_ - bytes, bytes};
  }

  /// Like `write`, for a response to the peer. Responses count towards `max_pending_responses`.
  template <class Frame>
  segment write_response(Frame frame_fields, std::size_t bytes = 0) {
    if (!primary_) return {};
    const segment payload = write(frame_fields, bytes);
    ++open_response_count_;
    ++queued_response_count_;
    return payload;
  }

  /// Throws `failure` if pending responses exceed `max_pending_responses`.
  void check_response_limit() {
    if (queued_response_count_ + in_flight_response_count_ <= max_pending_responses) return;
    if (queued_response_count_ <= max_pending_responses && !primary_->transport.defers_packets()) return on_progress();
    throw failure(status::credit_overrun,
                  format_text("pending response count {} exceeds limit {}",
                              queued_response_count_ + in_flight_response_count_, max_pending_responses));
  }

  /// A rail has completed a send.
  void on_progress() noexcept { in_flight_response_count_ = 0; }

  /// Queues a message, split into parts as needed.
  [[gnu::always_inline]] void write_message(std::span<const segment> buffers, std::size_t size) {
    if (buffers.size() != 1 || sizer_.should_enlarge() || !try_append_message(buffers.front().first(size)))
      write_parts(buffers, size);
  }

  /// Whether there is one rail, and no output but an open packet that awaits its next event.
  [[nodiscard]] bool is_steady() const noexcept {
    return !parameters_.is_multi_rail && unposted_count_ == 0 && !is_report_due_ && !is_suspended_ &&
           !sizer_.should_enlarge();
  }
  [[nodiscard]] bool has_open_packet() const noexcept { return static_cast<bool>(open_packet_); }
  /// Adds a message to the open packet. Returns false if there is none, or if the message would fill it.
  [[gnu::always_inline]] bool try_append_message(const_segment message) noexcept {
    const std::size_t frame_size = frame::message::overhead + message.size();
    if (!is_nonzero_up_to(message.size(), max_single_size_) ||
        fill_target_ - cursor_ <= static_cast<std::ptrdiff_t>(frame_size))
      return false;
    encode_message(std::exchange(cursor_, cursor_ + frame_size), message);
    return true;
  }
  /// Begins a packet for one message of `size` bytes, in the memory from which the rail sends it. Returns null if it
  /// cannot be sent at once. Requires `is_steady`, and no open packet. The next call must be `commit_message`.
  [[gnu::always_inline]] packet* try_reserve_message(std::size_t size) {
    if (!is_nonzero_up_to(size, max_single_size_) || !primary_->credit_counter.has_spare_credit()) return nullptr;
    packet* const reserved = primary_->transport.try_reserve(single_message_overhead + size);
    if (reserved) posted_sequence_ = ++written_sequence_;
    return reserved;
  }
  [[gnu::always_inline]] void commit_message(packet& reserved, const_segment message) {
    rail& transport = primary_->transport;
    std::byte* const first = reserved.data;
    reserved.size = static_cast<std::uint32_t>(single_message_overhead + message.size());
    record_report();
    encode_header(first, *primary_, written_sequence_, 0);
    encode_message(first + header_size, message);
    transport.commit(reserved);
  }

  /// The message in `incoming`, if that has no other frame. Otherwise empty.
  [[nodiscard, gnu::always_inline]] static const_segment find_single_message(const packet& incoming) noexcept {
    if (incoming.size <= single_message_overhead) return {};
    byte_reader in({incoming.data + header_size, frame::message::overhead});
    frame::type type{};
    std::uint16_t size = 0;
    in(type, size);
    if (type != frame::type::message || single_message_overhead + size != incoming.size) return {};
    return {incoming.data + single_message_overhead, size};
  }
  /// As `on_packet` and `report_soon`, for a packet that has a frame, if its header is valid and causes no output.
  /// Otherwise returns false, and `on_packet` must follow. Requires `is_steady`. `used_credit` is the sender's.
  inline bool try_accept_header(const packet& incoming, std::uint64_t used_credit) noexcept;

  // A long payload ends its packet, so that the rail can send it without a copy (packetiser_long_payloads.cpp).
  /// Whether `buffers` are best sent as long payloads.
  [[nodiscard]] bool supports_long_payloads(std::span<const segment> buffers) const noexcept;
  /// The size of an enlarged packet.
  [[nodiscard]] std::size_t get_large_packet_size() const noexcept { return sizer_.get_large_size(); }
  /// Whether a long payload would probably need no copy now. If not, the rail will report `on_ready`.
  [[nodiscard]] bool is_ready_for_long_payload();
  /// Returns how many of `size` bytes the next `write_long_payload` may have.
  std::size_t reserve_long_payload(std::size_t size);
  /// Queues or sends a frame with `payload`. Returns how many of its bytes needed no copy.
  template <class Frame>
  std::size_t write_long_payload(Frame frame_fields, const_segment payload) {
    return fill_long_payload(write(frame_fields, payload.size()), payload);
  }

  /// Maximum payload of one frame.
  [[nodiscard]] std::size_t get_max_payload() const noexcept {
    return parameters_.packet_size - header_size - frame::max_size;
  }
  /// Maximum requests in flight whose data is copied through frames. Messages wait behind that data.
  [[nodiscard]] std::size_t get_max_copy_requests() const noexcept {
    return std::min<std::size_t>(max_queued_bytes / 4 / parameters_.packet_size, 32);
  }
  /// Whether the queued packets have reached `max_queued_bytes`, so that new messages must wait.
  [[nodiscard]] bool is_congested() const noexcept {
    return unposted_count_ > 0 && unposted_count_ * sizer_.get_fill_target() >= max_queued_bytes;
  }

  /// Sequence numbers of the packet with the latest frame, the last posted packet and the last acknowledged packet.
  [[nodiscard]] std::uint64_t get_written_sequence() const noexcept { return written_sequence_; }
  [[nodiscard]] std::uint64_t get_posted_sequence() const noexcept { return posted_sequence_; }
  [[nodiscard]] std::uint64_t get_acknowledged_sequence() const noexcept { return acknowledged_sequence_; }
  /// Sequence numbers of the last received packet and of the last one acknowledged to the peer.
  [[nodiscard]] std::uint64_t get_received_sequence() const noexcept { return received_sequence_; }
  [[nodiscard]] std::uint64_t get_reported_sequence() const noexcept { return reported_sequence_; }

  /// Window credit: the total that this side has returned, the part not yet reported to the peer, and the total that
  /// the peer has returned.
  void return_credit(std::uint64_t credit) noexcept { returned_credit_ += credit; }
  [[nodiscard]] std::uint64_t get_returned_credit() const noexcept { return returned_credit_; }
  [[nodiscard]] std::uint64_t get_unreported_credit() const noexcept { return returned_credit_ - reported_credit_; }
  [[nodiscard]] std::uint64_t get_peer_returned_credit() const noexcept { return peer_returned_credit_; }

  /// Report the acknowledgement and the returned credit: in the next flush, or in the next outgoing packet but within
  /// 20 ms.
  void report_now() noexcept { is_report_due_ = true; }
  void report_soon() {
    is_report_pending_ = true;
    if (report_deadline_ == never) schedule_report();
  }

  /// A message that came without a packet shows that the peer is alive. The report timer timestamps it.
  void on_queued_message() {
    has_untimed_receive_ = true;
    if (report_deadline_ == never) [[unlikely]] {
      schedule_report();
    }
  }

  [[nodiscard]] bool is_report_due() const noexcept { return is_report_due_; }
  /// Whether `flush` may have work.
  [[nodiscard]] bool has_output() const noexcept { return open_packet_ || unposted_count_ > 0 || is_report_due_; }
  /// Posts queued packets. Small frames are coalesced only while a packet is in flight.
  void flush();
  /// If the queued packets wait for the peer to post receives, passes them to the rail's overflow queue.
  void post_to_overflow();
  /// Announces the rail's newly posted receives if the peer is low on receive credit.
  void announce_receives(rail_state& state) {
    if (!state.credit_counter.is_enabled() ||
        !state.credit_counter.is_announcement_due(state.transport.get_receives_posted()))
      return;
    if (&state != primary_) return void(send_heartbeat(state));
    report_now();
  }
  /// While suspended, only heartbeats are sent.
  void set_suspended(bool should_suspend) noexcept { is_suspended_ = should_suspend; }
  [[nodiscard]] bool is_suspended() const noexcept { return is_suspended_; }

  /// Processes a packet's header. Returns false for a heartbeat or a duplicate. Throws `failure`.
  inline bool on_packet(rail_state& state, byte_reader& reader);
  /// Throws `failure`.
  void on(const frame::packet_size& change);

  void on_timer(time_point now);
  /// A rail that has exceeded `rail_timeout` while another rail was active, or null.
  [[nodiscard]] rail_state* find_silent_rail(time_point now);
  [[nodiscard]] bool has_peer_timed_out(time_point now);

  /// Discards the rails and the queued packets.
  void clear() noexcept;

 private:
  // Well above the responses that a peer can cause within its request limits.
  static constexpr std::size_t max_pending_responses = 1024;
  static constexpr std::size_t max_queued_bytes = std::size_t{1} << 20U;
  // If a packet has less free space than this, a longer message starts in the next packet.
  static constexpr std::size_t min_part_size = 256;
  // Below this size, a copy costs less than the system call that sharing a packet saves.
  static constexpr std::size_t min_long_message_size = std::size_t{128} << 10U;
  static constexpr std::size_t single_message_overhead = header_size + frame::message::overhead;

  /// A packet that accepts no more frames.
  struct sealed_packet {
    packet_ptr bytes;
    std::uint64_t sequence = 0;
    std::uint32_t response_count = 0;
    rail_id allocating_rail = rail_id::none;  // Reset to `none` once the packet has been posted.
  };

  [[gnu::always_inline]] static void encode_message(std::byte* first, const_segment message) noexcept {
    byte_writer{first}(frame::type::message, static_cast<std::uint16_t>(message.size()));
    std::memcpy(first + frame::message::overhead, message.data(), message.size());
  }
  /// Also uses one of the rail's receive credits.
  [[gnu::always_inline]] void encode_header(std::byte* first, rail_state& state, std::uint64_t sequence,
                                            std::size_t backlog) const noexcept {
    receive_credit credit{state.transport.get_receives_posted(), static_cast<std::uint16_t>(backlog)};
    packet_header header{sequence, received_sequence_, returned_credit_};
    state.credit_counter.on_sent(credit.posted);
    byte_writer out(first);
    header.fields(out);
    credit.fields(out);
  }
  [[gnu::always_inline]] void record_report() noexcept {
    reported_sequence_ = received_sequence_;
    reported_credit_ = returned_credit_;
    is_report_pending_ = is_report_due_ = false;
    has_reported_ = true;
  }

  void reserve_bytes(std::size_t size) {
    if (static_cast<std::size_t>(limit_ - cursor_) < size) begin_packet(size);
  }
  void begin_packet(std::size_t requested_size);
  void seal_packet();
  packet_ptr take_open_packet() noexcept;
  void write_parts(std::span<const segment> buffers, std::size_t size);
  void write_long_parts(std::span<const segment> buffers, std::size_t size);
  std::size_t fill_long_payload(segment storage, const_segment payload);
  void enlarge_packets();
  void shrink_packets();

  void post_sealed(bool uses_overflow = false);
  inline void post_packet(rail_state& state, packet_ptr outgoing, std::uint64_t sequence, bool uses_overflow = false);
  bool send_heartbeat(rail_state& state);
  void release_acknowledged() noexcept;

  void schedule_report();
  void record_activity(rail_state& state, time_point now) noexcept;
  void poll_transport_activity(rail_state& state, time_point now) noexcept;
  void on_backlog(rail_state& state, std::size_t packets);
  bool accept_multi_rail_sequence(std::uint64_t sequence);
  [[nodiscard]] duration get_heartbeat_period() const noexcept;

  session_clock& time_;
  const negotiated_parameters& parameters_;
  std::vector<std::unique_ptr<rail_state>> rails_;
  rail_state* primary_ = nullptr;
  traffic_stats unassigned_stats_;
  traffic_stats* stats_ = &unassigned_stats_;

  packet_ptr open_packet_;  // The newest packet, while it accepts frames.
  std::byte* cursor_ = nullptr;
  std::byte* fill_target_ = nullptr;  // Once `cursor_` reaches this, the packet accepts no further message.
  std::byte* limit_ = nullptr;
  std::uint32_t open_response_count_ = 0;
  ring_buffer<sealed_packet> sealed_;  // Unacknowledged packets, followed by unposted ones.
  std::size_t unposted_count_ = 0;
  std::size_t queued_response_count_ = 0;     // In `open_packet_` and `sealed_`.
  std::size_t in_flight_response_count_ = 0;  // Single rail only: posted since the last send completion.
  packet_sizer sizer_{parameters_};
  std::size_t receive_size_ = parameters_.packet_size;
  const std::size_t max_single_size_ = parameters_.packet_size - single_message_overhead;

  std::uint64_t written_sequence_ = 0;
  std::uint64_t posted_sequence_ = 0;
  std::uint64_t acknowledged_sequence_ = 0;
  std::uint64_t received_sequence_ = 0;
  std::uint64_t reported_sequence_ = 0;
  std::uint64_t returned_credit_ = 0;
  std::uint64_t reported_credit_ = 0;
  std::uint64_t peer_returned_credit_ = 0;

  time_point last_receive_time_;
  time_point report_deadline_ = never;
  time_point shrink_deadline_ = never;
  time_point trim_deadline_ = never;  // When to stop posting extra receives, unless `has_seen_backlog_`.
  bool has_seen_backlog_ = false;
  bool can_defer_timestamps_ = false;  // The report timer expires so soon that its time can replace a clock read.
  bool has_untimed_receive_ = false;   // The next timer expiry timestamps it.
  bool is_report_pending_ = false;
  bool is_report_due_ = false;
  bool has_reported_ = false;  // Since `report_deadline_` was set.
  bool is_suspended_ = false;
  bool was_payload_copied_ = false;  // The latest long payload, so the rail is probably busy.
};

[[gnu::always_inline]] inline bool packetiser::on_packet(rail_state& state, byte_reader& reader) {
  has_untimed_receive_ = can_defer_timestamps_;
  if (!has_untimed_receive_) record_activity(state, time_.now());

  if (reader.get_remaining().size() < header_size)
    throw_malformed("a packet of {} bytes ends inside its header", reader.get_remaining().size());
  byte_reader fields({reader.read_bytes(header_size).data(), header_size});
  const auto header = frame::read<packet_header>(fields);
  if (state.credit_counter.is_enabled()) {
    const auto credit = frame::read<receive_credit>(fields);
    state.credit_counter.on_arrival(credit);
    if (credit.backlog > 0 && credit.backlog != receive_credit::overflow_marker) on_backlog(state, credit.backlog);
  }

  if (header.acknowledged > posted_sequence_)
    throw_malformed("acknowledged sequence {} exceeds last sent sequence {}", header.acknowledged, posted_sequence_);
  peer_returned_credit_ = std::max(peer_returned_credit_, header.consumed);
  acknowledged_sequence_ = std::max(acknowledged_sequence_, header.acknowledged);
  if (header.sequence == 0 && !reader.get_remaining().empty()) throw_malformed("a heartbeat carries frames");
  if (parameters_.is_multi_rail) return accept_multi_rail_sequence(header.sequence);
  if (header.sequence == 0) return false;
  if (header.sequence != ++received_sequence_)
    throw_malformed("packet sequence {} does not match expected {}", header.sequence, received_sequence_);
  return true;
}

[[gnu::always_inline]] inline bool packetiser::try_accept_header(const packet& incoming,
                                                                 std::uint64_t used_credit) noexcept {
  byte_reader fields({incoming.data, header_size});
  packet_header header;
  header.fields(fields);
  if (!can_defer_timestamps_ || open_packet_ || header.acknowledged > posted_sequence_ || header.consumed > used_credit)
    return false;
  // One rail keeps the order of packets, so these counts are the latest.
  acknowledged_sequence_ = header.acknowledged;
  peer_returned_credit_ = header.consumed;
  if (header.sequence != received_sequence_ + 1) return false;
  if (receive_credit_counter& counter = primary_->credit_counter; counter.is_enabled()) {
    receive_credit credit;
    credit.fields(fields);
    if (credit.backlog > 0 || !counter.try_accept_arrival(credit, primary_->transport.get_receives_posted()))
      return false;
  }
  received_sequence_ = header.sequence;
  has_untimed_receive_ = is_report_pending_ = true;
  return true;
}

}  // namespace weft::detail::protocol
