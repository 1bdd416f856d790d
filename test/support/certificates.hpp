// Keys and certificates for TLS.

#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "support/tools.hpp"

namespace weft::test {

/// Writes a file that only its owner can read, and returns its path.
std::string write_private_file(const temporary_directory& directory, const std::string& name,
                               std::string_view contents);

struct certificate_files {
  std::string certificate;
  std::string private_key;
  std::string ca;
};

/// A root certificate with a random key, and a directory for the files that it issues.
class certificate_authority {
 public:
  certificate_authority();
  certificate_authority(const certificate_authority&) = delete;
  certificate_authority& operator=(const certificate_authority&) = delete;
  ~certificate_authority();

  /// Writes or replaces the files of subject `CN=common_name`. `alternative_names` is such as `DNS:a,IP:127.0.0.1`, or
  /// empty. With a negative `validity`, the certificate has expired.
  certificate_files issue(const std::string& common_name, const std::string& alternative_names,
                          std::chrono::hours validity = std::chrono::hours(24)) const;

 private:
  struct identity;

  temporary_directory directory_;
  std::unique_ptr<identity> root_;
};

}  // namespace weft::test
