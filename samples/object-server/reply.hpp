#pragma once

#include <boost/beast/http/message.hpp>
#include <boost/beast/http/span_body.hpp>

#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace sample::objects {

namespace http = boost::beast::http;

/// A response and the owner of its body.
struct reply {
  using body = http::span_body<const char>;

  explicit reply(http::status status) : message(status, 11) { message.prepare_payload(); }

  reply(http::status status, std::string_view type, std::span<const char> bytes, std::shared_ptr<const void> body_owner)
      : message(status, 11, body::value_type(bytes.data(), bytes.size())), owner(std::move(body_owner)) {
    message.set(http::field::content_type, std::string(type));
    message.prepare_payload();
  }

  static reply make_text(http::status status, std::string content, std::string_view type = "text/plain") {
    const auto shared_content = std::make_shared<const std::string>(std::move(content));
    return {status, type, *shared_content, shared_content};
  }

  http::response<body> message;
  std::shared_ptr<const void> owner;
};

/// Thrown to respond to a request with an error status.
struct request_error : std::runtime_error {
  request_error(http::status code, const std::string& reason) : runtime_error(reason), status(code) {}
  http::status status;
};

}  // namespace sample::objects
