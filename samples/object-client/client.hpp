// A connection to weft-object-server. Small objects are sent in HTTP bodies, large ones by RMA.

#pragma once

#include <weft/beast.hpp>
#include <weft/weft.hpp>

#include <boost/asio/awaitable.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstddef>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/object_protocol.hpp"
#include "common/output.hpp"

namespace sample::objects {

namespace asio = boost::asio;
namespace http = boost::beast::http;

class client {
 public:
  struct options {
    std::size_t rma_threshold = 64 << 10;                 ///< The minimum object size for RMA.
    std::size_t max_object_size = std::size_t{1} << 30U;  ///< Limits what a response can make the client allocate.
    unsigned timeout_seconds = 60;
    bool verbose = false;
  };

  client(const weft::fabric& fabric, const options& client_options) : connection_(fabric), options_(client_options) {}

  asio::awaitable<void> connect(weft::address server) {
    host_ = server.to_string();
    connection_.expires_after(std::chrono::seconds(options_.timeout_seconds));
    try {
      co_await connection_.async_connect(server);
    } catch (const boost::system::system_error& failure) {
      const std::string detail = connection_.socket().error_text();
      throw std::runtime_error("cannot connect to " + host_ + ": " +
                               (detail.empty() ? failure.code().message() : detail));
    }
  }

  asio::awaitable<void> put(std::string name, std::string contents) {
    request message = make_request(http::verb::put, name);
    if (contents.size() >= options_.rma_threshold) {
      co_await send_request_with_ticket(std::move(message), asio::buffer(contents), weft::remote_access::read);
    } else {
      message.body() = std::move(contents);
      co_await send_request(std::move(message));
    }
  }

  asio::awaitable<std::string> get(std::string name) {
    const std::size_t size =
        parse_object_size(co_await send_request(make_request(http::verb::head, name)), options_.max_object_size);
    if (size < options_.rma_threshold) {
      response reply = co_await send_request(make_request(http::verb::get, name));
      co_return std::move(reply.body());
    }
    std::string contents(size, '\0');
    const response reply = co_await send_request_with_ticket(make_request(http::verb::get, name),
                                                             asio::buffer(contents), weft::remote_access::write);
    contents.resize(parse_object_size(reply, size));  // The object may have been replaced since the HEAD.
    co_return contents;
  }

  asio::awaitable<void> erase(std::string name) { co_await send_request(make_request(http::verb::delete_, name)); }

 private:
  using request = http::request<http::string_body>;
  using response = http::response<http::string_body>;

  static constexpr std::size_t max_error_body_size = 4096;

  [[nodiscard]] request make_request(http::verb method, const std::string& name) const {
    if (name.empty() ||
        !std::ranges::all_of(name, [](char character) { return character > ' ' && character <= '~'; })) {
      throw std::runtime_error("NAME must be printable ASCII without spaces");
    }
    request message(method, std::string(path_prefix) + name, 11);
    message.set(http::field::host, host_);
    return message;
  }

  /// Throws unless the server reports success.
  asio::awaitable<response> send_request(request message) {
    message.prepare_payload();
    http::response_parser<http::string_body> parser;
    parser.body_limit(std::max(options_.max_object_size, max_error_body_size));
    parser.skip(message.method() == http::verb::head);
    try {
      connection_.expires_after(std::chrono::seconds(options_.timeout_seconds));
      co_await http::async_write(connection_, message, asio::deferred);
      co_await http::async_read(connection_, buffer_, parser, asio::deferred);
    } catch (const boost::system::system_error& failure) {
      throw std::runtime_error("no response from " + host_ + ": " + failure.code().message());
    }
    response reply = parser.release();
    if (http::to_status_class(reply.result_int()) == http::status_class::successful) co_return reply;
    std::string reason = reply.body().substr(0, std::min(reply.body().find('\n'), max_error_body_size));
    if (reason.empty()) reason.assign(reply.reason().data(), reply.reason().size());
    throw std::runtime_error(format_text("HTTP status {}: {}", reply.result_int(), weft::printable(reason)));
  }

  /// Exposes `memory` for the duration of the request. An exception destroys the grant, which revokes it.
  asio::awaitable<response> send_request_with_ticket(request message, asio::mutable_buffer memory,
                                                     weft::remote_access rights) {
    weft::grant grant = connection_.socket().expose(memory, rights);
    const std::string ticket = grant.ticket().to_string();
    if (options_.verbose) print_line(stderr, "{}: {}", ticket_header, ticket);
    message.set(ticket_header, ticket);
    response reply = co_await send_request(std::move(message));
    co_await grant.async_revoke();
    co_return reply;
  }

  static std::size_t parse_object_size(const response& reply, std::size_t limit) {
    const auto text = reply[size_header];
    std::size_t size = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), size);
    if (error != std::errc() || end != text.data() + text.size())
      throw std::runtime_error("the response has no valid Object-Size header");
    if (size > limit) throw std::runtime_error(format_text("object size {} exceeds limit {}", size, limit));
    return size;
  }

  weft::beast_stream connection_;
  options options_;
  std::string host_;
  boost::beast::flat_buffer buffer_{64 << 10};
};

}  // namespace sample::objects
