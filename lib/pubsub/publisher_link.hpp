#pragma once

#include "pubsub/mapped_leases.hpp"
#include "pubsub/message_link.hpp"

namespace weft::detail::pubsub {

/// A subscriber's connection to its publisher. It puts the publications into an `inbound_queue`.
class publisher_link final : public message_link {
 public:
  /// Called from the event loop, until `detach`.
  class observer {
   public:
    /// `get_acknowledged_count` has increased.
    virtual void on_acknowledged() = 0;
    virtual void on_publications() = 0;
    /// The publisher has sent `end`.
    virtual void on_stream_end() = 0;
    /// If `is_retryable`, a new connection may succeed.
    virtual void on_disconnected(status cause, const std::string& reason, bool is_retryable) = 0;

   protected:
    ~observer() = default;
  };

  publisher_link(engine& owner_engine, const protocol::negotiated_parameters& parameters, observer& link_observer,
                 inbound_queue& queue)
      : message_link(owner_engine, parameters), observer_(&link_observer), queue_(&queue) {}

  /// Queues the first request. It has all the ranges, so that they take effect together.
  void queue_hello(const subscriber_options& options, const range_set& ranges);
  /// Returns the number of the request, which is 1 for the hello.
  std::uint64_t send_request(topic_range range, bool is_subscribed) noexcept;
  /// Call after a publication has been taken from the queue.
  void on_consumed() noexcept {
    if (is_paused_) schedule_processing();
    if (queue_->is_credit_due()) flush();
  }
  /// Closes the connection, and stops using the observer and the queue.
  void detach() noexcept;

  [[nodiscard]] std::uint64_t get_acknowledged_count() const noexcept { return acknowledged_count_; }

 private:
  void on_established() override;
  bool prepare_next_message(outgoing_message& message) override;
  bool has_receive_space() override;
  void on_message(shared_bytes owner, const_segment message) override;
  void on_control_frame(const frame_header& frame);
  void on_lost(status cause, const std::string& reason) override;
  void on_progress() override;
  void on_lease_socket(descriptor socket) noexcept;
  void send_release(std::uint64_t id) noexcept;
  void queue_frame(const frame_header& frame) noexcept;

  observer* observer_;  // Both are null after `detach`.
  inbound_queue* queue_;
  std::shared_ptr<lease_importer> importer_;
  std::shared_ptr<lease_source> leases_;  // Shared with the unread frames in `queue_`.
  shared_bytes hello_;
  std::size_t hello_size_ = 0;
  ring_buffer<frame_header> unsent_frames_;
  task flush_task_{[this] { flush(); }};
  std::uint64_t request_count_ = 1;
  std::uint64_t acknowledged_count_ = 0;
  bool is_paused_ = false;
};

}  // namespace weft::detail::pubsub
