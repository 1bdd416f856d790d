#include "transport/msg/lingering_close.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/descriptor.hpp"
#include "engine/engine.hpp"
#include "ofi/quirks/provider_sockets.hpp"

namespace weft::detail {
namespace {

class lingering_socket final : private closable {
 public:
  lingering_socket(engine& owner, descriptor socket)
      : engine_(owner.get_shared()), socket_(std::move(socket)), poll_timer_(owner, [this] { poll(); }) {}

  void start(std::shared_ptr<lingering_socket> self) {
    engine_->register_closable(*this);
    engine_->work_started();
    self_ = std::move(self);
    ::shutdown(socket_.get(), SHUT_WR);
    poll_timer_.expire_after(poll_interval_);
  }

 private:
  static constexpr clock::duration linger_timeout = std::chrono::seconds(10);
  static constexpr clock::duration min_poll_interval = std::chrono::microseconds(200);
  static constexpr clock::duration max_poll_interval = std::chrono::milliseconds(250);

  void poll() {
    const auto discarded_size = ofi::discard_socket_input(socket_.get());
    if (!discarded_size || clock::now() >= deadline_) return force_close();
    poll_interval_ = *discarded_size > 0 ? min_poll_interval : std::min(2 * poll_interval_, max_poll_interval);
    poll_timer_.expire_after(poll_interval_);
  }

  void force_close() noexcept override {
    ofi::discard_socket_input(socket_.get());
    socket_ = {};
    poll_timer_.cancel();
    closable::unlink();
    engine_->work_finished();
    engine_->destroy_unlocked(std::move(self_));
  }

  std::shared_ptr<engine> engine_;
  std::shared_ptr<lingering_socket> self_;
  descriptor socket_;
  clock::time_point deadline_ = clock::now() + linger_timeout;
  clock::duration poll_interval_ = min_poll_interval;
  timer poll_timer_;
};

}  // namespace

bool start_lingering_close(engine& owner, int socket) noexcept {
  descriptor duplicate(::fcntl(socket, F_DUPFD_CLOEXEC, 0));
  if (!duplicate || owner.is_stopped()) return false;
  try {
    const auto lingering = std::make_shared<lingering_socket>(owner, std::move(duplicate));
    lingering->start(lingering);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

}  // namespace weft::detail
