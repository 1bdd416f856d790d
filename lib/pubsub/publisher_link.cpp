#include "pubsub/publisher_link.hpp"

namespace weft::detail::pubsub {

void publisher_link::queue_hello(const subscriber_options& options, const range_set& ranges) {
  hello_size_ = frame_header::encoded_size + ranges.size() * encoded_range_size;
  hello_ = std::make_shared_for_overwrite<std::byte[]>(hello_size_);
  byte_writer out(hello_.get());
  frame_header{frame_type::hello, std::to_underlying(options.queue_overflow_policy), options.receive_window}.write(out);
  for (const auto& [first, last] : ranges) out(first, last);
}

void publisher_link::on_established() {
  message_link::on_established();
  if (shm::pool_exchange* const rail_pools = find_pool_exchange())
    rail_pools->set_attachment_handler([this](descriptor socket) { on_lease_socket(std::move(socket)); });
}

// If the socket is closed here, the publisher copies its leases instead.
void publisher_link::on_lease_socket(descriptor socket) noexcept {
  if (!socket || importer_ || !observer_) return;
  try {
    importer_ = std::make_shared<lease_importer>(owner_engine_, std::move(socket), get_info().remote,
                                                 [this](std::uint64_t id) { send_release(id); });
    leases_ = importer_->make_source();
  } catch (const std::exception& cause) {
    owner_engine_.log(log_level::info, std::string("the publisher's leases cannot be mapped: ") + cause.what());
  }
}

std::uint64_t publisher_link::send_request(topic_range range, bool is_subscribed) noexcept {
  queue_frame({is_subscribed ? frame_type::subscribe : frame_type::unsubscribe, range.first, range.last});
  flush();
  return ++request_count_;
}

// A handler's release must not delay its response. With unread publications the publisher may be waiting for the block.
void publisher_link::send_release(std::uint64_t id) noexcept {
  const bool can_defer = unsent_frames_.empty() && queue_->get_queued_bytes() == 0 &&
                         owner_engine_.get_reactor().is_running_in_this_thread();
  queue_frame({frame_type::release, id});
  can_defer ? owner_engine_.defer_after_handlers(flush_task_) : flush();
}

void publisher_link::queue_frame(const frame_header& frame) noexcept {
  try {
    unsent_frames_.push_back(frame);
  } catch (const std::bad_alloc&) {
    fail_out_of_memory();
  }
}

bool publisher_link::prepare_next_message(outgoing_message& message) {
  if (!observer_) return false;
  if (hello_) {
    message.append({hello_.get(), hello_size_});
    message.owners.push_back(std::move(hello_));
  } else if (!unsent_frames_.empty()) {
    message.begin_frame(unsent_frames_.pop_front());
  } else if (queue_->is_credit_due()) {
    message.begin_frame({frame_type::credit, queue_->take_credit()});
  }
  return !message.parts.empty();
}

bool publisher_link::has_receive_space() {
  is_paused_ = queue_->is_full();
  return !is_paused_;
}

void publisher_link::on_message(shared_bytes owner, const_segment message) {
  if (const auto frame = queue_->on_message(std::move(owner), message, leases_)) on_control_frame(*frame);
}

void publisher_link::on_control_frame(const frame_header& frame) {
  if (frame.type == frame_type::acknowledge && frame.first > acknowledged_count_ && frame.first <= request_count_) {
    acknowledged_count_ = frame.first;
    observer_->on_acknowledged();
  } else if (frame.type == frame_type::end) {
    observer_->on_stream_end();
  } else if (frame.type != frame_type::refuse) {
    throw_malformed("type {:#x} with value {} is unexpected after {} requests", std::to_underlying(frame.type),
                    frame.first, request_count_);
  } else if (frame.first == std::to_underlying(refusal::blocking_policy)) {
    observer_->on_disconnected(status::access_denied,
                               "the publisher has allow_blocking_subscribers = false; use overflow_policy::drop_oldest",
                               false);
  } else {
    observer_->on_disconnected(status::connection_refused,
                               format_text("the publisher has reached max_subscribers {}", frame.second), false);
  }
}

void publisher_link::on_lost(status cause, const std::string& reason) {
  if (observer_) observer_->on_disconnected(cause, reason, cause != status::malformed_frame);
}

void publisher_link::on_progress() {
  if (observer_) observer_->on_publications();
}

void publisher_link::detach() noexcept {
  observer_ = nullptr;
  queue_ = nullptr;
  leases_ = nullptr;
  flush_task_.cancel();
  if (importer_) std::exchange(importer_, nullptr)->detach();
  close();
}

}  // namespace weft::detail::pubsub
