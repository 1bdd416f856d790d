#include "tls/credentials.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "base/descriptor.hpp"
#include "base/format.hpp"
#include "base/text.hpp"
#include "tls/context.hpp"

namespace weft::detail::tls {
namespace {

constexpr off_t max_file_size = off_t{4} << 20U;

enum class file_secrecy { is_public, is_secret };

// A file of root's may also be readable by its group, which is how a secret is given to an unprivileged service.
bool is_private(const struct stat& attributes) noexcept {
  const mode_t allowed = attributes.st_uid == 0 && ::geteuid() != 0 ? S_IRGRP : 0;
  return (attributes.st_mode & (S_IRWXG | S_IRWXO) & ~allowed) == 0;
}

std::string read_credential_file(const char* option, const std::filesystem::path& path, file_secrecy secrecy) {
  if (path.empty()) return {};
  const std::string name = format_text("{} {}", option, path.native());
  const std::string context = "cannot read " + name;
  const descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat attributes{};
  if (!file || ::fstat(file.get(), &attributes) != 0) throw make_system_failure(context.c_str());
  if (!S_ISREG(attributes.st_mode) || attributes.st_size > max_file_size) {
    throw failure(status::invalid_argument,
                  format_text("{} is not a regular file of at most {}", name, format_byte_count(max_file_size)));
  }
  if (secrecy == file_secrecy::is_secret && !is_private(attributes)) {
    throw failure(status::access_denied,
                  format_text("{} has mode {:04o}, so other users have access; run chmod 600 on it", name,
                              attributes.st_mode & ALLPERMS));
  }
  std::string text(static_cast<std::size_t>(attributes.st_size), '\0');
  const ssize_t size = ::read(file.get(), text.data(), text.size());
  if (size < 0) throw make_system_failure(context.c_str());
  text.resize(static_cast<std::size_t>(size));
  return text;
}

}  // namespace

std::unique_ptr<credentials> credentials::load(tls_options& options, std::string_view default_key_file) {
  const auto require = [](bool condition, const char* rule) {
    if (!condition) throw failure(status::invalid_argument, std::string("tls_options: ") + rule);
  };
  if (options.certificate_file.empty() && options.private_key_file.empty() && options.ca_file.empty()) {
    if (options.pre_shared_key_file.empty()) options.pre_shared_key_file = default_key_file;
    require(options.server_name.empty(), "server_name needs certificate_file, private_key_file and ca_file");
    if (options.pre_shared_key_file.empty()) return nullptr;
  } else {
    require(options.pre_shared_key_file.empty(), "pre_shared_key_file cannot be combined with certificates");
    require(!options.certificate_file.empty(), "certificate_file is empty, but mutual TLS needs all three files");
    require(!options.private_key_file.empty(), "private_key_file is empty, but mutual TLS needs all three files");
    require(!options.ca_file.empty(), "ca_file is empty, but mutual TLS needs all three files");
  }
  // The working directory may change before the files are read again.
  for (auto* path :
       {&options.pre_shared_key_file, &options.certificate_file, &options.private_key_file, &options.ca_file}) {
    std::error_code error;
    if (auto absolute = std::filesystem::absolute(*path, error); !error && !path->empty()) *path = std::move(absolute);
  }
  return std::make_unique<credentials>(options);
}

credentials::credentials(tls_options options)
    : options_(std::move(options)), texts_(read_files()), context_(std::make_shared<context>(options_, texts_)) {}

credential_texts credentials::read_files() const {
  return {read_credential_file("pre_shared_key_file", options_.pre_shared_key_file, file_secrecy::is_secret),
          read_credential_file("certificate_file", options_.certificate_file, file_secrecy::is_public),
          read_credential_file("private_key_file", options_.private_key_file, file_secrecy::is_secret),
          read_credential_file("ca_file", options_.ca_file, file_secrecy::is_public)};
}

// Compares the contents, since a file can change twice within the resolution of its timestamps.
std::optional<std::string> credentials::reload() {
  try {
    if (credential_texts texts = read_files(); texts != texts_) {
      context_ = std::make_shared<context>(options_, texts);
      texts_ = std::move(texts);
    }
    last_error_text_.clear();
  } catch (const failure& cause) {
    if (std::exchange(last_error_text_, cause.what()) != cause.what())
      return "the previous credentials stay in use: " + last_error_text_;
  }
  return std::nullopt;
}

}  // namespace weft::detail::tls
