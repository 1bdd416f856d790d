// Command-line parsing. CLI11 is slow to compile, so only command_line.cpp includes it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
class Option;
}  // namespace CLI

namespace sample {

/// An invalid command line. The exit status is 2.
struct usage_error : std::runtime_error {
  using runtime_error::runtime_error;
};

template <class Value>
using option_callback = std::function<void(const Value&)>;

/// The variable or callback that receives the value of an option.
using option_target = std::variant<std::string*, unsigned*, std::uint64_t*, double*, std::optional<std::string>*,
                                   std::optional<std::uint16_t>*, std::optional<std::uint64_t>*,
                                   std::vector<std::string>*, std::vector<std::uint64_t>*, option_callback<std::string>,
                                   option_callback<unsigned>, option_callback<double>>;

/// A handle to an option, flag or positional argument. The setters return the handle, for chaining.
class option {
 public:
  explicit option(CLI::Option* handle) : handle_(handle) {}

  option require();
  option exclude(option other);

  /// Shows the current value of the target as the default in --help.
  option show_default();
  option show_default(const std::string& text);
  option set_type_name(const std::string& name);

  /// For a vector: each occurrence takes one argument, so that positional arguments may follow.
  option take_one_argument();
  option split_at_commas();
  /// For a string: the option may be repeated, and its arguments are joined with commas.
  option join_occurrences();

  option check_range(int min, int max);
  option check_count_range(std::uint64_t min, std::uint64_t max);
  /// Rejects "nan" too.
  option check_real_range(double min, double max);
  option check_positive();
  option check_non_negative();
  option check_port_number();

  /// Accepts a byte count, with an optional unit such as k, MB or MiB. Units are powers of 1024.
  option parse_as_size(std::uint64_t min, std::uint64_t max = std::numeric_limits<std::uint64_t>::max());
  /// Accepts one of `keywords` in any letter case, and stores it as `keywords` spells it.
  option parse_as_keyword(const std::vector<std::string>& keywords);

  /// Whether the parsed command line contains the option.
  [[nodiscard]] bool is_present() const;

 private:
  CLI::Option* handle_;
};

/// A handle to a program's options, a subcommand, or a group of options in --help.
class command {
 public:
  explicit command(CLI::App* handle) : handle_(handle) {}

  /// `names` is such as "-p,--port", or "HOST" for a positional argument.
  option add_option(const std::string& names, const option_target& target, const std::string& help = "");
  option add_flag(const std::string& names, bool* target, const std::string& help);
  option add_flag(const std::string& names, std::function<void()> callback, const std::string& help);

  command add_group(const std::string& name, const std::string& description = "");
  command add_subcommand(const std::string& name, const std::string& description);

  /// Requires at least one option of this group.
  void require_option();
  /// Requires exactly one subcommand. This command's options may follow it.
  void require_subcommand();

  /// Runs `callback` as soon as this subcommand's arguments are parsed. It may throw `usage_error`.
  void on_arguments_parsed(std::function<void()> callback);
  /// Runs `callback` after the whole command line is parsed, if it has this command. It may throw `usage_error`.
  void on_parsed(std::function<void()> callback);

  /// Whether the parsed command line contains this subcommand, or an option of this group.
  [[nodiscard]] bool is_present() const;

 private:
  CLI::App* handle_;
};

/// The top-level command of a program. It owns everything that the handles refer to.
class command_line : public command {
 public:
  command_line(const std::string& program_name, const std::string& description);

  void add_version_flag();
  void ignore_subcommand_case();
  void set_footer(const std::string& text);

  /// Returns false if it has printed --help or --version. Throws `usage_error`.
  [[nodiscard]] bool parse(int argc, char** argv);

  /// Calls `parse`, and returns the exit status of `body`. On an exception, prints one line to stderr and returns 1,
  /// or 2 for a `usage_error`.
  int parse_and_run(int argc, char** argv, const std::function<int()>& body);

 private:
  explicit command_line(std::shared_ptr<CLI::App> app);

  std::shared_ptr<CLI::App> app_;
};

}  // namespace sample
