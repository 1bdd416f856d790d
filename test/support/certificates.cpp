#include "support/certificates.hpp"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <filesystem>
#include <stdexcept>

namespace weft::test {
namespace {

void check_openssl(bool has_succeeded) {
  if (!has_succeeded) throw std::runtime_error("OpenSSL cannot create a test certificate");
}

std::string to_pem(auto write) {
  const std::unique_ptr<BIO, decltype(&BIO_free)> out(BIO_new(BIO_s_mem()), BIO_free);
  check_openssl(out && write(out.get()) == 1);
  char* text = nullptr;
  const long size = BIO_get_mem_data(out.get(), &text);
  return {text, text + size};
}

}  // namespace

std::string write_private_file(const temporary_directory& directory, const std::string& name,
                               std::string_view contents) {
  std::string path = directory.write(name, contents);
  std::filesystem::permissions(path, std::filesystem::perms::owner_read | std::filesystem::perms::owner_write);
  return path;
}

struct certificate_authority::identity {
  /// Self-signed if `issuer` is null.
  identity(const identity* issuer, const std::string& common_name, int extension_id, const std::string& extension_text,
           std::chrono::seconds validity) {
    if (!issuer) issuer = this;
    X509* const native = certificate.get();
    const std::unique_ptr<X509_NAME, decltype(&X509_NAME_free)> subject(X509_NAME_new(), X509_NAME_free);
    const auto* const name = reinterpret_cast<const unsigned char*>(common_name.c_str());
    check_openssl(key && native && X509_set_version(native, X509_VERSION_3) && X509_set_pubkey(native, key.get()) &&
                  X509_NAME_add_entry_by_txt(subject.get(), "CN", MBSTRING_ASC, name, -1, -1, 0) &&
                  X509_set_subject_name(native, subject.get()) &&
                  X509_set_issuer_name(native, X509_get_subject_name(issuer->certificate.get())) &&
                  X509_gmtime_adj(X509_getm_notBefore(native), -100'000) &&
                  X509_gmtime_adj(X509_getm_notAfter(native), validity.count()));
    if (!extension_text.empty()) {
      const std::unique_ptr<X509_EXTENSION, decltype(&X509_EXTENSION_free)> extension(
          X509V3_EXT_conf_nid(nullptr, nullptr, extension_id, extension_text.c_str()), X509_EXTENSION_free);
      check_openssl(extension && X509_add_ext(native, extension.get(), -1));
    }
    check_openssl(X509_sign(native, issuer->key.get(), EVP_sha256()) > 0);
  }

  [[nodiscard]] std::string get_certificate_pem() const {
    return to_pem([&](BIO* out) { return PEM_write_bio_X509(out, certificate.get()); });
  }

  std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key{EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"),
                                                          EVP_PKEY_free};
  std::unique_ptr<X509, decltype(&X509_free)> certificate{X509_new(), X509_free};
};

// The directory's name makes the subject unique.
certificate_authority::certificate_authority()
    : root_(std::make_unique<identity>(nullptr, std::filesystem::path(directory_.path("")).parent_path().filename(),
                                       NID_basic_constraints, "critical,CA:TRUE", std::chrono::days(2))) {
  directory_.write("ca.pem", root_->get_certificate_pem());
}

certificate_authority::~certificate_authority() = default;

certificate_files certificate_authority::issue(const std::string& common_name, const std::string& alternative_names,
                                               std::chrono::hours validity) const {
  const identity issued(root_.get(), common_name, NID_subject_alt_name, alternative_names, validity);
  const std::string key = to_pem(
      [&](BIO* out) { return PEM_write_bio_PrivateKey(out, issued.key.get(), nullptr, nullptr, 0, nullptr, nullptr); });
  return {directory_.write(common_name + ".pem", issued.get_certificate_pem()),
          write_private_file(directory_, common_name + ".key", key), directory_.path("ca.pem")};
}

}  // namespace weft::test
