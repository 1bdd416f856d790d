#pragma once

#include <openssl/ssl.h>

#include <ctime>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tls/credentials.hpp"

namespace weft::detail::tls {

template <class T, auto Free>
struct openssl_deleter {
  void operator()(T* object) const noexcept { Free(object); }
};

template <class T, auto Free>
using openssl_ptr = std::unique_ptr<T, openssl_deleter<T, Free>>;

/// Describes the oldest error in this thread's OpenSSL error queue, and clears the queue.
std::string take_openssl_error();

/// HMAC-SHA-256. Returns an empty string if memory is exhausted.
std::string compute_hmac(std::string_view key, std::string_view message);

/// The immutable TLS 1.3 configuration for one version of the credentials, for clients and servers.
class context {
 public:
  /// `options` only names the files in errors. Throws `failure`.
  context(const tls_options& options, const credential_texts& texts);
  context(const context&) = delete;
  context& operator=(const context&) = delete;

  [[nodiscard]] SSL_CTX* native_handle() const noexcept { return handle_.get(); }
  [[nodiscard]] bool has_certificates() const noexcept { return key_.empty(); }

  /// The key of this side's request tags. Empty if its certificate is not valid at `now` under its own roots.
  [[nodiscard]] std::string_view get_client_tag_key(std::time_t now) const noexcept {
    return now >= not_before_ && now <= not_after_ ? std::string_view(client_tag_key_) : std::string_view();
  }
  /// The keys of the request tags that it accepts.
  [[nodiscard]] const std::vector<std::string>& get_server_tag_keys() const noexcept { return server_tag_keys_; }

 private:
  void use_key(const tls_options& options, const std::string& digits);
  void use_certificates(const tls_options& options, const credential_texts& texts);
  void derive_client_tag_key();
  /// Returns null if memory is exhausted.
  static SSL_SESSION* make_key_session(SSL* connection) noexcept;

  openssl_ptr<SSL_CTX, SSL_CTX_free> handle_;
  std::string key_;
  std::string client_tag_key_;
  std::vector<std::string> server_tag_keys_;
  // The validity of this side's whole chain.
  std::time_t not_before_ = std::numeric_limits<std::time_t>::min();
  std::time_t not_after_ = std::numeric_limits<std::time_t>::max();
};

}  // namespace weft::detail::tls
