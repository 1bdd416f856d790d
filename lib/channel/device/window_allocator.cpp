#include "channel/device/window_allocator.hpp"

#include <array>
#include <mutex>
#include <utility>

#include "base/text.hpp"
#include "channel/device/link_context.hpp"

namespace weft::detail::device {
namespace {

struct permit_queue {
  std::mutex mutex;
  std::size_t granted_count = 0;
  list<window_permit> waiting;
};

// Never destroyed, since a copy thread may release a permit at exit.
permit_queue& get_permit_queue(window_role role) {
  static auto& queues = *new std::array<permit_queue, 2>;
  return queues[std::to_underlying(role)];
}

}  // namespace

window_permit::window_permit(window_role role, std::shared_ptr<void> guard) : role_(role) {
  permit_queue& queue = get_permit_queue(role);
  const std::lock_guard lock(queue.mutex);
  if (queue.granted_count < max_small_window_count) {
    ++queue.granted_count;
    is_granted_ = true;
  } else {
    guard_ = std::move(guard);
    queue.waiting.append(*this);
  }
}

window_permit::~window_permit() {
  std::shared_ptr<void> next_guard;  // Destroyed without the mutex.
  permit_queue& queue = get_permit_queue(role_);
  const std::lock_guard lock(queue.mutex);
  if (!is_granted_) {
    unlink();
  } else if (window_permit* next = queue.waiting.pop_front()) {
    next_guard = std::move(next->guard_);
    next->is_granted_ = true;
  } else {
    --queue.granted_count;
  }
}

std::shared_ptr<cuda::pinned_buffer> window_allocator::try_allocate() {
  if (!permit_) {
    if (auto window = std::make_shared<cuda::pinned_buffer>(host_window_size); window->may_pin()) return window;
    context_.log_once(log_level::warning,
                      format_text("use {} of pageable host memory, because this process has reached its limit of {} "
                                  "of pinned staging memory",
                                  format_byte_count(small_window_size), format_byte_count(cuda::max_pinned_size)));
    permit_ = std::make_shared<window_permit>(role_, context_.make_progress_guard());
  }
  if (permit_->is_granted()) return std::make_shared<cuda::pinned_buffer>(small_window_size, std::move(permit_));
  context_.log_once(log_level::warning, format_text("wait, because this process has reached its limit of {} pageable "
                                                    "staging buffers",
                                                    max_small_window_count));
  return nullptr;
}

}  // namespace weft::detail::device
