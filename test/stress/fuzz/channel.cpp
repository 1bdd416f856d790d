// Fuzzes one end of a channel. The input drives the peer, the provider, the clock and the user.

#include <array>
#include <list>
#include <map>
#include <set>

#include <deque>
#include "channel/protocol/session.hpp"
#include "script.hpp"

namespace weft::fuzz {
namespace {

using namespace protocol;
using namespace std::chrono_literals;

constexpr std::size_t max_message_size = 70'000;
constexpr std::size_t notification_limit = 3;

/// A user operation. It is freed by the first `release_completed` after its completion.
struct tracked_operation {
  std::shared_ptr<operation> op;
  guarded_buffers buffers{};
  bool is_receive = false;
  bool completed = false;
};

class channel_harness final : private session_host {
 public:
  channel_harness(script& input, const negotiated_parameters& parameters)
      : script_(input), session_(*this, parameters) {
    attach_rail();
  }

  void run_script() {
    while (!script_.is_exhausted()) step();
    closed_ = true;
    session_.close();
    // From here on, the peer sends nothing and the provider completes nothing.
    for (const time_point limit = now_ + 1min; !session_.has_ended(); fire_timer()) {
      require(timer_expiry_ < limit, "a closed session ends");
    }
    for (scripted_rail& rail : rails_) rail.finish_closing();
    require(ended_, "the end is reported once every rail has closed");
    release_completed();
    require(tracked_operations_.empty(), "every operation completes");
  }

 private:
  /// A rail whose behaviour the input selects.
  class scripted_rail final : public access_rail {
   public:
    scripted_rail(channel_harness& owner, rail_id id)
        : id(id), owner_(owner), closes_asynchronously_(owner.script_.next_flag()) {
      const bool is_nic = owner.script_.next_flag();
      capabilities_ = {owner.script_.next_flag(), is_nic, static_cast<std::uint8_t>(is_nic ? 4 : 0)};
      capabilities_.packs_extents = is_bulk(id) && !is_nic;
      if (is_bulk(id)) capabilities_.max_sends = 64;
      capabilities_.sends_payloads_directly = !is_bulk(id) && !is_nic;
      receives_posted_ = 4;
    }

    void start(observer& rail_observer) override { session_observer = &rail_observer; }
    packet_ptr allocate(std::size_t size) override { return packet_ptr::allocate_on_heap(size); }
    bool defers_packets() override { return sends_in_flight_ > 0; }
    void configure_receives(std::size_t /*size*/, std::size_t /*count*/) override {}
    rma_address expose(const persistent_memory& /*grant*/) override { return {}; }
    [[nodiscard]] bool is_closed() const noexcept override { return !is_open && !closes_asynchronously_; }
    [[nodiscard]] std::optional<std::chrono::microseconds> get_min_round_trip() const noexcept override { return 10us; }
    [[nodiscard]] const connection_info& get_connection_info() const noexcept override { return owner_.info_; }
    [[nodiscard]] traffic_stats& get_counters() noexcept override { return owner_.stats_; }

    void send(packet_ptr outgoing) override {
      const negotiated_parameters& parameters = owner_.session_.get_parameters();
      if (is_bulk(id)) {
        require(is_open && outgoing->size <= packed_access::max_packet_size, "a packed access fits its open rail");
        ++sends_in_flight_;
        return touch_memory(outgoing->get_bytes());
      }
      require(is_open && can_send(), "packets go to open rails that can send");
      require(outgoing->size <= get_max_packet_size(parameters, parameters.peer.window),
              "a packet does not exceed the negotiated size");
      byte_reader in(outgoing->get_bytes());
      owner_.last_posted_ = std::max(owner_.last_posted_, frame::read<packet_header>(in).sequence);
      touch_memory(outgoing->get_bytes());
      ++sends_in_flight_;
      ++sent;
    }

    void start_access(rma_transfer& op) override {
      require(is_open, "transfers go to open rails");
      accesses_.push_back(&op);
    }

    std::optional<registered_memory> register_memory(segment required, segment buffer,
                                                     registration_purpose /*purpose*/) override {
      require(contains(buffer, required), "the required range lies within its buffer");
      if (owner_.script_.next_flag()) return std::nullopt;
      const segment memory = owner_.script_.next_flag() ? required : buffer;
      return registered_memory{
          memory, {}, nullptr, {memory.data(), [memory](const void* /*first*/) { touch_memory(memory); }}};
    }

    void close() noexcept override {
      require(std::exchange(is_open, false), "a rail is closed once");
      for (const transfer* op : std::exchange(accesses_, {}))
        std::ranges::for_each(op->buffers, [](segment buffer) { touch_memory(buffer); });
    }

    void finish_closing() {
      if (!is_open && std::exchange(closes_asynchronously_, false)) session_observer->on_closed(*this);
    }

    void complete_next_event() {
      if (!is_open) return finish_closing();
      if (accesses_.empty() || owner_.script_.next_flag()) {
        sends_in_flight_ -= std::min(sends_in_flight_, 1U);
        return session_observer->on_ready(*this);
      }
      transfer& op = *accesses_.front();
      accesses_.pop_front();
      for (const segment buffer : op.buffers) touch_memory(buffer);
      session_observer->on_transferred(*this, op);
    }

    void deliver(packet& incoming) {
      ++receives_posted_;
      if (is_open) session_observer->on_packet(*this, incoming, owner_.script_.next_flag());
    }

    const rail_id id;
    observer* session_observer = nullptr;
    bool is_open = true;
    std::uint16_t sent = 0;

   private:
    channel_harness& owner_;
    bool closes_asynchronously_;
    std::deque<transfer*> accesses_;
  };

  void step() {
    switch (script_.next_below(10)) {
      case 0:
        return start_user_operation();
      case 1:
        return release_completed();
      case 2:
        now_ += 10us;
        return pick_rail().complete_next_event();
      case 3:
        if (timer_expiry_ != never && !session_.has_ended()) fire_timer();
        return;
      case 4:
        return script_.next_flag() ? attach_rail() : session_.drop_rail(pick_rail().id, status::connection_reset);
      case 5:
        return script_.next_flag() ? receive_packed_access() : receive_packet(pick_rail(), script_.next_bytes());
      default:
        return receive_frames();
    }
  }

  // User actions.

  void start_user_operation() {
    if (closed_) return;
    switch (script_.next_below(11)) {
      case 0:
        return session_.send(create_operation<transfer>(script_.next_number() % (max_message_size + 1)));
      case 1:
        return receive();
      case 2:
        return access(create_operation<remote_transfer>(script_.next_number() % max_message_size),
                      transfer::opcode::put);
      case 3:
        return access(create_operation<remote_transfer>(script_.next_number() % max_message_size),
                      transfer::opcode::get);
      case 4:
        return access(create_operation<atomic_transfer>(),
                      script_.next_flag() ? transfer::opcode::fetch_add : transfer::opcode::fence);
      case 5:
        return cancel(operation_id{script_.next_number()});
      case 6:
        return script_.next_flag() ? session_.cancel_all() : session_.shutdown_receiving();
      case 7:
        return session_.shutdown(&create_operation<operation>());
      case 8:
        return script_.next_flag() ? revoke(grant_id{script_.next_number()}) : drop(grant_id{script_.next_number()});
      case 9:
        return read_notifications(grant_id{script_.next_below(4)});
      default:
        closed_ = true;
        return session_.close();
    }
  }

  template <class Op>
  Op& create_operation() {
    const auto op = std::make_shared<Op>();
    op->id = operation_id{++last_operation_id_};
    tracked_operations_.push_back({op});
    return *op;
  }

  template <class Op>
  Op& create_operation(std::size_t size) {
    Op& op = create_operation<Op>();
    tracked_operations_.back().buffers.attach_to(op, size, script_);
    return op;
  }

  void receive() {
    const bool is_stream = session_.get_parameters().kind == framing::bytes;
    const auto mode = is_stream ? receive_operation::receive_mode::fill_buffers
                                : static_cast<receive_operation::receive_mode>(script_.next_below(3));
    auto& op = create_operation<receive_operation>(
        mode == receive_operation::receive_mode::fill_buffers ? script_.next_number() % max_message_size : 0);
    op.mode = mode;
    tracked_operations_.back().is_receive = true;
    session_.receive(op);
  }

  void access(remote_transfer& op, transfer::opcode kind) {
    op.kind = kind;
    op.target.grant = grant_id{script_.next_below(3)};
    if (kind == transfer::opcode::put && op.target.grant != grant_id::none && script_.next_flag())
      op.notification = script_.next_number();
    if ((kind == transfer::opcode::put || kind == transfer::opcode::get) && !op.buffers.empty() &&
        script_.next_flag()) {
      const std::size_t half = op.buffers.front().size() / 2;
      op.target.size = max_message_size;
      plan_extents(op, std::array{extent{0, half, half}, extent{half, 0, half}});
    }
    session_.access(op);
  }

  void cancel(operation_id id) {
    const auto found = std::ranges::find_if(tracked_operations_, [&](const tracked_operation& tracked) {
      return tracked.op->id == id && !tracked.completed;
    });
    session_.cancel(id, found == tracked_operations_.end() ? nullptr : found->op.get());
  }

  void revoke(grant_id grant) {
    if (!session_.has_ended() && find_grant(grant) && revoking_.insert(grant).second) session_.revoke(grant);
  }

  void drop(grant_id grant) {
    if (!session_.has_ended() && grants_.erase(grant) > 0) session_.drop(grant);
  }

  void read_notifications(grant_id grant) {
    unread_notification_counts_.erase(grant);
    session_.on_notification_space(grant);
  }

  void release_completed() {
    for (auto done = tracked_operations_.begin();
         (done = std::ranges::find(tracked_operations_, true, &tracked_operation::completed)) !=
         tracked_operations_.end();
         tracked_operations_.erase(done)) {
      if (!done->is_receive) continue;
      auto& op = static_cast<receive_operation&>(*done->op);
      session_.take_result(op);
      if (op.result != status::ok) continue;
      require(op.transferred <= max_message_size, "no message is longer than max_message_size");
      if (op.mode == receive_operation::receive_mode::fill_buffers)
        require(op.transferred <= op.size, "a message fits its receive");
      if (op.mode == receive_operation::receive_mode::owned_message) touch_memory({op.bytes.get(), op.transferred});
    }
  }

  // Provider and clock events.

  void attach_rail() {
    if (session_.has_ended()) return;
    const std::size_t path = script_.next_below(3);
    const bool bulk = !rails_.empty() && script_.next_flag();
    if (!bulk && !session_.get_parameters().is_multi_rail && !rails_.empty()) return;
    if (bulk && script_.next_below(4) == 0) return session_.on_bulk_failed(path, {status::timed_out, "no response"});
    const rail_id id = bulk ? make_bulk_id(++serials_[path], path) : make_rail_id(++serials_[path], path);
    if (std::ranges::any_of(rails_, [&](const auto& rail) {
          return rail.is_open && is_bulk(rail.id) == is_bulk(id) && get_path_index(rail.id) == get_path_index(id);
        }))
      return;
    scripted_rail& new_rail = rails_.emplace_back(*this, id);
    session_.attach(new_rail.id, new_rail, new_rail.get_capabilities().initial_receives);
  }

  // Picks one of the three newest rails, which are the most likely to be open.
  scripted_rail& pick_rail() {
    return rails_[rails_.size() - 1 - script_.next_below(std::min<std::size_t>(rails_.size(), 3))];
  }

  void fire_timer() {
    now_ = std::max(now_, std::exchange(timer_expiry_, never));
    session_.on_timer();
  }

  // Peer input.

  void receive_packet(scripted_rail& rail, const_segment bytes) {
    if (bytes.size() > session_.get_parameters().packet_size) return;  // The provider would report truncation.
    // An exact-size allocation, so that AddressSanitizer detects over-reads.
    const packet_ptr incoming = packet_ptr::allocate_on_heap(bytes.size());
    std::ranges::copy(bytes, incoming->data);
    incoming->size = incoming->capacity;
    rail.deliver(*incoming);
    require(session_.available() <= session_.get_parameters().local.window + max_message_size,
            "unread bytes do not exceed the window");
  }

  // A well-formed request or reply with arbitrary field values.
  void receive_packed_access() {
    using type = copy_access::message_type;
    std::array<std::byte, 1024> storage{};
    byte_writer out(storage.data());
    const type kind{static_cast<std::uint8_t>(1 + script_.next_below(4))};
    std::size_t data_size = 0;
    if (kind == type::reply) {
      out(kind, static_cast<std::uint8_t>(script_.next_below(6)));
      data_size = script_.next_number();
    } else {
      const auto count = static_cast<std::uint16_t>(script_.next_below(4));
      out(kind, script_.next_number(), count);
      for (std::size_t index = 0; index < count; ++index) {
        const auto size = static_cast<std::uint32_t>(script_.next_number());
        out(script_.next_number(), size);
        if (kind == type::put) data_size += size;
      }
    }
    receive_packet(pick_rail(), std::span(storage).first(out.get_written().size() + data_size % 512));
  }

  // Uses a valid header, since few inputs would otherwise reach the frames.
  void receive_frames() {
    std::vector<std::byte> packet;
    consumed_ += script_.next_flag() ? script_.next_number() : 0;
    append(packet, packet_header{++sequence_, script_.next_flag() ? last_posted_ : 0, consumed_});
    scripted_rail& rail = pick_rail();
    append(packet, receive_credit{static_cast<std::uint16_t>(rail.sent + 4),
                                  static_cast<std::uint16_t>(script_.next_number())});
    do {
      using namespace frame;
      append_one_of<message, part, credit_request, rendezvous_request, rendezvous_cancel, rendezvous_done, key_request,
                    key_reply, inline_data, key_release, rail_bytes, lookup, key, atomic, result, frame::revoke,
                    revoked, frame::close_rail, rail_closed, port, fin, bye, flush_key, bulk_rail, transient_key,
                    grant_release, copied_access, rendezvous_claim, rendezvous_commit, rendezvous_abort, long_part,
                    rendezvous_push, rendezvous_data, notification_request, notification_reply, notification_credit,
                    notification>(packet);
    } while (script_.next_flag());
    receive_packet(rail, packet);
  }

  template <class... Frames>
  void append_one_of(std::vector<std::byte>& packet) {
    constexpr std::array appenders{&channel_harness::append_any<Frames>...};
    (this->*appenders[script_.next_below(appenders.size())])(packet);
  }

  template <class Frame>
  void append_any(std::vector<std::byte>& packet) {
    Frame result;
    result.fields(script_);
    if constexpr (requires { result.rail; }) {
      if (script_.next_flag()) result.rail = pick_rail().id;
    }
    packet.push_back(static_cast<std::byte>(Frame::code));
    append(packet, result);
    // These frames are followed by `size` payload bytes.
    if constexpr (requires { requires sizeof result.size == sizeof(std::uint16_t); } ||
                  std::is_same_v<Frame, frame::long_part> || std::is_same_v<Frame, frame::rendezvous_data>) {
      if (packet.size() <= max_packet_size && result.size <= UINT16_MAX) packet.resize(packet.size() + result.size);
    }
  }

  static void append(std::vector<std::byte>& packet, auto value) {
    std::array<std::byte, frame::max_size> storage{};
    byte_writer out(storage.data());
    value.fields(out);
    packet.insert(packet.end(), out.get_written().begin(), out.get_written().end());
  }

  // The `session_host` interface.

  time_point now() override { return now_; }
  void set_session_timer(time_point expiry) override { timer_expiry_ = expiry; }

  void complete(operation& op, status result) override {
    const auto entry =
        std::ranges::find(tracked_operations_, &op, [](const tracked_operation& tracked) { return tracked.op.get(); });
    require(entry != tracked_operations_.end() && !std::exchange(entry->completed, true),
            "an operation completes once");
    require(!op.is_linked(), "a completed operation is unlinked");
    op.result = result;
  }

  void set_work_pending(bool /*is_pending*/) override {}
  void set_error_text(const std::string& text) override { require(is_printable(text), "the error text is printable"); }
  void on_rail_closed(rail_id /*rail*/, status /*cause*/) override { ++rails_closed_; }

  std::optional<std::uint16_t> admit_bulk_rail(rail_id /*main_rail*/) override {
    return script_.next_flag() ? std::optional(static_cast<std::uint16_t>(script_.next_number())) : std::nullopt;
  }
  bool dial_bulk_rail(rail_id /*main_rail*/, std::uint16_t /*port*/) override { return script_.next_flag(); }

  std::optional<grant_view> find_grant(grant_id grant) override {
    const auto found = grants_.find(grant);
    if (found == grants_.end() || revoking_.contains(grant)) return std::nullopt;
    // A grant's id equals its rights. Its memory starts and ends off a word boundary.
    return grant_view{segment(found->second).subspan(1), static_cast<remote_access>(grant)};
  }

  std::optional<grant_view> find_raw_grant(rma_address start, std::size_t /*size*/,
                                           remote_access /*required*/) override {
    return find_grant(grant_id{start.key});
  }

  std::optional<rma_address> open_grant(grant_id grant, rail_id rail) override {
    require(find_grant(grant) && std::ranges::find(rails_, rail, &scripted_rail::id)->is_open,
            "only a live grant is opened, on an open rail");
    return script_.next_flag() ? std::nullopt : std::optional(rma_address());
  }

  void on_revoked(grant_id grant) override {
    require(revoking_.contains(grant) && grants_.erase(grant) == 1, "a revocation ends once");
  }

  std::size_t request_notification_space(grant_id grant, std::size_t credit) override {
    require(grant == grant_id{3} && find_grant(grant), "only a live, writable grant gives notification credit");
    return notification_limit - unread_notification_counts_[grant] - credit;
  }

  void push_notification(grant_id grant, std::uint64_t /*value*/) override {
    require(find_grant(grant) && ++unread_notification_counts_[grant] <= notification_limit,
            "a notification has space in a live grant");
  }

  void on_port(std::string_view address) override { touch_memory(to_bytes(address)); }

  void on_ended(status /*cause*/, const std::string& text) override {
    require(!std::exchange(ended_, true) && rails_closed_ == rails_.size(),
            "a session ends once, with its rails closed");
    require(is_printable(text), "the error text is printable");
  }

  script& script_;
  time_point now_{1h};
  time_point timer_expiry_ = never;
  traffic_stats stats_;
  connection_info info_;
  std::deque<scripted_rail> rails_;
  std::size_t rails_closed_ = 0;
  std::array<std::uint32_t, max_paths> serials_{};

  std::uint64_t last_posted_ = 0;
  std::uint64_t sequence_ = 0;
  std::uint64_t consumed_ = 0;
  std::map<grant_id, std::vector<std::byte>> grants_{{grant_id{1}, std::vector<std::byte>(21)},
                                                     {grant_id{3}, std::vector<std::byte>(21)}};
  std::set<grant_id> revoking_;
  std::map<grant_id, std::size_t> unread_notification_counts_;
  std::list<tracked_operation> tracked_operations_;
  std::uint64_t last_operation_id_ = 0;
  bool closed_ = false;
  bool ended_ = false;
  session session_;
};

/// The peer's hello: raw input, or a valid hello partly overwritten with input.
std::string make_hello(script& input) {
  hello valid = hello::from_options(framing::messages, {.receive_window = 1024});
  if (input.next_flag()) {  // Packets can then grow, so that the longest messages are pushed.
    valid.window = 40'000;
    valid.packet_size = 16U << 10U;
  }
  std::string data = input.next_flag() ? "" : valid.encode();
  const std::size_t offset = input.next_below(data.size() + 1);
  const std::string_view patch = to_text(input.next_bytes());
  return data.replace(offset, patch.size(), patch);
}

void run(script input) {
  hello peer;
  try {
    const std::string data = make_hello(input);
    peer = hello::decode(data);
    require(data.starts_with(peer.encode()), "a hello survives a round trip");
  } catch (const failure& cause) {
    return require(is_printable(cause.what()), "the error text is printable");
  }
  const framing kind = input.next_flag() ? framing::bytes : framing::messages;
  const hello local = hello::from_options(kind, {.max_message_size = max_message_size, .receive_window = 1024});
  const std::size_t packet_size = input.next_flag() ? peer.packet_size : min_packet_size;
  negotiated_parameters parameters = negotiate(local, peer, packet_size, input.next_flag(), 3s);
  parameters.is_client = input.next_flag();
  channel_harness(input, parameters).run_script();
}

}  // namespace
}  // namespace weft::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  weft::fuzz::run(weft::fuzz::script(std::as_bytes(std::span(data, size))));
  return 0;
}
