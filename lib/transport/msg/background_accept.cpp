#include "transport/msg/background_accept.hpp"

#include "transport/silent_client_monitor.hpp"

namespace weft::detail {
namespace {

class background_accept final : private msg_ep::observer, private closable {
 public:
  background_accept(engine& owner, std::function<void(msg_ep_ptr, status)> on_done)
      : engine_(owner.get_shared()),
        on_done_(std::move(on_done)),
        deadline_(owner, [this] { finish(status::timed_out); }) {}

  void start(std::shared_ptr<background_accept> self, request& incoming, const msg_ep::factory& make_endpoint) {
    engine_->register_closable(*this);
    ep_ = msg_ep::accept(make_endpoint, incoming, *this);
    deadline_.expire_after(handshake_timeout);
    self_ = std::move(self);
  }

 private:
  void on_connected(msg_ep& /*endpoint*/) override { finish(status::ok); }
  void on_disconnected(msg_ep& /*endpoint*/, status cause) override { finish(cause); }
  void force_close() noexcept override { finish(status::aborted); }

  void finish(status result) {
    deadline_.cancel();
    closable::unlink();
    engine_->destroy_unlocked(std::move(self_));
    if (result != status::ok) ep_.reset();
    on_done_(std::move(ep_), result);
  }

  std::shared_ptr<engine> engine_;
  std::shared_ptr<background_accept> self_;
  std::function<void(msg_ep_ptr, status)> on_done_;
  msg_ep_ptr ep_;
  timer deadline_;
};

}  // namespace

void accept_in_background(engine& owner, request& incoming, const msg_ep::factory& make_endpoint,
                          std::function<void(msg_ep_ptr, status)> on_done) {
  const auto handshake = std::make_shared<background_accept>(owner, std::move(on_done));
  handshake->start(handshake, incoming, make_endpoint);
}

}  // namespace weft::detail
