// The types that `rebind_executor` yields, so that `as_default_on` can change an object's default completion token.

#pragma once

#include <weft/detail/launch.hpp>

#include <boost/asio/async_result.hpp>

#include <utility>

namespace weft::detail {

/// `Base`, with `Executor` as its `executor_type`.
template <class Base, class Executor>
class rebound : public Base {
 public:
  using executor_type = Executor;
  using Base::Base;

  // NOLINTNEXTLINE(google-explicit-constructor): as between the rebound types of a socket
  rebound(Base&& other) : Base(std::move(other)) {}

  [[nodiscard]] executor_type get_executor() const noexcept { return Executor(Base::get_executor()); }
};

template <class Base, class Executor>
class rebound_listener : public rebound<Base, Executor> {
 public:
  using rebound<Base, Executor>::rebound;

  template <token Token = asio::default_completion_token_t<Executor>>
  auto async_accept(Token&& token = {}) {
    return Base::async_accept(std::forward<Token>(token));
  }

  template <token Token = asio::default_completion_token_t<Executor>>
  auto async_accept(typename Base::executor_type executor, Token&& token = {}) {
    return Base::async_accept(std::move(executor), std::forward<Token>(token));
  }
};

template <class Base, class Executor>
class rebound_stream : public rebound<Base, Executor> {
 public:
  using rebound<Base, Executor>::rebound;

  // `ssl::stream` takes its executor type from `lowest_layer_type`.
  using lowest_layer_type = rebound_stream;
  lowest_layer_type& lowest_layer() noexcept { return *this; }
  [[nodiscard]] const lowest_layer_type& lowest_layer() const noexcept { return *this; }

  template <class Peer, class Token = asio::default_completion_token_t<Executor>>
  auto async_connect(const Peer& peer, Token&& token = {}) {
    return Base::async_connect(peer, std::forward<Token>(token));
  }

  template <class Buffers, class Token = asio::default_completion_token_t<Executor>>
  auto async_read_some(const Buffers& buffers, Token&& token = {}) {
    return Base::async_read_some(buffers, std::forward<Token>(token));
  }

  template <class Buffers, class Token = asio::default_completion_token_t<Executor>>
  auto async_write_some(const Buffers& buffers, Token&& token = {}) {
    return Base::async_write_some(buffers, std::forward<Token>(token));
  }
};

}  // namespace weft::detail
