#pragma once

#include <weft/detail/core/location.hpp>
#include <weft/detail/core/status.hpp>

#include <filesystem>
#include <optional>
#include <vector>

namespace weft::detail {

/// Both throw `failure`.
std::vector<location> read_contacts(const std::filesystem::path& file);
void write_contacts(const std::filesystem::path& file, const std::vector<location>& addresses);

/// Returns `std::nullopt` while `file` is missing or empty.
std::optional<status> probe_contact_file(const std::filesystem::path& file);

}  // namespace weft::detail
