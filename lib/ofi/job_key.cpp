#include "ofi/job_key.hpp"

#include <unistd.h>

#include <cstdlib>

#include "base/format.hpp"
#include "base/text.hpp"
#include "ofi/handle.hpp"
#include "ofi/library.hpp"

namespace weft::detail::ofi {
namespace {

constexpr std::size_t uuid_size = 16;

std::string normalize_hex_digits(std::string_view text) { return to_lower_case(join(split(text, "-:{} \t\r\n"), "")); }

// The key that opx uses if `job_key` is empty, as in `fi_opx_domain`.
std::string get_opx_key(const char* value) {
  constexpr const char* default_key = "00112233445566778899aabbccddeeff";
  for (const char* launcher_variable : {"SLURM_JOB_ID", "I_MPI_HYDRA_UUID"}) {
    if (!value && is_libfabric_at_least(1, 18)) value = std::getenv(launcher_variable);
  }
  const std::string key = to_lower_case(value ? value : default_key);
  return key.size() <= 2 * uuid_size && key.find_first_not_of("0123456789abcdef") == std::string::npos ? key
                                                                                                       : default_key;
}

// A fixed algorithm, because all hosts must compute the same value.
std::uint32_t hash_fnv1a(std::string_view text) {
  std::uint32_t hash = 2'166'136'261;
  for (const char character : text) hash = (hash ^ static_cast<unsigned char>(character)) * 16'777'619;
  return hash;
}

}  // namespace

job_key::job_key(const std::string& text, const std::string& provider) {
  const auto [format, variable] = get_rdm_traits(provider).job_key;
  const auto make_error = [](const std::string& reason) {
    return failure(status::invalid_argument, "job_key " + reason);
  };
  std::string digits = normalize_hex_digits(text);
  const char* const environment_value = variable ? std::getenv(variable) : nullptr;
  if (!digits.empty()) {
    const auto bytes = from_hex(digits);
    if (format == job_key_format::none)
      throw make_error("is only for the providers psm3, opx and cxi, and one must be named");
    if (!bytes) throw make_error("must be pairs of hexadecimal digits");
    if (variable && bytes->size() != uuid_size)
      throw make_error(format_text("must be a UUID of 32 digits for provider {}, but has {}", provider, digits.size()));
    // The provider would silently prefer the environment variable.
    if (environment_value && normalize_hex_digits(environment_value) != digits)
      throw make_error(format_text("differs from the value of environment variable {}", variable));
    if (format == job_key_format::variable) {
      if (!environment_value || environment_value != digits) ::setenv(variable, digits.c_str(), 1);
    } else {
      auth_key_ = *bytes;
    }
  } else if (format == job_key_format::variable) {
    digits = get_opx_key(environment_value);
  } else if (environment_value) {
    digits = normalize_hex_digits(environment_value);
  } else if (format == job_key_format::uuid) {
    digits = std::to_string(::getuid());
  }
  if (variable) fingerprint_ = hash_fnv1a(digits);
}

void job_key::apply(fi_info& entry) const {
  if (auth_key_.empty()) return;
  replace_field(entry.domain_attr->auth_key, entry.domain_attr->auth_key_size, auth_key_.data(), auth_key_.size());
  replace_field(entry.ep_attr->auth_key, entry.ep_attr->auth_key_size, auth_key_.data(), auth_key_.size());
}

}  // namespace weft::detail::ofi
