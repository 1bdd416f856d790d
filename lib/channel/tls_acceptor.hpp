#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "channel/rail_request.hpp"

namespace weft::detail {

/// The server side of the TLS handshakes of one listener. They run on the listener's worker fabrics.
class tls_acceptor : public std::enable_shared_from_this<tls_acceptor> {
 public:
  /// Receives the request of an authenticated client. Either accepts or rejects it, or throws `failure`.
  using request_handler = std::function<void(rail_request&, std::string_view hello)>;
  using failure_handler = std::function<void(const std::string& error_text)>;

  /// `acceptance` is sent in the clear, with the upgrade fields replaced.
  explicit tls_acceptor(protocol::hello acceptance) : acceptance_(std::move(acceptance)) {}

  /// A request has high priority if its tag is valid and new. While many of those are pending, this rejects a first
  /// attempt and returns nullopt: only a responsive client connects again, and so costs an endpoint.
  std::optional<handshake_priority> classify_request(const engine& io_engine, request& incoming);

  /// Accepts the connection for a handshake. Later calls `on_request`, and `on_failure` if that throws or is never
  /// reached. Throws `failure`.
  void start_handshake(engine& io_engine, request& incoming, request_handler on_request, failure_handler on_failure);

  /// The fabric of the handshake that expects `token_hello`, or null. Needs no fabric's lock.
  [[nodiscard]] std::shared_ptr<engine> find_engine(const protocol::hello& token_hello) const;
  /// Accepts the connection that becomes that handshake's rail, unless the token is wrong, has been used, or is
  /// for another source. Returns whether it did. Throws `failure`.
  bool accept_token(engine& io_engine, request& incoming, const protocol::hello& token_hello);

 private:
  class handshake;
  struct eviction_queue;

  struct token_entry {
    std::weak_ptr<engine> owner_engine;
    std::weak_ptr<handshake> owner;
  };

  void evict_handshakes(engine& io_engine) const;

  const protocol::hello acceptance_;
  std::atomic<std::size_t> handshake_count_ = 0;
  mutable std::mutex mutex_;
  std::unordered_map<std::uint64_t, token_entry> tokens_;  // By the token's first half.
  std::vector<std::uint64_t> recent_tags_;                 // A direct-mapped cache, allocated on first use.
  // Each first attempt of high priority shares this until it is authenticated or has ended.
  const std::shared_ptr<void> first_attempt_counter_ = std::make_shared<char>();
};

}  // namespace weft::detail
