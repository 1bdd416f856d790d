// Reads the recordings in test/formats/version*. Header-only, because the feature tests use them too.

#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>

namespace weft::formats {

/// The path of file `name` among the recordings of a format's major `version`.
inline std::filesystem::path get_recording_path(int version, const std::string& name) {
  return WEFT_SOURCE_DIRECTORY "/test/formats/version" + std::to_string(version) + "/" + name;
}

inline std::string read_file(const std::filesystem::path& file) {
  const std::ifstream in(file, std::ios::binary);
  if (!in) throw std::runtime_error("cannot read " + file.string());
  return (std::ostringstream() << in.rdbuf()).str();
}

/// Decodes 01ff (hex), 78*448 (a repeated byte) or "text".
inline std::string parse_token(const std::string& token) {
  if (token.starts_with('"')) return token.substr(1, token.size() - 2);
  const auto parse_byte = [&](std::size_t offset) {
    return static_cast<char>(std::stoi(token.substr(offset, 2), nullptr, 16));
  };
  std::string bytes;
  if (token.find('*') == 2) return bytes.assign(std::stoul(token.substr(3)), parse_byte(0));
  for (std::size_t offset = 0; offset < token.size(); offset += 2) bytes += parse_byte(offset);
  return bytes;
}

/// Reads named byte strings. Each line of the file has a name, followed by tokens for `parse_token`.
inline std::map<std::string, std::string> read_recording(int version, const std::string& file_name) {
  std::map<std::string, std::string> recorded;
  std::istringstream lines(read_file(get_recording_path(version, file_name)));
  for (std::string line; std::getline(lines, line);) {
    std::istringstream tokens(line);
    std::string name;
    if (!(tokens >> name) || name == "#") continue;
    for (std::string token; tokens >> token;) recorded[name] += parse_token(token);
  }
  return recorded;
}

}  // namespace weft::formats
