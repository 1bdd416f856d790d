#pragma once

#include "ofi/quirks/tcp_socket_info.hpp"
#include "transport/msg/msg_ep.hpp"
#include "transport/msg/overflow_queue.hpp"
#include "transport/rail.hpp"

namespace weft::detail {

/// A rail on one `FI_EP_MSG` connection. Each packet is one message, sent from or received into a slot.
class msg_rail final : public access_rail, public msg_ep, private msg_ep::observer, private work_queue::owner {
 public:
  /// A bulk rail carries remote access, and packets only if receives pin no memory. A bootstrap connection only
  /// accompanies an RDM rail.
  enum class rail_kind : std::uint8_t { main, bulk, bootstrap };

  /// The packet size for a provider. Packets are small if receives pin memory.
  static std::uint16_t get_packet_size(const ofi::traits& traits) noexcept;
  /// The value of `capabilities::initial_receives`.
  static std::uint8_t get_initial_receive_count(const ofi::traits& traits) noexcept;

  /// Receives of `packet_size` are posted before the handshake. Throws `failure`.
  msg_rail(engine& owner, const ofi::provider& provider, const fi_info& entry, std::string local_private_data,
           std::size_t packet_size, rail_kind kind = rail_kind::main);

  void start(rail::observer& rail_observer) override;
  /// Undoes `start`, after a handshake in packets: the next observer finds the rail as if it had just connected. Call
  /// it from `on_packet`.
  void stop() noexcept;
  void commit(packet& reserved) override;
  packet_ptr allocate(std::size_t size) override;
  void send(packet_ptr outgoing) override;
  std::size_t send_with_payload(packet_ptr outgoing, const_segment payload) override;
  bool defers_packets() override;
  void configure_receives(std::size_t size, std::size_t count) override;
  void enable_overflow() override;
  bool reserve_overflow(std::size_t size) override;
  [[nodiscard]] bool has_sends_in_flight() const noexcept override;
  void start_access(rma_transfer& op) override;
  std::optional<registered_memory> register_memory(segment chunk, segment buffer,
                                                   registration_purpose purpose) override;
  rma_address expose(const persistent_memory& grant) override;

  void close() noexcept override;
  [[nodiscard]] bool is_closed() const noexcept override { return state_ == state::closed; }
  [[nodiscard]] std::optional<std::chrono::milliseconds> get_time_since_receive() const noexcept override;
  [[nodiscard]] std::optional<std::chrono::milliseconds> get_idle_time() const noexcept override;
  [[nodiscard]] std::optional<std::chrono::microseconds> get_min_round_trip() const noexcept override;
  [[nodiscard]] const connection_info& get_connection_info() const noexcept override { return info_; }
  [[nodiscard]] traffic_stats& get_counters() noexcept override { return meter_; }

  /// Queries the socket, which detects a disconnect before the provider has read up to it.
  [[nodiscard]] bool has_peer_disconnected() const noexcept;
  bool poll_disconnection() override;
  bool probe_host(std::chrono::milliseconds timeout) override;

 private:
  ///     queueing -> delivering   the rail has started, and `early_packets_` is empty
  ///     any      -> failed       a receive has failed, so later packets are dropped; final
  enum class receive_state : std::uint8_t { queueing, delivering, failed };

  // Packets and remote accesses share the endpoint's send queue.
  static constexpr std::uint32_t max_packets_in_flight = ofi::queue_depth / 2;

  template <void (msg_rail::*Function)(packet&, const completion&)>
  using handler = member_handler<msg_rail, packet, Function>;

  void on_received(packet& slot, const completion& entry);
  void on_sent(packet& slot, const completion& entry);
  void on_committed_sent(packet& slot, const completion& entry);
  inline void finish_send(const completion& entry);
  inline void deliver(packet_ptr received);
  [[gnu::noinline]] void queue_or_drop(packet& slot, const completion& entry);
  inline packet* try_allocate_receive() noexcept;
  [[gnu::noinline]] packet* try_allocate(std::size_t size) noexcept;
  inline void add_receive(packet& slot);
  inline bool post_receive(packet& slot);
  inline bool try_inject(const packet& outgoing);
  inline long post_send(packet& outgoing, detail::completion_handler& send_handler) noexcept;
  [[gnu::noinline]] void on_commit_failed(long result);
  [[gnu::noinline]] void report_ready();
  [[gnu::noinline]] void on_send_post_failed(long result);
  bool post_first_of_backlog();
  void post_backlog();
  [[gnu::noinline]] void deliver_and_reuse(packet& received);
  bool copy_to_slot(packet_ptr& outgoing);
  void deliver_early_packets();
  template <class Field>
  [[nodiscard]] std::optional<Field> query_socket(Field ofi::tcp_socket_info::* field) const noexcept;

  void post_doorbell_receive(packet_ptr slot);
  void append_to_overflow(const packet& outgoing);
  void poll_overflow();
  [[gnu::noinline]] void on_doorbell(packet_ptr doorbell);
  void post_overflow_access();
  void on_overflow_accessed(packet& slot, const completion& entry);

  struct overflow_state {
    explicit overflow_state(msg_rail& parent)
        : poll_timer(parent.engine_, [&parent] { parent.poll_overflow(); }),
          access_handler(parent),
          retry_timer(parent.engine_, [&parent] { parent.post_overflow_access(); }) {}

    std::optional<overflow_writer> writer;
    bool is_reserved = false;
    bool is_occupied = false;  // The queue then counts as one send in flight, and blocks other packets.
    clock::duration poll_interval{};
    timer poll_timer;

    overflow_reader reader;
    bool has_doorbell_receive = false;
    handler<&msg_rail::on_overflow_accessed> access_handler;
    timer retry_timer;
  };

  packet* try_allocate_reserved(std::size_t size) noexcept override;
  void on_opened() override;
  void on_closing() noexcept override;
  void retry_posts() override;
  void on_disconnected(msg_ep& endpoint, status cause) override;
  void on_transferred(transfer& op) override { observer_->on_transferred(*this, op); }

  rail::observer* observer_ = nullptr;
  handler<&msg_rail::on_received> receive_handler_{*this};
  handler<&msg_rail::on_sent> send_handler_{*this};
  handler<&msg_rail::on_committed_sent> commit_handler_{*this};

  packet_list posted_;
  packet_ptr committed_;           // The posted packet from `commit`, which is not in `posted_`.
  packet_list early_packets_;      // Received before `start`.
  packet_list backlog_;            // Sends that the provider has not accepted yet.
  packet_list unposted_receives_;  // Counted as posted, since a packet waits for them and their order matters.
  std::size_t receive_size_;
  slot_class* packet_slots_ = nullptr;  // The pool's slots of `receive_size_`, if packets are registered.
  std::size_t quota_slot_size_ = 0;     // The slot size for which this rail has increased the pool's packet quota.
  std::uint32_t quota_slot_count_ = 0;
  std::uint32_t min_receives_;
  std::uint32_t target_receives_;
  std::uint32_t receive_count_ = 0;
  const bool is_registered_ = get_traits().needs_local_registration;
  receive_state receive_state_ = receive_state::queueing;
  bool is_ready_expected_ = false;   // Whether the sends in flight must be followed by `on_ready`.
  bool has_wrapped_writes_ = false;  // Whether a `deferred_copy` has seen the provider write to the socket.

  std::size_t max_inject_size_ = 0;
  std::uint32_t injection_count_ = 0;
  std::uint64_t last_injection_poll_ = 0;
  std::uint64_t last_release_count_ = 0;
  std::unique_ptr<overflow_state> overflow_;
  task ready_task_{[this] { deliver_early_packets(); }};
};

}  // namespace weft::detail
