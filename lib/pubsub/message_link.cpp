#include "pubsub/message_link.hpp"

#include "channel/protocol/main_rails.hpp"

namespace weft::detail::pubsub {
namespace {

/// The engine service through which a fabric's links share one cache, which ends with the last of them.
class shared_block_cache {
 public:
  explicit shared_block_cache(engine& /*owner*/) {}

  std::shared_ptr<block_cache> acquire() {
    auto cache = cache_.lock();
    if (!cache) cache_ = cache = std::make_shared<block_cache>();
    return cache;
  }

 private:
  std::weak_ptr<block_cache> cache_;
};

}  // namespace

channel_options message_link::make_channel_options(std::chrono::milliseconds peer_timeout,
                                                   std::chrono::milliseconds rail_timeout,
                                                   std::size_t max_message_size) {
  if ((peer_timeout.count() != 0 && peer_timeout < protocol::min_timeout) || rail_timeout < protocol::min_timeout) {
    throw failure(
        status::invalid_argument,
        format_text("peer_timeout {} ms must be zero or at least 20 ms, and rail_timeout {} ms at least 20 ms",
                    peer_timeout.count(), rail_timeout.count()));
  }
  return {.peer_timeout = peer_timeout,
          .max_message_size = max_message_size,
          .linger = std::chrono::seconds(2),
          .rail_timeout = rail_timeout};
}

message_link::message_link(engine& owner_engine, const protocol::negotiated_parameters& parameters)
    : protocol_link(owner_engine, parameters), blocks_(owner_engine.use_service<shared_block_cache>().acquire()) {}

shm::pool_exchange* message_link::find_pool_exchange() noexcept {
  return protocol::main_rails(get_session()).find_pool_exchange();
}

bool message_link::try_send_outgoing() {
  const bool is_sent = get_session().try_send(outgoing_.parts, outgoing_.size);
  outgoing_.clear();
  return is_sent;
}

void message_link::flush() noexcept {
  try {
    while (is_writable() && prepare_next_message(outgoing_)) {
      if (get_session().try_send(outgoing_.parts, outgoing_.size)) {
        outgoing_.clear();
        continue;
      }
      send_.buffers = outgoing_.parts;
      send_.size = outgoing_.size;
      send_.is_in_progress = false;
      is_sending_ = true;
      get_session().send(send_);
    }
  } catch (const std::bad_alloc&) {
    outgoing_.clear();
    fail_out_of_memory();
  }
}

void message_link::close() noexcept {
  is_closed_ = true;
  get_session().close();
  schedule_processing();
}

void message_link::complete(operation& op, status result) {
  if (!record_result(op, result)) {
    // After a failure nothing more is sent, and `receive_` reports the error.
    is_sending_ = result != status::ok;
    outgoing_.clear();
  }
  schedule_processing();
}

void message_link::process_events() {
  receive_messages(*this);
  if (is_closed_) report_loss(status::aborted, "the connection has been closed");
  // Only this message has failed, for example because it exceeds the peer's `max_message_size`.
  if (send_.result != status::ok && send_.result != status::broken_pipe && !is_lost())
    get_session().fail(send_.result, std::string(get_info().error_text));
  flush();
  on_progress();
  release_if_finished();
}

void message_link::take_message(std::size_t size) {
  allocate_incoming(size);
  copy_message(incoming_);
  on_message(std::move(incoming_owner_), incoming_);
}

void message_link::wait_for_message() {
  incoming_ = {};
  receive_incoming(receive_operation::receive_mode::next_size);
}

void message_link::on_receive_completed() {
  constexpr auto fill_buffers = receive_operation::receive_mode::fill_buffers;
  // The announced message may have been withdrawn, and followed by a shorter one.
  if (receive_.mode == fill_buffers)
    return on_message(std::move(incoming_owner_), incoming_.first(receive_.transferred));
  if (const auto size = get_session().get_immediate_size()) return take_message(*size);
  allocate_incoming(receive_.transferred);
  receive_incoming(fill_buffers);
}

void message_link::receive_incoming(receive_operation::receive_mode mode) {
  receive_.buffers = {&incoming_, 1};
  receive_.size = incoming_.size();
  start_receive(mode);
}

void message_link::allocate_incoming(std::size_t size) {
  incoming_owner_ = blocks_->allocate(size);
  incoming_ = {incoming_owner_.get(), size};
}

}  // namespace weft::detail::pubsub
