// Subscriptions to key changes. Not thread-safe.

#pragma once

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/experimental/channel.hpp>

#include <list>
#include <string>
#include <utility>

#include "common/output.hpp"
#include "kv/service.hpp"

namespace kv {

/// The queue of unsent changes of one watch. It is an element of `watchers` for its lifetime.
class watcher {
 public:
  using list = std::list<watcher*>;

  watcher(list& watchers, const asio::any_io_executor& executor, std::string prefix)
      : watchers_(watchers),
        position_(watchers.insert(watchers.end(), this)),
        prefix_(std::move(prefix)),
        pending_changes_(executor, max_pending_changes) {}
  watcher(const watcher&) = delete;
  watcher& operator=(const watcher&) = delete;
  ~watcher() { watchers_.erase(position_); }

  /// Never waits, so a slow watcher cannot block a writer.
  void push_change(const change& event) {
    if (event.key.starts_with(prefix_) && !pending_changes_.try_send(weft::error_code(), event))
      close(sample::format_text("pending change count exceeds limit {}", max_pending_changes));
  }

  void close(const std::string& reason) {
    if (pending_changes_.is_open()) reason_ = reason;
    pending_changes_.close();
  }

  asio::awaitable<change> pop_change() {
    auto [ec, event] = co_await pending_changes_.async_receive(asio::as_tuple(asio::deferred));
    if (ec) throw rpc::failure(503, "the watch has ended: " + reason_);
    co_return std::move(event);
  }

 private:
  static constexpr std::size_t max_pending_changes = 1024;

  list& watchers_;
  list::iterator position_;
  std::string prefix_;
  std::string reason_;
  asio::experimental::channel<void(weft::error_code, change)> pending_changes_;
};

}  // namespace kv
