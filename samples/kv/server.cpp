#include "kv/server.hpp"

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/experimental/awaitable_operators.hpp>
#include <boost/asio/signal_set.hpp>

#include <algorithm>
#include <csignal>
#include <functional>
#include <memory>
#include <span>

#include "common/output.hpp"
#include "common/store.hpp"
#include "kv/metrics.hpp"
#include "kv/watchers.hpp"

namespace kv {
namespace {

void check_key_size(const std::string& key) {
  if (key.size() > max_key_size) {
    throw rpc::failure(414, sample::format_text("key size {} exceeds limit {} bytes", key.size(), max_key_size));
  }
}

/// Returns the `size` bytes that it adds to the end of `value`.
std::span<char> extend_value(sample::objects::object& value, std::uint64_t size) {
  const std::size_t old_size = value.bytes().size();
  if (size > max_value_size - old_size || !value.resize(old_size + size)) {
    throw rpc::failure(507, sample::format_text("value size {} exceeds the free capacity", old_size + size));
  }
  return value.bytes().last(size);
}

class database {
 public:
  explicit database(std::size_t capacity) : values_({.max_object_size = max_value_size, .capacity = capacity}) {}

  asio::awaitable<void> on_set(rpc::call& call, set_request request) {
    const auto value = create_value(request.key);
    const std::span<char> bytes = extend_value(*value, request.value.size());
    co_await call.async_get(asio::buffer(bytes.data(), bytes.size()), request.value, 0);
    store_value(request.key, value);
  }

  // An upload that its client abandons never reaches `eof`, and so stores nothing.
  asio::awaitable<void> on_upload(rpc::call& /*call*/, upload_request request, rpc::reader<std::string> chunks) {
    for (const auto value = create_value(request.key);;) {
      const auto [ec, chunk] = co_await chunks.async_read(asio::as_tuple(asio::deferred));
      if (ec == asio::error::eof) co_return store_value(request.key, value);
      if (ec) throw boost::system::system_error(ec);
      std::ranges::copy(chunk, extend_value(*value, chunk.size()).begin());
    }
  }

  asio::awaitable<get_reply> on_get(rpc::call& call, get_request request) {
    const auto value = values_.find(request.key);
    if (!value) throw rpc::failure(404, "no such key");
    const auto bytes = asio::buffer(value->bytes().data(), value->bytes().size());
    if (bytes.size() <= request.destination.size()) co_await call.async_put(bytes, request.destination, 0);
    co_return get_reply{bytes.size()};
  }

  void on_erase(rpc::call& /*call*/, const erase_request& request) {
    if (!values_.erase(request.key)) throw rpc::failure(404, "no such key");
    notify_watchers({request.key, std::nullopt});
  }

  asio::awaitable<void> on_watch(rpc::call& /*call*/, watch_request request, rpc::writer<change> out) {
    check_key_size(request.prefix);
    watcher changes(watchers_, co_await asio::this_coro::executor, request.prefix);
    for (;;) co_await out.async_write(co_await changes.pop_change());
  }

  void close_watchers(const std::string& reason) {
    for (watcher* subscriber : watchers_) subscriber->close(reason);
  }

 private:
  [[nodiscard]] std::shared_ptr<sample::objects::object> create_value(const std::string& key) const {
    check_key_size(key);
    return values_.create_object();
  }

  void store_value(const std::string& key, const std::shared_ptr<sample::objects::object>& value) {
    if (!values_.put(key, value)) {
      throw rpc::failure(507,
                         sample::format_text("key count has reached limit {}", values_.get_limits().max_object_count));
    }
    notify_watchers({key, value->bytes().size()});
  }

  void notify_watchers(const change& event) {
    for (watcher* subscriber : watchers_) subscriber->push_change(event);
  }

  sample::objects::store values_;
  watcher::list watchers_;
};

asio::awaitable<void> drain_on_signal(asio::signal_set& signals, rpc::server& server, database& data) {
  co_await signals.async_wait(asio::deferred);
  server.async_shutdown(asio::detached);
  sample::print_line(stdout, "draining");
  data.close_watchers("the server is shutting down");
  co_await signals.async_wait(asio::deferred);
}

}  // namespace

asio::awaitable<void> serve(weft::fabric fabric, weft::address address, server_settings settings) {
  using namespace asio::experimental::awaitable_operators;
  asio::signal_set signals(fabric.get_executor(), SIGINT, SIGTERM);
  const auto data = std::make_shared<database>(settings.capacity);
  rpc::server server(fabric, address);
  server.handle(set, std::bind_front(&database::on_set, data));
  server.handle(upload, std::bind_front(&database::on_upload, data));
  server.handle(get, std::bind_front(&database::on_get, data));
  server.handle(erase, std::bind_front(&database::on_erase, data));
  server.handle(watch, std::bind_front(&database::on_watch, data));

  std::optional<metrics_server> metrics;
  if (!settings.metrics_address.empty()) {
    metrics.emplace(fabric.get_executor(), weft::address::parse(settings.metrics_address), [&] {
      return weft::prometheus_metrics{.fabrics = {{"", fabric.stats()}}, .servers = {{"", server.stats()}}};
    });
  }
  sample::print_line(stdout, "listening on {}", server.local_address().to_string());
  if (metrics) sample::print_line(stdout, "metrics at http://{}/metrics", metrics->local_address().to_string());

  co_await (server.async_run(asio::use_awaitable) || drain_on_signal(signals, server, *data));
}

}  // namespace kv
