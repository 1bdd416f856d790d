#include "support/provider.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string_view>
#include <system_error>

namespace weft::test {

std::string get_test_provider() {
  const char* name = std::getenv("WEFT_TEST_PROVIDER");
  return name != nullptr && *name != '\0' ? name : "tcp";
}

bool uses_verbs() { return get_test_provider() == "verbs"; }

bool uses_shared_memory() { return std::getenv("WEFT_TEST_SHARED_MEMORY") != nullptr; }

std::string get_rail_provider() {
  const char* name = std::getenv("WEFT_TEST_RDM_RAILS");
  if (name == nullptr) return {};
  return std::string_view(name).starts_with("rxm") ? get_test_provider() + ";ofi_rxm" : name;
}

bool uses_rdm_rails() { return !get_rail_provider().empty(); }

bool has_opaque_addresses() { return uses_rdm_rails() && !get_rail_provider().ends_with(";ofi_rxm"); }

bool uses_tls() { return std::getenv("WEFT_TEST_TLS") != nullptr; }

bool uses_encryption() { return uses_tls() && std::getenv("WEFT_TEST_TLS") != std::string_view("authenticate"); }

// Concurrent tests write the same contents, so they can share the file.
void export_test_key() {
  if (!uses_tls() || std::getenv("WEFT_PSK_FILE")) return;
  const std::string path = std::filesystem::temp_directory_path() / ("weft-test-key-" + std::to_string(::geteuid()));
  const std::string digits(64, '7');
  const int file = ::open(path.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (file < 0 || ::write(file, digits.data(), digits.size()) < 0)
    throw std::system_error(errno, std::generic_category(), "cannot write " + path);
  ::close(file);
  ::setenv("WEFT_PSK_FILE", path.c_str(), 1);
}

bool uses_link_transport() { return uses_shared_memory() || uses_rdm_rails(); }

bool is_zero_copy_disabled() {
  return uses_shared_memory() || uses_encryption() || get_rail_provider() == "psm3" || get_rail_provider() == "cxi" ||
         get_rail_provider() == "opx" ||
         (uses_rdm_rails() && std::getenv("WEFT_TEST_RDM_RAILS") == std::string_view("rxm-copying"));
}

std::string get_channel_provider() {
  return uses_shared_memory() ? "shm" : uses_rdm_rails() ? get_rail_provider() : get_test_provider();
}

std::string get_provider_option() { return uses_shared_memory() ? "" : get_channel_provider(); }

std::array<route, 2> get_routes() {
  if (uses_verbs()) return {{{"192.168.1.17", "192.168.1.18"}, {"192.168.2.17", "192.168.2.18"}}};
  return {{{"127.0.0.1", "127.0.0.3"}, {"127.0.0.2", "127.0.0.4"}}};
}

std::string get_server_host() { return get_routes()[0].server; }

}  // namespace weft::test
