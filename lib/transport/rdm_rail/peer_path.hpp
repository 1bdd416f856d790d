#pragma once

#include <optional>

#include "transport/rdm_rail/rail_endpoint.hpp"
#include "transport/rdm_rail/resequencer.hpp"

namespace weft::detail::rdm {

/// One rail's messages to and from its peer on a `rail_endpoint`. They are delivered in send order, even if the
/// provider reorders them.
///
/// The client first sends probes until the server replies. This verifies that the provider reaches the peer, and makes
/// it connect while the peer is known to be running.
class peer_path final : private completion_handler {
 public:
  /// Called from the event loop, `on_message` or `resume_delivery`, never from other members. Callbacks may close the
  /// path.
  class owner {
   public:
    /// False if the peer is known to have disconnected. Must not close the path.
    [[nodiscard]] virtual bool is_peer_connected() const noexcept = 0;
    /// The server has replied to a probe.
    virtual void on_connected() = 0;
    /// A message was lost, or the peer violated the protocol.
    virtual void on_failure(const failure& cause) = 0;
    virtual void on_message(packet& /*incoming*/, trailer::type /*kind*/, bool /*may_retain*/) {}
    virtual void on_sent(trailer::type /*kind*/) {}
    /// After `enable_diversion`, `send` calls this. Must not close the path.
    virtual void on_queued() {}

   protected:
    ~owner() = default;
  };

  peer_path(rail_endpoint& endpoint, owner& path_owner);
  ~peer_path() { close(); }

  [[nodiscard]] rdm_ep& get_ep() const noexcept { return ep_; }
  [[nodiscard]] rail_token get_token() const noexcept { return token_; }
  /// Throws `failure`.
  void set_peer(location address, rail_token token);
  [[nodiscard]] bool has_peer() const noexcept { return route_.has_value(); }
  [[nodiscard]] address_vector::route& get_route() noexcept { return *route_; }

  /// Client only.
  void start_probing();
  [[nodiscard]] bool has_been_probed() const noexcept { return has_been_probed_; }

  [[nodiscard]] std::size_t get_max_message_size() const noexcept { return endpoint_.get_max_message_size(); }
  /// Adds space for the trailer. Throws `std::bad_alloc`.
  packet_ptr allocate(std::size_t size);
  void send(packet_ptr outgoing, trailer::type kind);
  /// The number of messages that the provider has not yet accepted.
  [[nodiscard]] std::size_t get_backlog_size() const noexcept { return backlog_size_; }
  [[nodiscard]] bool has_incomplete_sends() const noexcept { return posted_count_ + backlog_size_ > 0; }

  // For a `bootstrap_overflow`, which carries the messages while the peer is not polling.
  /// Accepts duplicates, and limits the messages that the provider gets while the peer is silent. Both ends call it.
  void enable_diversion() noexcept { is_divertible_ = true; }
  /// Stops posting, and returns copies of the incomplete sends to the backlog. Throws `std::bad_alloc`.
  void begin_diversion();
  /// Removes the first message of the backlog, if any. Its trailer follows it.
  packet_ptr take_diverted() noexcept;
  void end_diversion();

  /// The size of `incoming` excludes its trailer. A reference to it may be kept only if `may_retain` is set.
  void on_message(packet& incoming, const trailer& message_trailer, bool may_retain);
  /// Delivers the buffered messages, and later ones on arrival.
  void resume_delivery();
  /// Discards queued and later sends after the peer has disconnected. Its last messages are still delivered.
  void stop_sending() noexcept;
  void close() noexcept;

 private:
  void on_probe(trailer::type kind);
  void on_completion(completion_context& context, const completion& entry) override;
  void send_probe(trailer::type kind);
  void process_send_queue();
  void on_peer_activity(const trailer& message_trailer);
  bool post(packet_ptr& outgoing);

  rail_endpoint& endpoint_;
  rdm_ep& ep_;
  owner& owner_;
  rail_token token_;  // `none` after `close`.
  rail_token peer_token_{};
  location peer_;
  std::optional<address_vector::route> route_;
  bool is_sending_ = true;
  bool is_probing_ = false;
  bool has_been_probed_ = false;
  bool is_delivering_ = false;
  bool is_divertible_ = false;
  bool is_diverted_ = false;
  std::uint8_t sent_since_receive_ = 0;
  std::uint8_t received_since_send_ = 0;

  std::uint32_t next_sequence_ = 0;
  packet_list backlog_;
  packet_list posted_;
  std::size_t backlog_size_ = 0;
  std::size_t posted_count_ = 0;
  clock::duration retry_delay_{};
  timer retry_timer_;
  timer probe_timer_;
  task failure_task_{[this] { owner_.on_failure({status::eof, {}}); }};

  resequencer resequencer_;
};

/// Backoff for a rejected post. Providers do not signal when they have connected or have queue space.
inline clock::duration next_retry_delay(clock::duration previous_delay) noexcept {
  return std::clamp<clock::duration>(previous_delay + previous_delay / 2, std::chrono::microseconds(50),
                                     std::chrono::milliseconds(20));
}

}  // namespace weft::detail::rdm
