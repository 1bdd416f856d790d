#pragma once

#include <boost/asio/bind_cancellation_slot.hpp>
#include <boost/asio/io_context.hpp>

#include <cstddef>
#include <deque>
#include <ranges>

namespace bench::on_asio {

namespace asio = boost::asio;

/// A set of individually cancellable operations that can be awaited together.
class operation_group {
 public:
  explicit operation_group(asio::io_context& context) : context_(context) {}

  auto make_token() {
    ++pending_count_;
    return asio::bind_cancellation_slot(signals_.emplace_back().slot(),
                                        [this](auto&&... /*outcome*/) { --pending_count_; });
  }

  void cancel_newest_first(asio::cancellation_type type = asio::cancellation_type::total) {
    for (asio::cancellation_signal& signal : std::views::reverse(signals_)) signal.emit(type);
  }

  void wait_for_all() {
    context_.restart();
    while (pending_count_ > 0) context_.run_one();
  }

 private:
  asio::io_context& context_;
  std::deque<asio::cancellation_signal> signals_;
  std::size_t pending_count_ = 0;
};

}  // namespace bench::on_asio
