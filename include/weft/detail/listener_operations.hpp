// The operations of `basic_listener`.

#pragma once

#include <weft/detail/core/listener_core.hpp>
#include <weft/detail/io_handle.hpp>

#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace weft::detail {

/// A wait on a listener. Stores the fabric and executor for constructing its result.
struct listener_wait_op : accept_operation {
  void prepare(const std::shared_ptr<fabric_core>& fabric, const asio::any_io_executor& executor) {
    listener_fabric = fabric;
    listener_executor = executor;
  }

  std::shared_ptr<fabric_core> listener_fabric;
  asio::any_io_executor listener_executor;
};

template <class Connection>
struct accept_op : listener_wait_op {
  using signature = void(error_code, Connection);
  using core_type = std::remove_cvref_t<decltype(*access::core(std::declval<Connection&>()))>;

  std::tuple<error_code, Connection> make_arguments() {
    const auto owner = std::move(listener);
    auto core = std::static_pointer_cast<core_type>(owner ? owner->take_connection(*this) : nullptr);
    const auto fabric = access::make<weft::fabric>(core ? core->fabric() : listener_fabric);
    if (!executor)
      executor = access::core(fabric) == listener_fabric ? std::move(listener_executor) : fabric.get_executor();
    return {to_error_code(result), access::make<Connection>(fabric, std::move(executor), std::move(core))};
  }

  asio::any_io_executor executor;  ///< The executor for the connection. Null selects the default.
};

template <class Connection, class Token>
auto launch_accept(io_handle<listener_core>& handle, asio::any_io_executor executor, Token&& token) {
  auto start = [executor = std::move(executor)](listener_core& core, accept_op<Connection>& op) {
    op.executor = executor;
    core.await_connection(op);
  };
  return handle.launch<accept_op<Connection>>(std::forward<Token>(token), std::move(start));
}

template <class Core, class Fabrics>
void spread_over(io_handle<Core>& handle, const Fabrics& fabrics) {
  std::vector<std::shared_ptr<fabric_core>> cores;
  cores.reserve(fabrics.size());
  for (const fabric& entry : fabrics) cores.push_back(access::core(entry));
  if (handle.core()) handle.core()->spread_over(std::move(cores));
}

}  // namespace weft::detail
