#include "common/command_line.hpp"

#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdlib>
#include <type_traits>
#include <utility>

#include "common/output.hpp"

namespace sample {

option option::require() { return option(handle_->required()); }
option option::exclude(option other) { return option(handle_->excludes(other.handle_)); }
option option::show_default() { return option(handle_->capture_default_str()); }
option option::show_default(const std::string& text) { return option(handle_->default_str(text)); }
option option::set_type_name(const std::string& name) { return option(handle_->type_name(name)); }
option option::take_one_argument() { return option(handle_->allow_extra_args(false)); }
option option::split_at_commas() { return option(handle_->delimiter(',')); }
option option::join_occurrences() { return option(handle_->join(',')); }

option option::check_range(int min, int max) { return option(handle_->check(CLI::Range(min, max))); }

option option::check_count_range(std::uint64_t min, std::uint64_t max) {
  return option(handle_->check(CLI::Range(min, max)));
}

option option::check_real_range(double min, double max) {
  const auto reject_nan = [](const std::string& text) {
    return std::isnan(std::strtod(text.c_str(), nullptr)) ? text + " is not a number" : std::string();
  };
  return option(handle_->check(CLI::Range(min, max) & CLI::Validator(reject_nan, "")));
}

option option::check_positive() { return option(handle_->check(CLI::PositiveNumber)); }
option option::check_non_negative() { return option(handle_->check(CLI::NonNegativeNumber.description(""))); }
option option::check_port_number() { return option(handle_->check(CLI::Range(0, 65535).description(""))); }

option option::parse_as_size(std::uint64_t min, std::uint64_t max) {
  const auto parse_size = [range = CLI::Range(min, max)](std::string& text) {
    // Do not parse the trailing digits of a hexadecimal number as a unit.
    char* end = nullptr;
    std::strtoull(text.c_str(), &end, 0);
    const std::string error = *end == '\0' ? "" : CLI::AsSizeValue(false)(text);
    return error.empty() ? range(text) : error;
  };
  return option(handle_->transform(CLI::Validator(parse_size, "SIZE")));
}

option option::parse_as_keyword(const std::vector<std::string>& keywords) {
  return option(handle_->transform(CLI::IsMember(keywords, CLI::ignore_case)));
}

bool option::is_present() const { return !handle_->empty(); }

option command::add_option(const std::string& names, const option_target& target, const std::string& help) {
  const auto add_target = [&]<class Target>(const Target& destination) {
    if constexpr (std::is_pointer_v<Target>) {
      return handle_->add_option(names, *destination, help);
    } else {
      return handle_->add_option_function(names, destination, help);
    }
  };
  return option(std::visit(add_target, target));
}

option command::add_flag(const std::string& names, bool* target, const std::string& help) {
  return option(handle_->add_flag(names, *target, help));
}

option command::add_flag(const std::string& names, std::function<void()> callback, const std::string& help) {
  return option(handle_->add_flag_callback(names, std::move(callback), help));
}

command command::add_group(const std::string& name, const std::string& description) {
  return command(handle_->add_option_group(name, description));
}

command command::add_subcommand(const std::string& name, const std::string& description) {
  return command(handle_->add_subcommand(name, description));
}

void command::require_option() { handle_->require_option(); }
void command::require_subcommand() { handle_->require_subcommand(1)->fallthrough(); }

void command::on_arguments_parsed(std::function<void()> callback) {
  handle_->parse_complete_callback(std::move(callback));
}

void command::on_parsed(std::function<void()> callback) { handle_->callback(std::move(callback)); }

bool command::is_present() const { return handle_->count_all() > 0; }

command_line::command_line(const std::string& program_name, const std::string& description)
    : command_line(std::make_shared<CLI::App>(description, program_name)) {}

command_line::command_line(std::shared_ptr<CLI::App> app) : command(app.get()), app_(std::move(app)) {}

void command_line::add_version_flag() { app_->set_version_flag("--version", WEFT_SAMPLE_VERSION); }
void command_line::ignore_subcommand_case() { app_->ignore_case(); }
void command_line::set_footer(const std::string& text) { app_->footer(text); }

bool command_line::parse(int argc, char** argv) try {
  app_->parse(argc, argv);
  return true;
} catch (const CLI::Success& request) {
  app_->exit(request);
  return false;
} catch (const CLI::ParseError& error) {
  throw usage_error(error.what());
}

int command_line::parse_and_run(int argc, char** argv, const std::function<int()>& body) try {
  return parse(argc, argv) ? body() : 0;
} catch (const usage_error& error) {
  print_line(stderr, "{}: {} (see --help)", app_->get_name(), error.what());
  return 2;
} catch (const std::exception& error) {
  print_line(stderr, "{}: {}", app_->get_name(), get_error_message(error));
  return 1;
}

}  // namespace sample
