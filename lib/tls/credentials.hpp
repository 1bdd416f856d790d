#pragma once

#include <weft/fabric_options.hpp>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace weft::detail::tls {

class context;

/// The contents of the files of `tls_options`. Those that are not named are empty.
struct credential_texts {
  std::string pre_shared_key;
  std::string certificates;
  std::string private_key;
  std::string authorities;

  friend bool operator==(const credential_texts&, const credential_texts&) = default;
};

/// A fabric's key or certificates, which follow their files.
class credentials {
 public:
  /// Returns null if there are none. Sets `options.pre_shared_key_file` to `default_key_file` if no file is named, and
  /// makes the paths absolute. Throws `failure`, which names the file.
  static std::unique_ptr<credentials> load(tls_options& options, std::string_view default_key_file);

  explicit credentials(tls_options options);

  /// Reads the files again. If they are not valid, as in the middle of a renewal, the previous ones stay in use, and
  /// this returns a warning unless it is the same as the last.
  std::optional<std::string> reload();

  [[nodiscard]] bool has_certificates() const noexcept { return options_.pre_shared_key_file.empty(); }
  [[nodiscard]] const std::shared_ptr<const context>& get_context() const noexcept { return context_; }

 private:
  [[nodiscard]] credential_texts read_files() const;

  tls_options options_;
  credential_texts texts_;
  std::shared_ptr<const context> context_;
  std::string last_error_text_;
};

}  // namespace weft::detail::tls
