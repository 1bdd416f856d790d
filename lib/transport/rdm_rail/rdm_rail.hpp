#pragma once

#include <functional>
#include <optional>

#include "transport/copying_link.hpp"
#include "transport/msg/msg_rail.hpp"
#include "transport/rdm_rail/bootstrap_overflow.hpp"
#include "transport/rdm_rail/direct_rail.hpp"
#include "transport/rdm_rail/path_access.hpp"

namespace weft::detail::rdm {

/// A main rail on a connectionless provider, and the link on which its bulk rails open.
///
/// Its packets use an endpoint that many channels share. The bootstrap TCP connection stays open: it carries endpoint
/// addresses, wakes a peer whose provider has no wait descriptor, reports the peer's disconnection, and is the
/// overflow queue. The handshakes are in rdm_rail_setup.cpp.
class rdm_rail final : public copying_link,
                       private rail::observer,
                       private peer_path::owner,
                       private direct_rail::link {
 public:
  enum class side { client, server };

  /// Called once, from the event loop. `error` is null if the rail has opened. It may close the rail.
  using open_handler = std::move_only_function<void(const failure* error)>;

  /// Starts the handshake. `bootstrap` is a connected `msg_rail`, and `path` the index of the channel's path.
  rdm_rail(engine& io_engine, msg_ep_ptr bootstrap, side local_side, std::size_t path, open_handler on_open);
  ~rdm_rail() override { close(); }

  [[nodiscard]] engine& get_engine() const noexcept { return engine_; }

  /// A client opens bulk rail `next`; a server permits the client to open one. The bulk handler is called later, from
  /// the event loop.
  void open_bulk_rail(rail_number next) noexcept;

  void start(rail::observer& rail_observer) override;
  packet_ptr allocate(std::size_t size) override { return path_->allocate(size); }
  void send(packet_ptr outgoing) override;
  bool defers_packets() override { return sends_in_flight_ > 0; }
  void enable_overflow() override;
  [[nodiscard]] bool has_sends_in_flight() const noexcept override {
    return sends_in_flight_ > 0 || (overflow_ && overflow_->is_writing());
  }
  bool poll_disconnection() override { return bootstrap_->poll_disconnection(); }
  bool probe_host(std::chrono::milliseconds timeout) override { return bootstrap_->probe_host(timeout); }

  void close() noexcept override;
  [[nodiscard]] bool is_closed() const noexcept override { return !bootstrap_; }

 private:
  // Events of the bootstrap connection.
  void on_packet(rail& source, packet& incoming, bool may_retain) override;
  void on_ready(rail& /*source*/) override {
    if (overflow_) overflow_->on_writable();
  }
  void on_transferred(rail& /*source*/, transfer& /*op*/) override {}
  void on_lost(rail& source, status cause) override;
  void on_closed(rail& /*source*/) override {}

  [[nodiscard]] bool is_peer_connected() const noexcept override { return !bootstrap_->has_peer_disconnected(); }
  void on_connected() override;
  void on_failure(const failure& cause) override;
  void on_message(packet& incoming, trailer::type kind, bool may_retain) override;
  void on_sent(trailer::type kind) override;
  void on_queued() override { overflow_->on_queued(); }

  void queue_access(rail_number number, rma_transfer& op) override;

  void on_bulk_connected() override;
  void ring_doorbell() override;
  void on_bulk_closed(const direct_rail& bulk) noexcept override;
  void on_bulk_closed(const copying_rail& bulk) noexcept override;

  void expect_traffic() noexcept;
  void restart_drain_timer();
  void report_failure(const failure& cause);
  /// Runs a handshake step, and fails the rail if it throws.
  void run_guarded(const std::function<void()>& step);

  // Handshakes.
  void advance_setup();
  void join_endpoint();
  void on_main_control_message(const control_message& message);
  void on_bulk_control_message(const control_message& message);
  void on_main_request(const control_message& message);
  void on_main_reply(const control_message& message);
  void check_peer(const control_message& message);
  /// Returns false if the endpoint cannot reach the peer, so that the rail must join another one.
  bool try_set_peer(const control_message& message);
  [[nodiscard]] std::uint64_t get_instance_id() const;
  bool try_direct_rail();
  void use_copying_rail();
  void deliver_bulk_rail(std::unique_ptr<rail> bulk);
  void close_bulk() noexcept;
  void on_deadline();
  void finish_opening();
  void send_control_message(control_message::type kind, rail_number number, std::string text = {});
  void send_endpoint_address(control_message::type kind, rail_number number, const peer_path& path);
  [[nodiscard]] location get_peer_address(const control_message& message, const rdm_ep& local_ep) const;

  std::unique_ptr<msg_rail, close_and_destroy_later> bootstrap_;
  const side side_;
  const std::size_t path_index_;
  open_handler on_open_;  // Empty once it has been called.

  rail_endpoint* endpoint_ = nullptr;
  std::optional<peer_path> path_;
  std::optional<path_access<peer_path>> access_;
  std::unique_ptr<bootstrap_overflow> overflow_;
  std::uint8_t request_count_ = 0;  // For the main rail.
  bool has_doorbell_ = false;
  clock::time_point last_post_time_;

  rail_number bulk_number_ = rail_number::main;  // The most recently requested bulk rail.
  std::uint64_t requested_bulk_rails_ = 0;
  bool has_bulk_request_ = false;  // The client awaits `reply`, or the server awaits `open`.
  owned<direct_rail> pending_direct_;
  direct_rail* direct_ = nullptr;

  bool is_peer_disconnected_ = false;
  timer deadline_timer_;  // For a handshake, or for draining after a disconnection.
  task setup_task_{[this] { run_guarded([this] { advance_setup(); }); }};
  task resume_task_{[this] { path_->resume_delivery(); }};
  task eof_task_{[this] { report_failure({status::eof, {}}); }};
};

}  // namespace weft::detail::rdm
