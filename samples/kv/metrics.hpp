#pragma once

#include <weft/address.hpp>
#include <weft/prometheus.hpp>

#include <boost/asio/any_io_executor.hpp>

#include <functional>
#include <memory>

namespace kv {

/// Serves `GET /metrics` over TCP until it is destroyed. Not thread-safe.
class metrics_server {
 public:
  metrics_server(const boost::asio::any_io_executor& executor, const weft::address& address,
                 std::function<weft::prometheus_metrics()> collect_metrics);
  metrics_server(const metrics_server&) = delete;
  metrics_server& operator=(const metrics_server&) = delete;
  ~metrics_server();

  [[nodiscard]] weft::address local_address() const;

 private:
  struct shared_state;
  std::shared_ptr<shared_state> state_;
};

}  // namespace kv
