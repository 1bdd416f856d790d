#include "tls/context.hpp"

#include <weft/detail/core/status.hpp>

#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/pem.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/format.hpp"
#include "base/text.hpp"

namespace weft::detail::tls {
namespace {

constexpr std::size_t min_key_size = 32;
constexpr std::size_t max_key_size = 256;
constexpr std::string_view key_identity = "weft";
// Both have the hash of the pre-shared key's session, whose suite is the first.
constexpr const char* cipher_suites = "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256";
constexpr std::array<unsigned char, 2> key_cipher_suite{0x13, 0x01};
constexpr std::string_view tag_key_label = "weft request tag";
// A listener computes an HMAC for each, for every request.
constexpr std::size_t max_tag_root_count = 8;

using certificate_ptr = openssl_ptr<X509, X509_free>;

// Otherwise OpenSSL would prompt on the terminal.
int refuse_passphrase(char* /*buffer*/, int /*size*/, int /*is_writing*/, void* /*argument*/) { return -1; }

openssl_ptr<BIO, BIO_free> open_text(const std::string& text) {
  return openssl_ptr<BIO, BIO_free>(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

void check_file(bool is_valid, const char* option, const std::filesystem::path& path, const std::string& problem) {
  if (is_valid) return;
  throw failure(status::invalid_argument,
                format_text("{} {} {} ({})", option, path.native(), problem, take_openssl_error()));
}

std::vector<certificate_ptr> parse_certificates(const char* option, const std::filesystem::path& path,
                                                const std::string& text) {
  std::vector<certificate_ptr> certificates;
  const auto in = open_text(text);
  while (certificate_ptr next{in ? PEM_read_bio_X509(in.get(), nullptr, refuse_passphrase, nullptr) : nullptr})
    certificates.push_back(std::move(next));
  check_file(!certificates.empty() && ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE, option, path,
             "does not consist of PEM certificates");
  ERR_clear_error();
  return certificates;
}

std::string derive_root_tag_key(const X509& root) {
  const ASN1_BIT_STRING* const public_key = X509_get0_pubkey_bitstr(&root);
  return compute_hmac({reinterpret_cast<const char*>(ASN1_STRING_get0_data(public_key)),
                       static_cast<std::size_t>(ASN1_STRING_length(public_key))},
                      tag_key_label);
}

std::time_t to_unix_time(const ASN1_TIME* time) noexcept {
  std::tm fields{};
  return ASN1_TIME_to_tm(time, &fields) == 1 ? ::timegm(&fields) : 0;
}

}  // namespace

std::string compute_hmac(std::string_view key, std::string_view message) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  if (!HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
            reinterpret_cast<const unsigned char*>(message.data()), message.size(), digest.data(), &size)) {
    ERR_clear_error();
    return {};
  }
  return {reinterpret_cast<const char*>(digest.data()), size};
}

std::string take_openssl_error() {
  const char* const reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason ? reason : "OpenSSL gives no reason";
}

context::context(const tls_options& options, const credential_texts& texts) {
  ERR_clear_error();
  handle_.reset(SSL_CTX_new(TLS_method()));
  SSL_CTX* const native = handle_.get();
  if (!native || SSL_CTX_set_min_proto_version(native, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(native, cipher_suites) != 1 || SSL_CTX_set_app_data(native, this) != 1)
    throw failure(status::not_supported, "cannot set up TLS 1.3: " + take_openssl_error());
  // Without resumption, every connection verifies the current credentials.
  SSL_CTX_set_num_tickets(native, 0);
  SSL_CTX_set_session_cache_mode(native, SSL_SESS_CACHE_OFF);
  // A system's openssl.cnf may set these. A key exchange gives forward secrecy.
  SSL_CTX_clear_options(native, SSL_OP_ENABLE_MIDDLEBOX_COMPAT | SSL_OP_ALLOW_NO_DHE_KEX);
  SSL_CTX_set_block_padding(native, 1);
  SSL_CTX_set_mode(native, SSL_MODE_RELEASE_BUFFERS);
  options.pre_shared_key_file.empty() ? use_certificates(options, texts) : use_key(options, texts.pre_shared_key);
}

void context::use_key(const tls_options& options, const std::string& digits) {
  const std::string_view trimmed = trim(digits);
  key_ = from_hex(trimmed).value_or("");
  if (key_.size() < min_key_size || key_.size() > max_key_size) {
    const char* const problem = trimmed.size() < 2 * min_key_size   ? "is too short"
                                : trimmed.size() > 2 * max_key_size ? "is too long"
                                                                    : "is not hexadecimal";
    throw failure(
        status::invalid_argument,
        format_text("the key in pre_shared_key_file {} {}: it has {} characters, and needs {} to {} "
                    "hexadecimal digits, as `openssl rand -hex 32` writes",
                    options.pre_shared_key_file.native(), problem, trimmed.size(), 2 * min_key_size, 2 * max_key_size));
  }
  client_tag_key_ = server_tag_keys_.emplace_back(compute_hmac(key_, tag_key_label));
  SSL_CTX_set_psk_use_session_callback(handle_.get(),
                                       [](SSL* connection, const EVP_MD* /*digest*/, const unsigned char** identity,
                                          std::size_t* identity_size, SSL_SESSION** session) {
                                         *identity = reinterpret_cast<const unsigned char*>(key_identity.data());
                                         *identity_size = key_identity.size();
                                         *session = make_key_session(connection);
                                         return *session ? 1 : 0;
                                       });
  SSL_CTX_set_psk_find_session_callback(handle_.get(), [](SSL* connection, const unsigned char* /*identity*/,
                                                          std::size_t /*identity_size*/, SSL_SESSION** session) {
    *session = make_key_session(connection);
    return *session ? 1 : 0;
  });
}

SSL_SESSION* context::make_key_session(SSL* connection) noexcept {
  const std::string& key = static_cast<const context*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(connection)))->key_;
  openssl_ptr<SSL_SESSION, SSL_SESSION_free> session(SSL_SESSION_new());
  const bool is_complete =
      session &&
      SSL_SESSION_set1_master_key(session.get(), reinterpret_cast<const unsigned char*>(key.data()), key.size()) == 1 &&
      SSL_SESSION_set_cipher(session.get(), SSL_CIPHER_find(connection, key_cipher_suite.data())) == 1 &&
      SSL_SESSION_set_protocol_version(session.get(), TLS1_3_VERSION) == 1;
  return is_complete ? session.release() : nullptr;
}

void context::use_certificates(const tls_options& options, const credential_texts& texts) {
  SSL_CTX* const native = handle_.get();
  const auto chain = parse_certificates("certificate_file", options.certificate_file, texts.certificates);
  for (const certificate_ptr& certificate : chain) {
    const long result = certificate == chain.front() ? SSL_CTX_use_certificate(native, certificate.get())
                                                     : SSL_CTX_add1_chain_cert(native, certificate.get());
    check_file(result == 1, "certificate_file", options.certificate_file, "cannot be used");
  }
  const auto in = open_text(texts.private_key);
  const openssl_ptr<EVP_PKEY, EVP_PKEY_free> key(
      in ? PEM_read_bio_PrivateKey(in.get(), nullptr, refuse_passphrase, nullptr) : nullptr);
  check_file(key != nullptr, "private_key_file", options.private_key_file,
             "is not a PEM private key without a passphrase");
  check_file(SSL_CTX_use_PrivateKey(native, key.get()) == 1 && SSL_CTX_check_private_key(native) == 1,
             "private_key_file", options.private_key_file,
             "does not match certificate_file " + options.certificate_file.native());
  for (const certificate_ptr& root : parse_certificates("ca_file", options.ca_file, texts.authorities)) {
    check_file(X509_STORE_add_cert(SSL_CTX_get_cert_store(native), root.get()) == 1, "ca_file", options.ca_file,
               "cannot be used");
    if (server_tag_keys_.size() < max_tag_root_count) server_tag_keys_.push_back(derive_root_tag_key(*root));
  }
  derive_client_tag_key();
  SSL_CTX_set_verify(native, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  // The peer has the root already.
  SSL_CTX_set_mode(native, SSL_MODE_NO_AUTO_CHAIN);
}

void context::derive_client_tag_key() {
  SSL_CTX* const native = handle_.get();
  STACK_OF(X509)* intermediates = nullptr;
  SSL_CTX_get0_chain_certs(native, &intermediates);
  const openssl_ptr<X509_STORE_CTX, X509_STORE_CTX_free> verifier(X509_STORE_CTX_new());
  if (!verifier || X509_STORE_CTX_init(verifier.get(), SSL_CTX_get_cert_store(native), SSL_CTX_get0_certificate(native),
                                       intermediates) != 1)
    return ERR_clear_error();
  X509_STORE_CTX_set_flags(verifier.get(), X509_V_FLAG_NO_CHECK_TIME);
  if (X509_verify_cert(verifier.get()) != 1) return ERR_clear_error();
  const STACK_OF(X509)* const chain = X509_STORE_CTX_get0_chain(verifier.get());
  for (int index = 0; index < sk_X509_num(chain); ++index) {
    not_before_ = std::max(not_before_, to_unix_time(X509_get0_notBefore(sk_X509_value(chain, index))));
    not_after_ = std::min(not_after_, to_unix_time(X509_get0_notAfter(sk_X509_value(chain, index))));
  }
  client_tag_key_ = derive_root_tag_key(*sk_X509_value(chain, sk_X509_num(chain) - 1));
}

}  // namespace weft::detail::tls
