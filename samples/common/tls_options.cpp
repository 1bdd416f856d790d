#include "common/tls_options.hpp"

#include <filesystem>
#include <string>

namespace sample {

void add_tls_options(command& command_line, weft::tls_options& options) {
  command group = command_line.add_group("TLS");
  const auto add_file = [&](const std::string& names, std::filesystem::path& path, const std::string& help) {
    // An empty argument, as from an unset shell variable, would otherwise mean no credentials.
    const option_callback<std::string> set_path = [&path, names](const std::string& argument) {
      if (argument.empty()) throw usage_error(names + ": the file name is empty");
      path = argument;
    };
    group.add_option(names, set_path, help).set_type_name("FILE");
  };
  add_file("--psk-file,--pre-shared-key-file", options.pre_shared_key_file,
           "A key from `openssl rand -hex 32` (default: WEFT_PSK_FILE)");
  add_file("--certificate-file", options.certificate_file, "This side's certificate, for mutual TLS");
  add_file("--private-key-file", options.private_key_file, "That certificate's private key");
  add_file("--ca-file", options.ca_file, "The root certificates that a peer's must chain to");
  group.add_option("--server-name", &options.server_name, "The name in the server's certificate (default: its host)");
  group.add_flag(
      "--no-encrypt-data", [&options] { options.encrypt_data = false; },
      "Only authenticate, if the peer has this option too");
}

}  // namespace sample
