// A publisher's listener, and the lock around its dispatcher.

#include "channel/channel_admission.hpp"
#include "pubsub/dispatcher.hpp"

namespace weft::detail::pubsub {
namespace {

class publisher_impl final : public publisher_core {
 public:
  publisher_impl(std::shared_ptr<engine> owner_engine, const location& bind_address, const publisher_options& options)
      : engine_(std::move(owner_engine)) {
    if (options.max_queued_bytes == 0 || options.max_subscribers == 0 || options.linger.count() < 0) {
      throw failure(
          status::invalid_argument,
          format_text("max_queued_bytes {} and max_subscribers {} must be above 0, and linger {} ms at least 0",
                      options.max_queued_bytes, options.max_subscribers, options.linger.count()));
    }
    const channel_options link_options =
        message_link::make_channel_options(options.peer_timeout, options.rail_timeout, max_hello_size);
    {
      const engine::guard lock(*engine_);
      dispatcher_ = std::make_shared<dispatcher>(*engine_, options);
    }
    const auto make_link = [owner = dispatcher_](engine& link_engine,
                                                 const protocol::negotiated_parameters& parameters) {
      return std::make_shared<subscriber_link>(link_engine, parameters, owner);
    };
    listener_ = listen_for_connections(engine_, bind_address, link_options, make_link);
    const engine::guard lock(*engine_);
    engine_->register_closable(*dispatcher_);
  }

  void publish(publish_operation& op) override {
    const engine::guard lock(*engine_);
    engine_->start(op);
    dispatcher_->publish(op);
  }

  bool try_publish(std::uint64_t topic, std::span<const segment> buffers, std::size_t size) override {
    const engine::guard lock(*engine_);
    return dispatcher_->try_publish(topic, buffers, size);
  }

  void wait_for_subscribers(count_operation& op) override {
    const engine::guard lock(*engine_);
    engine_->start(op);
    dispatcher_->wait_for_subscribers(op);
  }

  void shutdown(operation& op) override {
    const engine::guard lock(*engine_);
    engine_->start(op);
    dispatcher_->shutdown(op, listener_);
  }

  void cancel(operation_id id, cancel_mode mode) override {
    const engine::guard lock(*engine_);
    operation* const op = engine_->find_for_cancellation(id, mode);
    if (op && (mode == cancel_mode::terminal || !op->is_in_progress)) dispatcher_->cancel(*op);
  }

  void cancel_all() override {
    const engine::guard lock(*engine_);
    dispatcher_->cancel_all();
  }

  void close() noexcept override {
    listener_->close();
    const engine::guard lock(*engine_);
    dispatcher_->force_close();
  }

  location local_address() override { return listener_->local_address(); }

  std::string get_error_text() override {
    const engine::guard lock(*engine_);
    return dispatcher_->error_text;
  }

  publisher_stats stats() override {
    const engine::guard lock(*engine_);
    return dispatcher_->get_stats();
  }

 private:
  std::shared_ptr<engine> engine_;
  std::shared_ptr<dispatcher> dispatcher_;
  std::shared_ptr<listener_core> listener_;
};

}  // namespace

std::shared_ptr<publisher_core> make_publisher_core(const std::shared_ptr<fabric_core>& fabric,
                                                    const location& bind_address, const publisher_options& options) {
  return std::make_shared<publisher_impl>(engine::from(fabric), bind_address, options);
}

}  // namespace weft::detail::pubsub
