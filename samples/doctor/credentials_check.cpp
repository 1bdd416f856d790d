#include "credentials_check.hpp"

#include <weft/fabric.hpp>

#include <openssl/pem.h>
#include <openssl/x509.h>
#include <boost/asio/io_context.hpp>

#include <array>
#include <ctime>
#include <exception>
#include <memory>
#include <stdexcept>

#include "common/output.hpp"

namespace doctor {
namespace {

template <class T>
using openssl_ptr = std::unique_ptr<T, void (*)(T*)>;

std::string describe_certificate(const X509& certificate) {
  std::array<char, 256> subject{};
  X509_NAME_oneline(X509_get_subject_name(&certificate), subject.data(), subject.size());
  std::tm expiry{};
  ASN1_TIME_to_tm(X509_get0_notAfter(&certificate), &expiry);
  return sample::format_text("certificate {}, valid until {}-{:02}-{:02} {:02}:{:02} UTC", subject.data(),
                             expiry.tm_year + 1900, expiry.tm_mon + 1, expiry.tm_mday, expiry.tm_hour, expiry.tm_min);
}

void verify_certificate(const weft::tls_options& options, credentials_check& result) {
  const openssl_ptr<STACK_OF(X509)> chain(sk_X509_new_null(),
                                          [](STACK_OF(X509) * list) { sk_X509_pop_free(list, X509_free); });
  const openssl_ptr<BIO> file(BIO_new_file(options.certificate_file.c_str(), "r"), BIO_vfree);
  while (X509* const next = file ? PEM_read_bio_X509(file.get(), nullptr, nullptr, nullptr) : nullptr)
    sk_X509_push(chain.get(), next);
  X509* const certificate = sk_X509_value(chain.get(), 0);
  const openssl_ptr<X509_STORE> roots(X509_STORE_new(), X509_STORE_free);
  const openssl_ptr<X509_STORE_CTX> verifier(X509_STORE_CTX_new(), X509_STORE_CTX_free);
  if (!certificate || X509_STORE_load_file(roots.get(), options.ca_file.c_str()) != 1 ||
      X509_STORE_CTX_init(verifier.get(), roots.get(), certificate, chain.get()) != 1)
    throw std::runtime_error("certificate_file or ca_file cannot be read a second time");
  result.description = describe_certificate(*certificate);
  if (X509_verify_cert(verifier.get()) == 1) return;
  result.error = sample::format_text("a peer with ca_file {} rejects certificate_file {}: {}", options.ca_file.native(),
                                     options.certificate_file.native(),
                                     X509_verify_cert_error_string(X509_STORE_CTX_get_error(verifier.get())));
}

}  // namespace

std::optional<credentials_check> check_credentials(const weft::tls_options& options) {
  if (options == weft::tls_options{.encrypt_data = options.encrypt_data}) return std::nullopt;
  const bool has_key = !options.pre_shared_key_file.empty();
  credentials_check result{.description = has_key ? "pre-shared key " + options.pre_shared_key_file.native()
                                                  : "certificate " + options.certificate_file.native(),
                           .encrypts_data = options.encrypt_data};
  try {
    boost::asio::io_context context(1);
    const weft::fabric fabric(context.get_executor(), {.provider = "tcp", .interfaces = {"127.0.0.1"}, .tls = options});
    if (!has_key) verify_certificate(options, result);
  } catch (const std::exception& failure) {
    result.error = sample::get_error_message(failure);
  }
  return result;
}

}  // namespace doctor
