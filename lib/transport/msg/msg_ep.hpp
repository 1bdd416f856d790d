#pragma once

#include <weft/detail/core/connection_core.hpp>

#include <functional>

#include "engine/owned.hpp"
#include "ofi/quirks/staging_buffer.hpp"
#include "transport/msg/request.hpp"
#include "transport/work_queue.hpp"

namespace weft::detail {

class msg_ep;
using msg_ep_ptr = owned<msg_ep>;

/// One `FI_EP_MSG` connection, from handshake to close. A derived class adds the receives.
class msg_ep : public fabric_ep, protected work_queue::destination, private event_sink {
 public:
  /// Called from the poll loop or inside `drain`, and never after `close`.
  class observer {
   public:
    virtual void on_connected(msg_ep& /*endpoint*/) {}
    /// The handshake has failed or the connection is lost. The endpoint is already closed.
    virtual void on_disconnected(msg_ep& endpoint, status cause) = 0;

   protected:
    ~observer() = default;
  };

  /// Creates an endpoint of the derived class, for a route or a request. Throws `failure`.
  using factory = std::function<msg_ep_ptr(const ofi::provider&, const fi_info&)>;

  // Both throw `failure`.
  static msg_ep_ptr connect(const factory& make_endpoint, const ofi::provider& provider, fi_info& route,
                            observer& endpoint_observer);
  static msg_ep_ptr accept(const factory& make_endpoint, request& incoming, observer& endpoint_observer);

  virtual ~msg_ep() = default;

  void set_observer(observer& endpoint_observer) noexcept { observer_ = &endpoint_observer; }

  /// After this call the provider accesses no buffer.
  virtual void close() noexcept;

  /// Dispatches all current completions, which may end the connection.
  void drain() { completions_->drain(); }

  /// On tcp, makes the next `close` leave the socket to `start_lingering_close`, so that the peer gets all sent data.
  void linger_on_close() noexcept { lingers_on_close_ = true; }
  /// On tcp, makes the kernel end the connection if the peer's host stops responding.
  void enable_keepalive() const noexcept;

  /// Call before the provider may write to `buffers`, so that truncating a file that they map raises no signal.
  void prepare_destination(std::span<const segment> buffers);

  /// The provider's TCP socket, or -1.
  [[nodiscard]] int get_socket() const noexcept { return socket_; }
  [[nodiscard]] bool is_connected() const noexcept { return state_ == state::connected; }
  [[nodiscard]] const connection_info& get_connection_info() const noexcept { return info_; }
  /// Whether a NIC fault ended the connection. The connection info's `error_text` then describes it.
  [[nodiscard]] bool has_faulted() const noexcept { return has_faulted_; }

  /// The private data of the peer's request, acceptance or rejection.
  [[nodiscard]] const std::string& get_private_data() const noexcept { return peer_private_data_; }
  /// For a reply that has arrived in another way.
  void set_private_data(std::string data) noexcept { peer_private_data_ = std::move(data); }
  [[nodiscard]] bool was_rejected() const noexcept { return was_rejected_; }

 protected:
  ///     connecting -> accepting                `accept`, directly after construction
  ///     connecting or accepting -> connected   the `FI_CONNECTED` event
  ///     any -> closed                          `close` or `disconnect`; final
  enum class state : std::uint8_t { connecting, accepting, connected, closed };

  /// Throws `failure`.
  msg_ep(engine& owner, const ofi::provider& provider, const fi_info& entry, std::string local_private_data,
         std::uint32_t depth);

  /// Called when receives can be posted, before the peer can send. Throws `failure`.
  virtual void on_opened() = 0;
  /// Called before the handle closes. Must orphan every post.
  virtual void on_closing() noexcept = 0;
  /// Retries the posts for which the provider had no resources.
  virtual void retry_posts() = 0;

  /// Schedules `retry_posts`. Returns false once posts of this `kind` have been blocked for `post_retry_timeout`.
  bool schedule_retry(transfer::opcode kind);
  /// Handles a post that returned `result` while `in_flight` posts of the same `kind` were outstanding.
  void on_post_failed(transfer::opcode kind, long result, std::uint32_t in_flight);
  void on_posted(transfer::opcode kind) noexcept;
  /// Disconnects after a failed completion. `op`, if not null, receives the error.
  void on_error(transfer::opcode kind, const completion& entry, transfer* op = nullptr);
  void disconnect(status cause);

  work_queue transmit_queue_;
  connection_info info_;
  int socket_ = -1;  // The provider's socket, if it has one.
  state state_ = state::connecting;
  bool is_broken_ = false;  // No more posts. Set before `closed`, while earlier completions are still being read.
  bool has_faulted_ = false;
  bool was_rejected_ = false;
  traffic_meter::kind meter_kind_ = traffic_meter::kind::connection;

 private:
  /// Allocated on demand, since most connections never need it.
  struct retry_state {
    explicit retry_state(msg_ep& endpoint) : retry_timer(endpoint.engine_, [&endpoint] { endpoint.retry_posts(); }) {}

    timer retry_timer;
    std::array<std::optional<clock::time_point>, 2> blocked_since;  // Indexed by direction: transmit, receive.
    clock::time_point last_attempt_time;
    std::uint64_t last_release_count = 0;
  };

  void open(fi_info& entry);
  void find_socket(const fi_info& entry);
  void on_connected();
  void disconnect_after_drain();

  void on_event(connection_event& event) override;
  bool is_ready(const work_queue& /*queue*/, const transfer& /*op*/) override { return !is_broken_; }
  bool post(const work_queue& queue, work_request& request) override;
  bool may_wait(const work_queue& queue, const transfer& op, const failure& cause) override;
  void on_failed(work_queue& queue, transfer& op, const completion& entry) override;

  bool lingers_on_close_ = false;
  ofi::prefetch_buffer prefetch_buffer_;
  observer* observer_ = nullptr;
  std::unique_ptr<std::string> local_private_data_;  // Null once it has been sent.
  std::string peer_private_data_;
  std::unique_ptr<retry_state> retry_state_;
  task disconnect_task_;
};

}  // namespace weft::detail
