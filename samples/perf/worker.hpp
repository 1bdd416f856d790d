#pragma once

#include <weft/fabric.hpp>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>

#include <thread>

namespace perf {

namespace asio = boost::asio;

/// A thread with its own event loop and fabric. The destructor destroys unfinished coroutines.
struct worker {
  explicit worker(const weft::fabric_options& options) : fabric(context.get_executor(), options) {}
  ~worker() { context.stop(); }

  asio::io_context context{1};
  asio::executor_work_guard<asio::io_context::executor_type> work{context.get_executor()};
  weft::fabric fabric;
  std::jthread thread{[this] { context.run(); }};
};

}  // namespace perf
