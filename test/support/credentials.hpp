// `tls_options` for tests.

#pragma once

#include "support/certificates.hpp"
#include "support/fixture.hpp"

namespace weft::test {

class test_credentials {
 public:
  /// A pre-shared key that consists of `digit`.
  [[nodiscard]] tls_options make_key(char digit = 'a', bool encrypts_data = true) const {
    return {.pre_shared_key_file = write_private_file(key_directory, {digit}, std::string(64, digit) + '\n'),
            .encrypt_data = encrypts_data};
  }

  /// The arguments are those of `certificate_authority::issue`.
  [[nodiscard]] tls_options make_certificate(const std::string& common_name, const std::string& alternative_names,
                                             std::chrono::hours validity = 24h) const {
    return to_options(authority.issue(common_name, alternative_names, validity));
  }

  /// For `get_server_host()`, with the identity `server.test`.
  [[nodiscard]] tls_options make_server_certificate(std::chrono::hours validity = 24h) const {
    return make_certificate("server", "DNS:server.test,IP:" + get_server_host(), validity);
  }

  static tls_options to_options(const certificate_files& files) {
    return {.certificate_file = files.certificate, .private_key_file = files.private_key, .ca_file = files.ca};
  }

  temporary_directory key_directory;
  certificate_authority authority;
};

}  // namespace weft::test
