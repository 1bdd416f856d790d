// Fuzzes one end of an RDM rail with arbitrary control messages, requests and replies, in any order. Also changes
// the unauthenticated messages of an overflow connection.

#include <deque>
#include <list>
#include <map>
#include <string>

#include "granted_memory.hpp"
#include "script.hpp"
#include "transport/overflow_protocol.hpp"
#include "transport/rdm_rail/path_access.hpp"
#include "transport/rdm_rail/resequencer.hpp"

namespace weft::fuzz {
namespace {

using namespace detail::rdm;

constexpr rail_number bulk{1};

/// Frees each access's buffers as early as allowed, so that AddressSanitizer detects any later use.
class rail_harness final : copy_access::owner {
 public:
  void start_access(script& input) {
    access& added = accesses_.emplace_back();
    added.rail = input.next_flag() ? bulk : rail_number::main;
    added.kind = input.next_flag() ? transfer::opcode::put : transfer::opcode::get;
    added.bytes.attach_to(added, 1 + input.next_number() % 4000, input);
    copy_access_.start(added.rail, added);
    copy_access_.send_all();
  }

  void close_bulk_rail() {
    copy_access_.cancel(bulk);
    accesses_.remove_if([](const access& entry) { return entry.rail == bulk; });
  }

  void drain_backlog() noexcept { backlog_ = 0; }

  void on_message(const packet& incoming, const trailer& message_trailer) {
    kinds_.try_emplace(message_trailer.sequence, message_trailer.kind);
    resequencer_.try_accept(message_trailer) ? deliver(incoming, message_trailer.kind)
                                             : resequencer_.buffer_message(incoming, message_trailer);
    while (const auto next = resequencer_.pop_next()) deliver(*next->bytes, next->kind);
    require(granted_.is_read_only_intact(), "read-only memory is not written");
  }

 private:
  friend path_access<rail_harness>;

  struct access : rma_transfer {
    guarded_buffers bytes;
    rail_number rail{};
  };

  void deliver(const packet& message, trailer::type kind) {
    require(kinds_.at(delivered_++) == kind, "messages are delivered in order");
    copy_access_.on_message(message.get_bytes());
  }

  [[nodiscard]] std::size_t get_max_message_size() const noexcept { return 100; }
  packet_ptr allocate(std::size_t size) { return packet_ptr::allocate_on_heap(size + trailer::size); }
  void send(packet_ptr outgoing, trailer::type /*kind*/) {
    require(outgoing->size <= get_max_message_size() && outgoing->size + trailer::size <= outgoing->capacity,
            "a message fits max_message_size and its packet's capacity");
    ++backlog_;
  }
  [[nodiscard]] std::size_t get_backlog_size() const noexcept { return backlog_; }

  [[nodiscard]] bool is_rail_open(rail_number rail) const noexcept override { return rail <= bulk; }
  std::optional<grant_view> find_region(rail_number /*rail*/, rma_address first, std::size_t /*size*/,
                                        remote_access /*required*/) override {
    return granted_.find(first.key);
  }
  void on_access_complete(rail_number rail, transfer& op) override {
    const auto matches = [&](const access& entry) { return &entry == &op && entry.rail == rail; };
    require(accesses_.remove_if(matches) == 1, "an access completes once");
  }

  granted_memory granted_{200};
  std::list<access> accesses_;
  std::size_t backlog_ = 0;
  std::map<std::uint32_t, trailer::type> kinds_;  // By sequence number.
  std::uint32_t delivered_ = 0;
  traffic_stats stats_;
  resequencer resequencer_;
  path_access<rail_harness> copy_access_{*this, *this, stats_};
};

/// A well-formed request or reply with arbitrary field values, or raw input.
packet_ptr make_message(script& input) {
  using type = copy_access::message_type;
  const type kind{static_cast<std::uint8_t>(1 + input.next_below(4))};
  const std::vector<std::byte> filler(100);
  packet_ptr result = packet_ptr::allocate_on_heap(200);
  byte_writer out(result->data);
  if (input.next_below(8) == 0) {
    const const_segment raw_bytes = input.next_bytes();
    out.append(raw_bytes.first(std::min(raw_bytes.size(), filler.size())));
  } else if (kind == type::reply) {
    out(kind, static_cast<std::uint8_t>(input.next_below(6)));
    out.append(const_segment(filler).first(input.next_flag() ? 0 : input.next_below(filler.size())));
  } else {
    rail_number rail{};
    std::uint32_t size = 0;
    rma_address remote_address;
    input(rail, size, remote_address.address, remote_address.key);
    const auto count = static_cast<std::uint16_t>(input.next_below(8) == 0 ? input.next_number() : 1);
    out(kind, rail, remote_address.key, count, remote_address.address, size);
    if (kind == type::put) out.append(const_segment(filler).first(size % filler.size()));
  }
  result->size = static_cast<std::uint32_t>(out.get_written().size());
  return result;
}

void check_control_message(const_segment bytes) {
  const control_message read = control_message::decode(bytes);
  if (read.kind == control_message::type::doorbell || bytes.size() > control_message::max_size) return;
  require(std::ranges::equal(read.encode()->get_bytes(), bytes), "a control message survives a round trip");
}

void run(const_segment data) {
  // The harness delivers both kinds alike, and uses them to check the order.
  constexpr std::array kinds{trailer::type::packet, trailer::type::access};
  script input(data);
  rail_harness harness;
  for (std::uint32_t sent = 0; !input.is_exhausted();) {
    switch (input.next_below(8)) {
      case 0:
        check_control_message(input.next_bytes());
        break;
      case 1:
        harness.start_access(input);
        break;
      case 2:
        input.next_flag() ? harness.close_bulk_rail() : harness.drain_backlog();
        break;
      default:
        const trailer::type kind = kinds.at(input.next_below(kinds.size()));
        const auto sequence = input.next_below(4) == 0 ? static_cast<std::uint32_t>(input.next_number()) : sent++;
        harness.on_message(*make_message(input), {.sequence = sequence, .kind = kind});
    }
  }
}

/// Sends packets on both paths of a rail with an overflow connection, and delays each path arbitrarily.
class overflow_harness {
 public:
  void run_step(script& input) {
    switch (input.next_below(5)) {
      case 0:
        return send_packet(input);
      case 1:
        return receive_direct_packet();
      case 2:
        forward_message(fragments_, receiver_, input);
        return deliver_diverted_packets();
      case 3:
        if (const packet_ptr message = receiver_.take_acknowledgement())
          acknowledgements_.emplace_back(to_text(message->get_bytes()));
        return;
      default:
        return forward_message(acknowledgements_, sender_, input);
    }
  }

  [[nodiscard]] bool has_changed_message() const noexcept { return has_changed_message_; }

 private:
  static constexpr std::size_t max_packet_size = 1200;

  void send_packet(script& input) {
    const std::string bytes(input.next_number() % (max_packet_size + 1), static_cast<char>(undelivered_.size()));
    if (!sender_.has_unacknowledged_packets() && input.next_flag()) {
      sender_.count_sent_packet();
      direct_packets_.push_back(bytes);
    } else {
      if (!sender_.can_divert_packet(bytes.size())) return;
      for (const packet_ptr& message : sender_.divert_packet(to_bytes(bytes)))
        fragments_.emplace_back(to_text(message->get_bytes()));
    }
    undelivered_.push_back(bytes);
  }

  void forward_message(std::deque<std::string>& messages, overflow_protocol& destination, script& input) {
    if (messages.empty()) return;
    const std::string received = mutate_bytes(messages.front(), input);
    if (received != messages.front()) has_changed_message_ = true;
    messages.pop_front();
    destination.on_message(to_bytes(received));
  }

  void receive_direct_packet() {
    if (direct_packets_.empty()) return;
    receiver_.count_received_packet();
    check_delivery(direct_packets_.front());
    direct_packets_.pop_front();
    deliver_diverted_packets();
  }

  void deliver_diverted_packets() {
    while (const packet_ptr next = receiver_.pop_next_packet()) check_delivery(to_text(next->get_bytes()));
  }

  void check_delivery(std::string_view bytes) {
    require(bytes.size() <= max_packet_size, "a packet does not exceed max_packet_size");
    if (has_changed_message_) return;
    require(!undelivered_.empty() && undelivered_.front() == bytes, "packets are delivered once, in order");
    undelivered_.pop_front();
  }

  overflow_protocol sender_{max_packet_size};
  overflow_protocol receiver_{max_packet_size};
  std::deque<std::string> direct_packets_;
  std::deque<std::string> fragments_;
  std::deque<std::string> acknowledgements_;
  std::deque<std::string> undelivered_;
  bool has_changed_message_ = false;
};

void check_overflow_messages(script input) {
  overflow_harness harness;
  try {
    while (!input.is_exhausted()) harness.run_step(input);
  } catch (const failure& cause) {
    require(harness.has_changed_message() && cause.get_code() == status::malformed_frame && is_printable(cause.what()),
            "only a changed overflow message fails, with malformed_frame");
  }
}

}  // namespace
}  // namespace weft::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace weft::fuzz;
  check_overflow_messages(script(std::as_bytes(std::span(data, size))));
  try {
    run(std::as_bytes(std::span(data, size)));
  } catch (const failure& cause) {
    require(cause.get_code() == status::malformed_frame && is_printable(cause.what()),
            "an invalid message fails with malformed_frame");
  }
  return 0;
}
