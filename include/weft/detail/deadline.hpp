#pragma once

#include <weft/detail/core/channel_core.hpp>
#include <weft/error.hpp>

#include <boost/asio/associator.hpp>
#include <boost/asio/error.hpp>
#include <boost/beast/core/error.hpp>

#include <chrono>
#include <memory>
#include <utility>

namespace weft::detail {

namespace asio = boost::asio;

/// The deadline for one direction of a `beast_stream`. It gives each operation a timeout, and closes the connection if
/// that expires.
class deadline {
 public:
  using clock = std::chrono::steady_clock;
  static constexpr clock::time_point never = clock::time_point::max();

  /// Has no effect while an operation is pending.
  void set_expiry(clock::time_point expiry) noexcept {
    if (!pending_) expiry_ = expiry;
  }

  /// Returns the timeout of an operation that is about to start on `connection`.
  clock::duration start(const std::shared_ptr<channel_core>& connection) noexcept {
    pending_ = true;
    if (expiry_ == never || !connection) return clock::duration::max();
    connection_ = connection;
    const auto now = clock::now();
    if (expiry_ > now) return expiry_ - now;
    expire();
    return clock::duration::max();
  }

  /// Called when the operation completes. Returns `beast::error::timeout` if it expired, and otherwise `ec`.
  error_code finish(error_code ec) noexcept {
    pending_ = false;
    // Before the deadline, `timed_out` reports a silent peer.
    if (ec == asio::error::timed_out && expiry_ <= clock::now()) expire();
    return std::exchange(expired_, false) ? boost::beast::error::timeout : ec;
  }

 private:
  void expire() noexcept {
    expired_ = true;
    if (const auto connection = connection_.lock()) connection->close();
  }

  std::weak_ptr<channel_core> connection_;
  clock::time_point expiry_ = never;
  bool pending_ = false;
  bool expired_ = false;
};

template <class Handler>
struct deadline_handler {
  template <class... Results>
  void operator()(error_code ec, Results... results) {
    std::move(handler)(operation_deadline->finish(ec), results...);
  }

  Handler handler;
  std::shared_ptr<deadline> operation_deadline;
};

}  // namespace weft::detail

template <template <class, class> class Associator, class Handler, class Default>
struct boost::asio::associator<Associator, weft::detail::deadline_handler<Handler>, Default>
    : Associator<Handler, Default> {
  template <class... Fallback>
  static auto get(const weft::detail::deadline_handler<Handler>& wrapper, const Fallback&... fallback) noexcept {
    return Associator<Handler, Default>::get(wrapper.handler, fallback...);
  }
};
