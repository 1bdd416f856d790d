// The HTTP handler, for a `beast::tcp_stream` or a `weft::beast_stream`.

#pragma once

#include <weft/prometheus.hpp>

#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "common/object_protocol.hpp"
#include "common/output.hpp"
#include "common/store.hpp"
#include "object-server/remote_memory.hpp"
#include "object-server/reply.hpp"

namespace sample::objects {

/// State shared by all sessions.
struct service {
  service(const store::limits& store_limits, std::chrono::seconds step_timeout)
      : objects(store_limits), timeout(step_timeout) {}

  store objects;
  std::chrono::seconds timeout;  ///< Applies to a header, to each read or write of a body, and to an RMA transfer.
  std::function<weft::prometheus_metrics()> metrics;
  std::unique_ptr<ticket_owners> owners;  ///< Null without --allow-rma.
};

template <class Stream>
class session {
 public:
  /// Serves requests until the client disconnects. Throws on a connection error.
  static asio::awaitable<void> run(Stream connection, std::shared_ptr<service> shared_service) {
    session self(connection, *shared_service);
    while (co_await self.serve_request()) {
    }
    co_await self.close_gracefully();
  }

 private:
  static constexpr std::size_t read_size = 64 << 10;
  static constexpr std::size_t max_name_size = 1024;

  session(Stream& connection, service& shared_service) : connection_(connection), service_(shared_service) {
    buffer_.reserve(read_size);  // Beast reads as much as fits.
  }

  /// Serves one request. Returns whether the connection stays open.
  asio::awaitable<bool> serve_request() {
    parser_.emplace().body_limit(std::numeric_limits<std::uint64_t>::max());  // The store enforces the size limit.
    connection_.expires_after(service_.timeout);
    const auto [ec, size] = co_await http::async_read_header(connection_, buffer_, *parser_, no_throw);
    if (ec == http::error::end_of_stream) co_return false;

    std::optional<reply> response;
    try {
      throw_on_error(ec);
      response = co_await make_response();
    } catch (const request_error& error) {
      response = reply::make_text(error.status, std::string(error.what()) + '\n');
    }
    // After an unread body, the start of the next request is unknown.
    const bool keep_alive = parser_->is_done() && get_request().keep_alive();
    response->message.version(get_request().version());
    response->message.keep_alive(keep_alive);
    if (get_request().method() == http::verb::head) response->message.body() = {};
    co_await send(response->message);
    co_return keep_alive;
  }

  asio::awaitable<reply> make_response() {
    const std::string_view target(get_request().target().data(), get_request().target().size());
    const http::verb method = get_request().method();
    if (target == "/metrics" && method == http::verb::get) {
      co_return reply::make_text(http::status::ok, weft::to_prometheus(service_.metrics()),
                                 weft::prometheus_content_type);
    }
    if (!target.starts_with(path_prefix) || target == path_prefix) {
      throw request_error(http::status::not_found, "the path must be /objects/NAME or /metrics");
    }
    const std::string name(target.substr(path_prefix.size()));
    if (name.size() > max_name_size) {
      throw request_error(http::status::uri_too_long,
                          format_text("name size {} exceeds limit {} bytes", name.size(), max_name_size));
    }

    if (method == http::verb::put) co_return co_await put(name);
    if (method == http::verb::get || method == http::verb::head) co_return co_await get(name);
    if (method != http::verb::delete_)
      throw request_error(http::status::not_implemented, "use PUT, GET, HEAD or DELETE");
    if (!service_.objects.erase(name)) throw request_error(http::status::not_found, "no such object");
    co_return reply(http::status::ok);
  }

  // The object is inserted only when it is complete, so a failed upload changes nothing.
  asio::awaitable<reply> put(std::string name) {
    const std::shared_ptr<object> contents = service_.objects.create_object();
    if (const auto source = get_ticket()) {
      resize(*contents, source->size());
      co_await transfer_by_rma(get_fabric_stream(connection_), service_.owners.get(), direction::from_client,
                               contents->bytes(), *source, service_.timeout);
    } else {
      co_await receive_body(*contents);
    }
    if (!service_.objects.put(name, contents))
      throw request_error(
          http::status::insufficient_storage,
          format_text("object count has reached limit {}", service_.objects.get_limits().max_object_count));
    co_return reply(http::status::created);
  }

  asio::awaitable<reply> get(std::string name) {
    const auto target = get_ticket();
    const std::shared_ptr<const object> contents = service_.objects.find(name);
    if (!contents) throw request_error(http::status::not_found, "no such object");
    reply response(http::status::ok, "application/octet-stream", contents->bytes(), contents);
    if (target && get_request().method() == http::verb::get) {
      co_await transfer_by_rma(get_fabric_stream(connection_), service_.owners.get(), direction::to_client,
                               contents->bytes(), *target, service_.timeout);
      response = reply(http::status::ok);
    }
    response.message.set(size_header, std::to_string(contents->bytes().size()));
    co_return response;
  }

  asio::awaitable<void> receive_body(object& contents) {
    resize(contents, parser_->content_length().value_or(0));
    if (boost::beast::iequals(get_request()[http::field::expect], "100-continue")) {
      http::response<reply::body> continue_response(http::status::continue_, 11);
      co_await send(continue_response);
    }
    std::size_t received_size = 0;
    while (!parser_->is_done()) {
      const std::span<char> free_space = contents.bytes().subspan(received_size);
      get_request().body() = {free_space.data(), free_space.size()};
      connection_.expires_after(service_.timeout);
      const auto [ec, size] = co_await http::async_read_some(connection_, buffer_, *parser_, no_throw);
      received_size += free_space.size() - get_request().body().size;
      if (ec == http::error::need_buffer) {  // A chunked body has no length in advance.
        resize(contents, std::max(received_size + 1,
                                  std::min(received_size + received_size / 4 + read_size, get_max_object_size())));
      } else {
        throw_on_error(ec);
      }
    }
    resize(contents, received_size);
  }

  asio::awaitable<void> send(http::response<reply::body>& message) {
    http::response_serializer<reply::body> serializer(message);
    while (!serializer.is_done()) {
      connection_.expires_after(service_.timeout);
      co_await http::async_write_some(connection_, serializer, asio::deferred);
    }
  }

  // Closing a socket with unread input resets it, and the client could lose the response.
  asio::awaitable<void> close_gracefully() {
    connection_.socket().shutdown(asio::socket_base::shutdown_send);
    connection_.expires_after(std::chrono::seconds(2));
    buffer_.clear();
    for (weft::error_code ec; !ec;) {
      std::tie(ec, std::ignore) = co_await connection_.async_read_some(buffer_.prepare(read_size), no_throw);
    }
  }

  std::optional<weft::ticket> get_ticket() {
    const auto field = get_request().find(ticket_header);
    if (field == get_request().end()) return std::nullopt;
    if (!parser_->is_done())
      throw request_error(http::status::bad_request, "a request with a ticket must not have a body");
    return parse_ticket({field->value().data(), field->value().size()});
  }

  void resize(object& contents, std::uint64_t size) const {
    if (size > get_max_object_size()) {
      throw request_error(http::status::payload_too_large,
                          format_text("object size {} exceeds limit {} bytes", size, get_max_object_size()));
    }
    if (!contents.resize(size)) {
      throw request_error(http::status::insufficient_storage,
                          format_text("object size {} exceeds the free capacity", size));
    }
  }

  /// Throws `request_error` for an HTTP parse error, and `system_error` for a connection error, which gets no response.
  static void throw_on_error(weft::error_code ec) {
    if (!ec) return;
    if (ec.category() != make_error_code(http::error::bad_method).category()) throw boost::system::system_error(ec);
    throw request_error(http::status::bad_request, ec.message());
  }

  [[nodiscard]] std::size_t get_max_object_size() const { return service_.objects.get_limits().max_object_size; }
  http::request<http::buffer_body>& get_request() { return parser_->get(); }

  Stream& connection_;
  service& service_;
  boost::beast::flat_buffer buffer_{2 * read_size};  // Also bounds a chunk's header, which the parser does not.
  std::optional<http::request_parser<http::buffer_body>> parser_;
};

}  // namespace sample::objects
