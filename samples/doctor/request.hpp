#pragma once

#include <weft/diagnosis.hpp>

#include <rdma/fabric.h>

#include <memory>
#include <string>

#include "common/command_line.hpp"

namespace doctor {

/// The arguments of `fi_getinfo`, set by options with the same syntax as `fi_info`.
class request {
 public:
  explicit request(sample::command& command_line);
  request(const request&) = delete;
  request& operator=(const request&) = delete;
  ~request() = default;

  /// Whether any of the options was given.
  [[nodiscard]] bool has_options() const { return options_.is_present(); }
  [[nodiscard]] const std::string& get_provider() const { return provider_; }
  [[nodiscard]] const std::string& get_domain() const { return domain_; }

  [[nodiscard]] weft::diagnosis diagnose() const;

 private:
  sample::command options_;
  std::unique_ptr<fi_info, decltype(&fi_freeinfo)> hints_;
  std::string provider_;
  std::string domain_;
  std::string node_;
  std::string source_;
  std::string port_;
};

}  // namespace doctor
