#include "tls/session.hpp"

#include <weft/detail/core/status.hpp>

#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <array>
#include <new>
#include <optional>
#include <vector>

#include "base/format.hpp"
#include "base/text.hpp"
#include "tls/context.hpp"

namespace weft::detail::tls {
namespace {

[[noreturn]] void throw_allocation_failure() {
  throw failure(status::no_memory, "cannot allocate TLS state: " + take_openssl_error());
}

std::optional<std::string> format_alternative_name(const GENERAL_NAME& name) {
  int type = 0;
  const void* const value = GENERAL_NAME_get0_value(&name, &type);
  if (type != GEN_DNS && type != GEN_URI && type != GEN_EMAIL && type != GEN_IPADD) return std::nullopt;
  const auto* const string = static_cast<const ASN1_STRING*>(value);
  std::string bytes(reinterpret_cast<const char*>(ASN1_STRING_get0_data(string)),
                    static_cast<std::size_t>(ASN1_STRING_length(string)));
  if (type != GEN_IPADD) return bytes;
  if (bytes.size() != sizeof(in_addr) && bytes.size() != sizeof(in6_addr)) return std::nullopt;
  std::array<char, INET6_ADDRSTRLEN> text{};
  return ::inet_ntop(bytes.size() == sizeof(in_addr) ? AF_INET : AF_INET6, bytes.data(), text.data(), text.size());
}

std::string describe_certificate_error(long error, const char* owner, const std::string& server_name) {
  switch (error) {
    case X509_V_ERR_CERT_HAS_EXPIRED:
      return format_text("the {}'s certificate, or one in its chain, has expired", owner);
    case X509_V_ERR_CERT_NOT_YET_VALID:
      return format_text("the {}'s certificate is not valid yet; check the clocks", owner);
    case X509_V_ERR_HOSTNAME_MISMATCH:
    case X509_V_ERR_IP_ADDRESS_MISMATCH:
      return format_text("the server's certificate does not have the name {}; see tls_options::server_name",
                         quoted(server_name));
    default:
      return format_text("the {}'s certificate is untrusted: {}", owner, X509_verify_cert_error_string(error));
  }
}

}  // namespace

/// The BIO through which OpenSSL reads `input_`, and writes `output_` or `handshake_output_`.
struct session::transport {
  // Never freed, since a session may outlive static objects.
  static const BIO_METHOD* get_method() {
    static const BIO_METHOD* const method = [] {
      BIO_METHOD* const created = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "weft packets");
      if (!created) throw_allocation_failure();
      BIO_meth_set_read_ex(created, read);
      BIO_meth_set_write_ex(created, write);
      BIO_meth_set_ctrl(created, [](BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
        return command == BIO_CTRL_FLUSH ? 1L : 0L;
      });
      return created;
    }();
    return method;
  }

  static int read(BIO* bio, char* data, std::size_t capacity, std::size_t* size) noexcept {
    const_segment& input = static_cast<session*>(BIO_get_data(bio))->input_;
    BIO_clear_retry_flags(bio);
    *size = std::min(capacity, input.size());
    if (*size == 0) {
      BIO_set_retry_read(bio);
      return 0;
    }
    std::memcpy(data, input.data(), *size);
    input = input.subspan(*size);
    return 1;
  }

  static int write(BIO* bio, const char* data, std::size_t size, std::size_t* written_size) noexcept {
    session& self = *static_cast<session*>(BIO_get_data(bio));
    BIO_clear_retry_flags(bio);
    if (self.output_.data()) {
      if (size > self.output_.size()) return 0;
      std::memcpy(self.output_.data(), data, size);
      self.output_ = self.output_.subspan(size);
    } else {
      try {
        self.handshake_output_.append(data, size);
      } catch (const std::bad_alloc&) {
        return 0;
      }
    }
    *written_size = size;
    return 1;
  }
};

session::session(std::shared_ptr<const context> configuration, side local_side, const std::string& server_name)
    : context_(std::move(configuration)),
      handle_(SSL_new(context_->native_handle()), SSL_free),
      server_name_(server_name) {
  BIO* const bio = handle_ ? BIO_new(transport::get_method()) : nullptr;
  if (!bio) throw_allocation_failure();
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(handle_.get(), bio, bio);
  local_side == side::client ? SSL_set_connect_state(handle_.get()) : SSL_set_accept_state(handle_.get());
  if (local_side == side::server || !context_->has_certificates()) return;
  X509_VERIFY_PARAM* const checks = SSL_get0_param(handle_.get());
  X509_VERIFY_PARAM_set_hostflags(checks, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
  // An empty name would disable the check.
  if (server_name.empty() || (X509_VERIFY_PARAM_set1_ip_asc(checks, server_name.c_str()) != 1 &&
                              X509_VERIFY_PARAM_set1_host(checks, server_name.data(), server_name.size()) != 1)) {
    ERR_clear_error();
    throw failure(status::invalid_argument, format_text("server name {} is invalid", quoted(server_name)));
  }
}

session::~session() = default;

void session::advance_handshake(const_segment input) {
  ERR_clear_error();
  input_ = input;
  const int result = SSL_do_handshake(handle_.get());
  const std::size_t unread_size = std::exchange(input_, {}).size();
  if (result != 1) {
    if (SSL_get_error(handle_.get(), result) == SSL_ERROR_WANT_READ) return;
    throw failure(status::authentication_failed, describe_failure());
  }
  if (unread_size > 0)
    throw failure(status::authentication_failed, format_text("{} bytes follow the TLS handshake", unread_size));
  // With a key, OpenSSL would let a server ignore it and present any certificate.
  const bool is_authenticated = context_->has_certificates() ? SSL_get0_peer_certificate(handle_.get()) &&
                                                                   SSL_get_verify_result(handle_.get()) == X509_V_OK
                                                             : SSL_session_reused(handle_.get()) == 1;
  if (!is_authenticated) throw failure(status::authentication_failed, "the peer has presented no credentials");
  is_established_ = true;
}

std::string session::describe_failure() const {
  const int reason = ERR_GET_REASON(ERR_peek_error());
  const std::string text = take_openssl_error();
  const bool is_server = SSL_is_server(handle_.get()) == 1;
  const char* const peer = is_server ? "client" : "server";
  const char* const self = is_server ? "server" : "client";
  const int alert = reason - SSL_AD_REASON_OFFSET;
  if (!context_->has_certificates()) {
    // Which of the two alerts a server sends depends on its version of OpenSSL.
    if (reason == SSL_R_BINDER_DOES_NOT_VERIFY || alert == SSL_AD_ILLEGAL_PARAMETER || alert == SSL_AD_DECRYPT_ERROR)
      return "wrong pre-shared key: the client's and the server's differ";
  } else if (const long error = SSL_get_verify_result(handle_.get()); error != X509_V_OK) {
    return describe_certificate_error(error, peer, server_name_);
  } else if (alert == SSL_AD_CERTIFICATE_EXPIRED) {
    return format_text("the {} reports that the {}'s certificate, or one in its chain, has expired", peer, self);
  } else if (alert == SSL_AD_UNKNOWN_CA || alert == SSL_AD_DECRYPT_ERROR) {
    return format_text("the {} reports that the {}'s certificate is untrusted: it does not chain to the {}'s ca_file",
                       peer, self, peer);
  } else if (alert == SSL_AD_BAD_CERTIFICATE || alert == SSL_AD_UNSUPPORTED_CERTIFICATE) {
    return format_text("the {} rejects the {}'s certificate, for its name, its start date or its purpose ({})", peer,
                       self, text);
  }
  return (is_established_ ? "a TLS record was changed, replayed or reordered: " : "the TLS handshake failed: ") + text;
}

std::size_t session::encrypt(const_segment head, const_segment payload, segment records) {
  if (record_count_ >= records_per_key) {
    if (SSL_key_update(handle_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) != 1) throw std::bad_alloc();
    record_count_ = 0;
  }
  std::array<std::byte, max_record_size> first_record;
  const std::size_t copied_size = std::min(head.size(), max_record_size - sizeof(size_prefix));
  byte_writer out(first_record.data());
  out(static_cast<size_prefix>(head.size() + payload.size()));
  out.append(head.first(copied_size));
  output_ = records;
  for (const const_segment part : {const_segment(out.get_written()), head.subspan(copied_size), payload})
    write_records(part);
  return records.size() - std::exchange(output_, {}).size();
}

void session::write_records(const_segment plaintext) {
  if (plaintext.empty()) return;
  record_count_ += (plaintext.size() + max_record_size - 1) / max_record_size;
  if (std::size_t size = 0; SSL_write_ex(handle_.get(), plaintext.data(), plaintext.size(), &size) == 1) return;
  output_ = {};
  ERR_clear_error();
  throw std::bad_alloc();
}

// OpenSSL copies each record before it returns the plaintext, which is shorter, so no unread byte is overwritten.
std::size_t session::decrypt(segment records) {
  input_ = records;
  std::array<std::byte, sizeof(size_prefix)> prefix{};
  read_plaintext(prefix);
  size_prefix size = 0;
  byte_reader{prefix}(size);
  if (size <= records.size()) read_plaintext(records.first(size));
  if (size > records.size() || !input_.empty() || SSL_pending(handle_.get()) > 0) {
    throw failure(
        status::authentication_failed,
        format_text("TLS records of {} bytes do not hold exactly their packet of {} bytes", records.size(), size));
  }
  return size;
}

void session::read_plaintext(segment plaintext) {
  for (std::size_t size = 0; !plaintext.empty(); plaintext = plaintext.subspan(size)) {
    if (SSL_read_ex(handle_.get(), plaintext.data(), plaintext.size(), &size) == 1) continue;
    throw failure(status::authentication_failed,
                  SSL_want_read(handle_.get()) ? "a packet's TLS records are truncated" : describe_failure());
  }
}

std::string session::get_peer_identity() const {
  const X509* const certificate = context_->has_certificates() ? SSL_get0_peer_certificate(handle_.get()) : nullptr;
  if (!certificate) return {};
  const openssl_ptr<GENERAL_NAMES, GENERAL_NAMES_free> names(
      static_cast<GENERAL_NAMES*>(X509_get_ext_d2i(certificate, NID_subject_alt_name, nullptr, nullptr)));
  for (int index = 0; index < sk_GENERAL_NAME_num(names.get()); ++index) {
    if (auto name = format_alternative_name(*sk_GENERAL_NAME_value(names.get(), index))) return std::move(*name);
  }
  const openssl_ptr<BIO, BIO_free> out(BIO_new(BIO_s_mem()));
  if (!out || X509_NAME_print_ex(out.get(), X509_get_subject_name(certificate), 0, XN_FLAG_RFC2253) < 0)
    throw std::bad_alloc();
  char* text = nullptr;
  const long size = BIO_get_mem_data(out.get(), &text);
  return {text, text + size};
}

std::uint64_t session::export_secret(std::string_view label, std::uint32_t index, std::string_view binding) const {
  std::vector<unsigned char> exporter_context(sizeof index + binding.size());
  copy_little_endian(exporter_context.data(), &index, sizeof index);
  std::ranges::copy(binding, exporter_context.begin() + sizeof index);
  std::array<unsigned char, sizeof(std::uint64_t)> material{};
  if (SSL_export_keying_material(handle_.get(), material.data(), material.size(), label.data(), label.size(),
                                 exporter_context.data(), exporter_context.size(), 1) != 1)
    throw_allocation_failure();
  std::uint64_t secret = 0;
  copy_little_endian(&secret, material.data(), sizeof secret);
  return secret;
}

}  // namespace weft::detail::tls
