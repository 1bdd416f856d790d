// A subscriber's operations, and the connections that it dials for them.

#include <random>

#include "base/random.hpp"
#include "engine/wait_queue.hpp"
#include "pubsub/publisher_link.hpp"

namespace weft::detail::pubsub {
namespace {

constexpr clock::duration min_redial_delay = std::chrono::milliseconds(10);
constexpr clock::duration max_redial_delay = std::chrono::milliseconds(500);

class subscriber_impl final : public subscriber_core, private publisher_link::observer, private closable {
 public:
  subscriber_impl(std::shared_ptr<engine> owner_engine, std::vector<location> addresses,
                  const subscriber_options& options)
      : engine_(std::move(owner_engine)),
        addresses_(std::move(addresses)),
        options_(options),
        link_options_(
            message_link::make_channel_options(options.peer_timeout, options.rail_timeout, max_publication_size)),
        queue_(options.receive_window),
        receives_(*engine_),
        redial_timer_(*engine_, [this] { dial(); }) {
    if (!is_nonzero_up_to(addresses_.size(), protocol::max_paths)) {
      throw failure(status::invalid_argument, format_text("a subscriber takes from 1 to {} addresses, but got {}",
                                                          protocol::max_paths, addresses_.size()));
    }
    if (options.receive_window < min_receive_window || options.receive_window > max_receive_window) {
      throw failure(status::invalid_argument,
                    format_text("receive_window {} must be from 1 KiB to 1 GiB", options.receive_window));
    }
    // A shared-memory channel has one rail.
    if (engine_->requires_shared_memory()) addresses_.resize(1);
    const engine::guard lock(*engine_);
    engine_->register_closable(*this);
  }

  void change_subscription(count_operation& op, topic_range range, bool is_subscribed) override {
    const engine::guard lock(*engine_);
    engine_->start(op);
    if (state_ == subscriber_state::closed) return engine_->complete(op, status::bad_descriptor);
    if (state_ == subscriber_state::ended) return engine_->complete(op, status::eof);
    try {
      ranges_.apply_change(ranges_.plan_change(range, is_subscribed));
    } catch (const failure& cause) {
      error_text_ = cause.what();
      return engine_->complete(op, cause.get_code());
    } catch (const std::bad_alloc&) {
      return engine_->complete(op, status::no_memory);
    }
    if (!link_ && !is_subscribed) return engine_->complete(op, status::ok);
    op.is_in_progress = true;
    op.count = link_ ? link_->send_request(range, is_subscribed) : 1;
    requests_.push_back(op);
    if (state_ == subscriber_state::idle) dial();
  }

  void receive(operation& op) override {
    const engine::guard lock(*engine_);
    engine_->start(op);
    if (state_ == subscriber_state::closed) return engine_->complete(op, status::bad_descriptor);
    receives_.push(op);
    if (state_ == subscriber_state::idle) dial();
    wake_receive();
  }

  void take_result(operation& op, delivery& result) noexcept override {
    const engine::guard lock(*engine_);
    if (!receives_.claim(op)) return;
    if (queue_.prepare_next()) {
      if (!try_take(result)) op.result = status::no_memory;
    } else if (queue_.take_trailing_gap()) {
      op.result = status::connection_reset;
    } else {
      op.result = status::eof;
    }
    wake_receive();
  }

  void abandon(operation& op) noexcept override {
    const engine::guard lock(*engine_);
    if (receives_.claim(op)) wake_receive();
  }

  bool try_receive(delivery& result) override {
    const engine::guard lock(*engine_);
    return !receives_.front() && receives_.get_ready_count() == 0 && engine_->allow_immediate_operation(0) &&
           queue_.prepare_next() && try_take(result);
  }

  void cancel(operation_id id, cancel_mode mode) override {
    const engine::guard lock(*engine_);
    const operation* const op = engine_->find_for_cancellation(id, mode);
    if (op && op->is_in_progress && mode != cancel_mode::terminal) return;
    receives_.cancel(id);
    wake_receive();
  }

  void cancel_all() override {
    const engine::guard lock(*engine_);
    abort_operations();
  }

  void close() noexcept override {
    const engine::guard lock(*engine_);
    force_close();
  }

  connection_info get_connection_info() override {
    const engine::guard lock(*engine_);
    connection_info info = link_ ? link_->get_info() : connection_info();
    info.error_text = error_text_;
    return info;
  }

  std::vector<rail_stats> get_rail_stats() override {
    const engine::guard lock(*engine_);
    return link_ ? link_->get_rail_stats() : std::vector<rail_stats>();
  }

  subscriber_stats stats() override {
    const engine::guard lock(*engine_);
    subscriber_stats total = stats_;
    total.backlog_bytes = queue_.get_queued_bytes();
    if (link_) total.traffic += link_->get_stats();
    return total;
  }

 private:
  enum class subscriber_state : std::uint8_t {
    idle,        ///< Before the first operation, and after a refusal.
    connecting,  ///< Until the hello is acknowledged, including the delays between attempts.
    subscribed,
    ended,  ///< The publisher has shut down.
    closed,
  };

  bool try_take(delivery& result) noexcept {
    try {
      queue_.take_next(result);
    } catch (const std::bad_alloc&) {
      return false;
    }
    ++stats_.received_count;
    stats_.dropped_count += result.dropped_count;
    if (link_) link_->on_consumed();
    return true;
  }

  // One receive is ready at a time, so that the publication that it was woken for is still the next one.
  void wake_receive() noexcept {
    if (!receives_.front() || receives_.get_ready_count() > 0) return;
    if (queue_.prepare_next() || state_ == subscriber_state::ended) {
      try {
        receives_.wake_front();
      } catch (const std::bad_alloc&) {
        engine_->complete(*receives_.front(), status::no_memory);
      }
    } else if (state_ == subscriber_state::idle) {
      receives_.fail_all(refusal_);
    }
  }

  void dial() noexcept {
    using hello_type = protocol::hello::hello_type;
    state_ = subscriber_state::connecting;
    try {
      hello_ = protocol::hello::make_request(framing::messages, link_options_,
                                             addresses_.size() > 1 ? hello_type::multi_rail : hello_type::single_rail);
      dialer_ = make_owned<rail_dialer>(*engine_, addresses_, std::nullopt, hello_,
                                        std::bind_front(&subscriber_impl::on_rail, this),
                                        std::bind_front(&subscriber_impl::on_unreachable, this));
    } catch (const failure& cause) {
      on_unreachable(cause.get_code(), cause.what());
    } catch (const std::bad_alloc&) {
      schedule_redial();
    }
  }

  void on_rail(connected_rail new_rail, const protocol::hello& reply) {
    const auto parameters =
        negotiate_for_rail(new_rail, hello_, reply, reply.packet_size, connection::get_linger(link_options_));
    std::shared_ptr<publisher_link> new_link;
    try {
      new_link = std::make_shared<publisher_link>(*engine_, parameters, static_cast<observer&>(*this), queue_);
      new_link->queue_hello(options_, ranges_);
    } catch (const std::bad_alloc&) {
      dialer_.reset();
      return schedule_redial();
    }
    new_link->attach_as_client(std::move(new_rail), hello_, reply);
    if (parameters.is_multi_rail) new_link->adopt_dialer(std::move(dialer_));
    dialer_.reset();
    link_ = new_link.get();
    for (operation& op : requests_) static_cast<count_operation&>(op).count = 1;
  }

  void on_unreachable(status cause, const std::string& text) {
    ++stats_.traffic.errors;
    const bool is_retryable = cause != status::version_mismatch && cause != status::authentication_failed &&
                              cause != status::not_weft && cause != status::no_provider &&
                              cause != status::invalid_argument;
    on_disconnected(cause, "cannot reach " + addresses_.front().to_string() + ": " + text, is_retryable);
  }

  void on_acknowledged() override {
    if (std::exchange(state_, subscriber_state::subscribed) != subscriber_state::subscribed) {
      stats_.reconnect_count += std::exchange(has_subscribed_, true) ? 1U : 0U;
      redial_delay_ = min_redial_delay;
    }
    while (!requests_.empty() &&
           static_cast<count_operation&>(requests_.first()).count <= link_->get_acknowledged_count())
      engine_->complete(requests_.first(), status::ok);
  }

  void on_publications() override { wake_receive(); }

  // Closing tells the publisher that everything has arrived.
  void on_stream_end() override {
    state_ = subscriber_state::ended;
    disconnect();
    engine_->complete_all(requests_, status::eof);
    wake_receive();
  }

  void on_disconnected(status cause, const std::string& reason, bool is_retryable) override {
    error_text_ = reason;
    queue_.on_connection_lost(state_ == subscriber_state::subscribed);
    disconnect();
    if (is_retryable) {
      schedule_redial();
    } else {
      state_ = subscriber_state::idle;
      refusal_ = cause;
      engine_->complete_all(requests_, cause);
    }
    wake_receive();
  }

  // The jitter keeps the subscribers of a restarted publisher from connecting at the same time.
  void schedule_redial() noexcept {
    state_ = subscriber_state::connecting;
    if (engine_->is_stopped()) return;
    redial_timer_.expire_after(
        clock::duration(std::uniform_int_distribution(redial_delay_.count() / 2, redial_delay_.count())(random_)));
    redial_delay_ = std::min(2 * redial_delay_, max_redial_delay);
  }

  void disconnect() noexcept {
    dialer_.reset();
    redial_timer_.cancel();
    if (!link_) return;
    stats_.traffic += link_->get_stats();
    std::exchange(link_, nullptr)->detach();
  }

  void abort_operations() noexcept {
    engine_->complete_all(requests_, status::aborted);
    receives_.fail_all(status::aborted);
  }

  void force_close() noexcept override {
    closable::unlink();
    state_ = subscriber_state::closed;
    disconnect();
    abort_operations();
    queue_.clear();
  }

  std::shared_ptr<engine> engine_;
  std::vector<location> addresses_;
  const subscriber_options options_;
  const channel_options link_options_;
  range_set ranges_;
  inbound_queue queue_;
  wait_queue receives_;
  list<operation> requests_;  // In the order of their numbers.

  protocol::hello hello_;
  owned<rail_dialer> dialer_;
  publisher_link* link_ = nullptr;
  timer redial_timer_;
  clock::duration redial_delay_ = min_redial_delay;
  std::minstd_rand random_{static_cast<std::uint32_t>(generate_secret())};

  subscriber_state state_ = subscriber_state::idle;
  status refusal_ = status::not_connected;
  bool has_subscribed_ = false;
  std::string error_text_;
  subscriber_stats stats_;  // Without the traffic of `link_`.
};

}  // namespace

std::shared_ptr<subscriber_core> make_subscriber_core(const std::shared_ptr<fabric_core>& fabric,
                                                      std::vector<location> addresses,
                                                      const subscriber_options& options) {
  return std::make_shared<subscriber_impl>(engine::from(fabric), std::move(addresses), options);
}

}  // namespace weft::detail::pubsub
