#pragma once

#include <weft/pubsub/stats.hpp>
#include <weft/rpc/stats.hpp>
#include <weft/stats.hpp>

#include <concepts>
#include <map>
#include <string>
#include <string_view>

namespace weft {

/// The `stats()` of a program's objects, for `to_prometheus`. The caller chooses a name for each object, and the name
/// becomes a label.
struct prometheus_metrics {
  /// The counters of fabrics. Each key becomes the label `fabric`.
  std::map<std::string, fabric_stats> fabrics{};
  /// The counters of listeners. Each key becomes the label `listener`.
  std::map<std::string, listener_stats> listeners{};
  /// The counters of connections and endpoints. Each key becomes the label `connection` and creates a new series, so
  /// keep the cardinality low.
  std::map<std::string, traffic_stats> connections{};
  /// The counters of RPC servers. Each key becomes the label `server`.
  std::map<std::string, rpc::server_stats> servers{};
  /// The counters of publishers. Each key becomes the label `publisher`, and each subscriber's address the label
  /// `peer`.
  std::map<std::string, publisher_stats> publishers{};
  /// The counters of subscribers. Each key becomes the label `subscriber`.
  std::map<std::string, subscriber_stats> subscribers{};
};

/// The HTTP content type with which to serve the text of `to_prometheus`.
inline constexpr std::string_view prometheus_content_type = "text/plain; version=0.0.4; charset=utf-8";

/// Renders `metrics` in the Prometheus text format. Names are escaped, so they may hold any bytes. If a name is empty,
/// its series omit that label.
std::string to_prometheus(const prometheus_metrics& metrics);

/// Renders the counters of one fabric in the Prometheus text format, by NIC port.
std::string to_prometheus(const fabric_stats& stats);

/// Renders the counters of one `rpc::server` in the Prometheus text format, by method.
template <std::same_as<rpc::server_stats> Stats>
std::string to_prometheus(const Stats& stats) {
  return to_prometheus(prometheus_metrics{.servers = {{"", stats}}});
}

/// Renders the counters of one `publisher` in the Prometheus text format, by subscriber.
template <std::same_as<publisher_stats> Stats>
std::string to_prometheus(const Stats& stats) {
  return to_prometheus(prometheus_metrics{.publishers = {{"", stats}}});
}

/// Renders the counters of one `subscriber` in the Prometheus text format.
template <std::same_as<subscriber_stats> Stats>
std::string to_prometheus(const Stats& stats) {
  return to_prometheus(prometheus_metrics{.subscribers = {{"", stats}}});
}

}  // namespace weft
