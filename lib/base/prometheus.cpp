#include <weft/printable.hpp>
#include <weft/prometheus.hpp>

#include <array>
#include <cstdint>

#include "base/format.hpp"
#include "base/text.hpp"

namespace weft {
namespace {

using detail::format_text;

template <class Stats>
struct metric {
  std::string_view name;
  std::uint64_t Stats::* count;
  std::string_view help;
};

constexpr auto traffic_metrics = std::to_array<metric<traffic_stats>>({
    {"messages_sent_total", &traffic_stats::messages_sent, "Messages sent, and writes to streams."},
    {"messages_received_total", &traffic_stats::messages_received, "Messages received, and reads from streams."},
    {"sent_bytes_total", &traffic_stats::bytes_sent, "Bytes sent."},
    {"received_bytes_total", &traffic_stats::bytes_received, "Bytes received."},
    {"put_bytes_total", &traffic_stats::bytes_put, "Bytes written into peers' memory."},
    {"got_bytes_total", &traffic_stats::bytes_got, "Bytes read from peers' memory."},
    {"atomics_total", &traffic_stats::atomics, "Atomic operations on peers' memory."},
    {"copied_bytes_total", &traffic_stats::bytes_copied, "Bytes copied through an internal buffer."},
    {"zero_copy_bytes_total", &traffic_stats::bytes_zero_copy, "Bytes transferred in the caller's buffers."},
    {"registrations_total", &traffic_stats::registrations, "Memory registrations made for a single operation."},
    {"device_staged_bytes_total", &traffic_stats::device_bytes_staged, "CUDA memory moved through host memory."},
    {"device_ipc_bytes_total", &traffic_stats::device_bytes_ipc, "CUDA memory moved through CUDA IPC."},
    {"device_rdma_bytes_total", &traffic_stats::device_bytes_rdma, "CUDA memory that a NIC accessed in place."},
    {"credit_stalls_total", &traffic_stats::credit_stalls, "Sends that waited for credit from the receiver."},
    {"fallbacks_total", &traffic_stats::fallbacks, "Connects that fell back to a less preferred provider."},
    {"errors_total", &traffic_stats::errors, "Failures, other than a cancellation or a graceful close."},
});

constexpr auto port_metrics = std::to_array<metric<port_stats>>({
    {"connections", &port_stats::connections, "Connections that are open."},
    {"completion_queues", &port_stats::completion_queues, "Completion queues that are open."},
    {"wakeups_total", &port_stats::wakeups, "Event loop wakeups caused by a queue's descriptor."},
    {"registered_bytes", &port_stats::registered_bytes, "Memory that is registered."},
});

constexpr auto fabric_metrics = std::to_array<metric<fabric_stats>>({
    {"wakeups_total", &fabric_stats::wakeups, "Event loop wakeups caused by the fabric's descriptors."},
});

constexpr auto listener_metrics = std::to_array<metric<listener_stats>>({
    {"requests_total", &listener_stats::requests, "Connection requests that arrived."},
    {"accepted_total", &listener_stats::accepted, "Connections that were accepted."},
    {"failed_total", &listener_stats::failed, "Handshakes that failed, or exceeded the backlog limit."},
});

constexpr auto server_metrics = std::to_array<metric<rpc::server_stats>>({
    {"connections", &rpc::server_stats::connections, "Connections that are open."},
    {"calls_under_way", &rpc::server_stats::calls_under_way, "Calls and streams in flight."},
    {"unknown_methods_total", &rpc::server_stats::unknown_methods, "Calls of methods that have no handler."},
});

constexpr auto method_metrics = std::to_array<metric<rpc::method_stats>>({
    {"calls_total", &rpc::method_stats::calls, "Calls and streams that have ended."},
    {"errors_total", &rpc::method_stats::errors, "Calls and streams that failed, were cancelled or were rejected."},
});

constexpr auto publisher_metrics = std::to_array<metric<publisher_stats>>({
    {"publications_total", &publisher_stats::published_count, "Publications."},
    {"dropped_total", &publisher_stats::dropped_count, "Publications dropped from any subscriber's queue."},
    {"lost_subscribers_total", &publisher_stats::lost_subscriber_count, "Subscribers that failed or timed out."},
    {"refused_subscribers_total", &publisher_stats::refused_subscriber_count, "Subscribers that were refused."},
});

constexpr auto subscription_metrics = std::to_array<metric<subscription_stats>>({
    {"ranges", &subscription_stats::range_count, "Topic ranges that the subscriber subscribes to."},
    {"backlog_bytes", &subscription_stats::backlog_bytes, "Bytes that the publisher has queued for the subscriber."},
    {"dropped_total", &subscription_stats::dropped_count, "Publications dropped from the subscriber's queue."},
    {"mapped_leases", &subscription_stats::mapped_count, "Leases that the subscriber has not released."},
});

constexpr auto subscriber_metrics = std::to_array<metric<subscriber_stats>>({
    {"publications_total", &subscriber_stats::received_count, "Publications that were received."},
    {"dropped_total", &subscriber_stats::dropped_count, "Publications that the publisher dropped."},
    {"backlog_bytes", &subscriber_stats::backlog_bytes, "Bytes that wait for the application."},
    {"reconnects_total", &subscriber_stats::reconnect_count, "Connections that replaced a lost one."},
});

std::string format_labels(std::initializer_list<std::pair<std::string_view, std::string_view>> pairs) {
  std::vector<std::string> formatted;
  for (const auto& [key, value] : pairs) {
    if (value.empty()) continue;
    std::string& text = formatted.emplace_back(std::string(key) + "=\"");
    for (const char character : printable(value)) {
      if (character == '\\' || character == '"') text += '\\';
      text += character;
    }
    text += '"';
  }
  return formatted.empty() ? std::string() : '{' + detail::join(formatted, ",") + '}';
}

/// Statistics, keyed by their formatted labels.
template <class Stats>
using series = std::multimap<std::string, const Stats*>;

template <class Stats>
series<Stats> make_series(std::string_view key, const std::map<std::string, Stats>& stats_by_name) {
  series<Stats> result;
  for (const auto& [name, stats] : stats_by_name) result.emplace(format_labels({{key, name}}), &stats);
  return result;
}

template <class Stats, std::size_t Count>
void render_metrics(std::string& text, std::string_view prefix, const std::array<metric<Stats>, Count>& table,
                    const series<Stats>& objects) {
  if (objects.empty()) return;
  for (const metric<Stats>& definition : table) {
    const std::string name = std::string(prefix).append(definition.name);
    text += format_text("# HELP {0} {1}\n# TYPE {0} {2}\n", name, definition.help,
                        name.ends_with("_total") ? "counter" : "gauge");
    // A port has one domain per endpoint type, and each series may appear only once.
    std::map<std::string_view, std::uint64_t> sums;
    for (const auto& [label, stats] : objects) sums[label] += stats->*definition.count;
    for (const auto& [label, sum] : sums) text += format_text("{}{} {}\n", name, label, sum);
  }
}

std::string format_seconds(std::chrono::duration<double> time) { return format_text("{}", time.count()); }

void render_latencies(std::string& text, const series<rpc::method_stats>& methods) {
  using histogram = rpc::latency_histogram;
  if (methods.empty()) return;
  const std::string name = "weft_rpc_latency_seconds";
  text.append("# HELP " + name + " From the arrival of a call until its reply had been sent.\n");
  text.append("# TYPE " + name + " histogram\n");
  for (const auto& [label, stats] : methods) {
    std::uint64_t count = 0;
    for (std::size_t bucket = 0; bucket < histogram::size; ++bucket) {
      count += stats->latency.buckets[bucket];
      const std::string bound = bucket + 1 < histogram::size ? format_seconds(histogram::bound(bucket)) : "+Inf";
      // The labels are never empty, since a method has a name.
      text += format_text("{}_bucket{},le=\"{}\"}} {}\n", name, label.substr(0, label.size() - 1), bound, count);
    }
    text += format_text("{0}_sum{1} {2}\n{0}_count{1} {3}\n", name, label, format_seconds(stats->latency.sum), count);
  }
}

}  // namespace

std::string to_prometheus(const prometheus_metrics& metrics) {
  series<port_stats> ports;
  series<traffic_stats> traffic;
  for (const auto& [name, fabric] : metrics.fabrics) {
    for (const port_stats& port : fabric.ports) {
      const std::string label = format_labels({{"fabric", name}, {"provider", port.provider}, {"port", port.domain}});
      ports.emplace(label, &port);
      traffic.emplace(label, &port.traffic);
    }
  }
  series<rpc::method_stats> methods;
  for (const auto& [name, server] : metrics.servers) {
    for (const auto& [method, stats] : server.methods)
      methods.emplace(format_labels({{"server", name}, {"method", method}}), &stats);
  }
  series<subscription_stats> subscriptions;
  for (const auto& [name, publisher] : metrics.publishers) {
    for (const subscription_stats& stats : publisher.subscribers)
      subscriptions.emplace(format_labels({{"publisher", name}, {"peer", stats.remote_address}}), &stats);
  }
  std::string text;
  render_metrics(text, "weft_fabric_", fabric_metrics, make_series("fabric", metrics.fabrics));
  render_metrics(text, "weft_port_", port_metrics, ports);
  render_metrics(text, "weft_port_", traffic_metrics, traffic);
  render_metrics(text, "weft_listener_", listener_metrics, make_series("listener", metrics.listeners));
  render_metrics(text, "weft_connection_", traffic_metrics, make_series("connection", metrics.connections));
  render_metrics(text, "weft_rpc_", server_metrics, make_series("server", metrics.servers));
  render_metrics(text, "weft_rpc_", method_metrics, methods);
  render_latencies(text, methods);
  render_metrics(text, "weft_publisher_", publisher_metrics, make_series("publisher", metrics.publishers));
  render_metrics(text, "weft_subscription_", subscription_metrics, subscriptions);
  render_metrics(text, "weft_subscriber_", subscriber_metrics, make_series("subscriber", metrics.subscribers));
  return text;
}

std::string to_prometheus(const fabric_stats& stats) {
  return to_prometheus(prometheus_metrics{.fabrics = {{"", stats}}});
}

}  // namespace weft
