// A completion token that lets a test inspect and cancel an operation.

#pragma once

#include <boost/asio/async_result.hpp>
#include <boost/asio/cancellation_signal.hpp>
#include <boost/system/error_code.hpp>

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>

namespace weft::test {

/// `auto sent = endpoint.async_send(buffer, as_pending)` starts the send and returns a `pending`.
inline constexpr struct as_pending_t {
} as_pending;

/// The part of `pending` that is independent of the completion signature.
class pending_base {
 public:
  [[nodiscard]] bool is_done() const;

  /// Whether the handler has been destroyed without having been called.
  [[nodiscard]] bool is_abandoned() const;

  void cancel(boost::asio::cancellation_type type = boost::asio::cancellation_type::terminal) const;

 protected:
  struct state_base {
    /// Sets `is_done`. Fails the test if it is set already, or if `is_initiating` is.
    void record_completion();

    boost::asio::cancellation_signal signal;
    bool is_initiating = true;
    bool is_done = false;
  };

  explicit pending_base(std::shared_ptr<state_base> state);

  std::shared_ptr<state_base> state_;
};

/// A started operation. The test fails if it completes twice, or inside its initiating function. Not thread-safe.
template <class Error, class... Values>
class pending : public pending_base {
  struct state : state_base {
    std::optional<std::tuple<Error, Values...>> result;
  };

 public:
  struct handler {
    using cancellation_slot_type = boost::asio::cancellation_slot;
    [[nodiscard]] cancellation_slot_type get_cancellation_slot() const noexcept { return shared_state->signal.slot(); }

    void operator()(Error error, Values... values) const {
      shared_state->record_completion();
      static_cast<state&>(*shared_state).result.emplace(std::move(error), std::move(values)...);
    }

    std::shared_ptr<state_base> shared_state;
  };

  pending() : pending_base(std::make_shared<state>()) {}

  template <class Initiation, class... Arguments>
  static pending initiate(Initiation&& initiation, as_pending_t /*token*/, Arguments&&... arguments) {
    pending operation;
    // std::invoke avoids a conversion warning: Beast passes a literal 0 for a size.
    std::invoke(std::forward<Initiation>(initiation), handler{operation.state_}, std::forward<Arguments>(arguments)...);
    operation.state_->is_initiating = false;
    return operation;
  }

  // Both throw unless `is_done()`.
  [[nodiscard]] const Error& error() const { return std::get<0>(get_result()); }
  [[nodiscard]] auto& value() const
    requires(sizeof...(Values) > 0)
  {
    return std::get<1>(get_result());
  }

 private:
  [[nodiscard]] std::tuple<Error, Values...>& get_result() const { return static_cast<state&>(*state_).result.value(); }
};

extern template class pending<boost::system::error_code>;
extern template class pending<boost::system::error_code, std::size_t>;
extern template class pending<std::exception_ptr>;

}  // namespace weft::test

template <class... Arguments>
struct boost::asio::async_result<weft::test::as_pending_t, void(Arguments...)> {
  using return_type = weft::test::pending<std::decay_t<Arguments>...>;

  template <class... Rest>
  static return_type initiate(Rest&&... rest) {
    return return_type::initiate(std::forward<Rest>(rest)...);
  }
};
