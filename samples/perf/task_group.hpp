#pragma once

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/deferred.hpp>
#include <boost/asio/experimental/parallel_group.hpp>

#include <exception>
#include <utility>
#include <vector>

namespace perf {

namespace asio = boost::asio;

using coroutines = std::vector<asio::awaitable<void>>;

/// Runs `tasks` concurrently until `stop_condition` holds, cancels the rest, and rethrows the exception that stopped
/// them.
template <class Condition>
asio::awaitable<void> run_concurrently(coroutines tasks, Condition stop_condition) {
  const auto executor = co_await asio::this_coro::executor;
  std::vector<decltype(asio::co_spawn(executor, std::move(tasks.front()), asio::deferred))> started;
  for (auto& task : tasks) started.push_back(asio::co_spawn(executor, std::move(task), asio::deferred));
  const auto [order, failures] =
      co_await asio::experimental::make_parallel_group(std::move(started)).async_wait(stop_condition, asio::deferred);
  for (const std::size_t index : order) {
    if (failures[index]) std::rethrow_exception(failures[index]);
    if (stop_condition(failures[index]) != asio::cancellation_type::none) break;
  }
}

inline asio::awaitable<void> wait_for_all_tasks(coroutines tasks) {
  return run_concurrently(std::move(tasks), asio::experimental::wait_for_one_error());
}

inline asio::awaitable<void> wait_for_first_task(coroutines tasks) {
  return run_concurrently(std::move(tasks), asio::experimental::wait_for_one());
}

}  // namespace perf
