#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/bytes.hpp"

struct ssl_st;

namespace weft::detail::tls {

class context;

/// One end of a TLS 1.3 connection. It does no I/O: the caller carries its bytes.
///
/// The handshake is a byte stream. After it the session carries packets, each as one or more whole records whose
/// plaintext starts with the packet's size, so that a packet cannot be split or merged on the way.
class session {
 public:
  enum class side { client, server };

  /// The most that `encrypt` adds to a packet of `size` bytes.
  static constexpr std::size_t get_overhead(std::size_t size) noexcept {
    // The payload starts a record of its own.
    const std::size_t record_count = (sizeof(size_prefix) + size) / max_record_size + 2;
    return sizeof(size_prefix) + key_update_size + record_count * record_overhead;
  }

  /// A client with certificates expects `server_name`, a host name or an IP address. Throws `failure`.
  session(std::shared_ptr<const context> configuration, side local_side, const std::string& server_name = {});
  session(const session&) = delete;
  session& operator=(const session&) = delete;
  ~session();

  /// Processes the peer's next bytes, which are none in a client's first call. Throws `failure`.
  void advance_handshake(const_segment input);
  /// The bytes to send after that call. After a failure, they tell the peer the reason.
  std::string take_handshake_output() noexcept { return std::exchange(handshake_output_, {}); }
  [[nodiscard]] bool is_established() const noexcept { return is_established_; }

  /// Writes the packet that consists of `head` and `payload` to `records`, and returns their size. Throws
  /// `std::bad_alloc`.
  std::size_t encrypt(const_segment head, const_segment payload, segment records);
  /// Replaces `records` with their packet, and returns its size. Throws `failure`, after which the session is unusable.
  std::size_t decrypt(segment records);

  /// The certificate's first alternative name, or else its subject. Empty with a pre-shared key.
  [[nodiscard]] std::string get_peer_identity() const;
  /// A value that only the two ends of this session know, from the TLS exporter (RFC 8446, section 7.5). The exporter's
  /// context is `index` and then `binding`. Throws `failure`.
  [[nodiscard]] std::uint64_t export_secret(std::string_view label, std::uint32_t index,
                                            std::string_view binding = {}) const;

  /// RFC 8446 allows 2^24.5 full records with one AES-GCM key.
  std::uint64_t records_per_key = std::uint64_t{1} << 23U;

 private:
  using size_prefix = std::uint32_t;
  struct transport;

  static constexpr std::size_t max_record_size = 16'384;
  static constexpr std::size_t record_overhead = 22;
  static constexpr std::size_t key_update_size = record_overhead + 5;

  void write_records(const_segment plaintext);
  void read_plaintext(segment plaintext);
  /// Explains the error in this thread's OpenSSL error queue, and clears the queue.
  [[nodiscard]] std::string describe_failure() const;

  std::shared_ptr<const context> context_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> handle_;
  std::string server_name_;
  const_segment input_;
  segment output_;  // The free space, during `encrypt`.
  std::string handshake_output_;
  std::uint64_t record_count_ = 0;  // Sent with the current key.
  bool is_established_ = false;
};

}  // namespace weft::detail::tls
