#include "harness/scenario.hpp"

#include <format>
#include <stdexcept>
#include <utility>

#include "support/process.hpp"

namespace bench {
namespace {

std::map<std::string, scenario>& get_registry() {
  static std::map<std::string, scenario> scenarios;
  return scenarios;
}

}  // namespace

std::string check_program_installed(const std::string& name) {
  const bool is_installed = weft::test::process({"sh", "-c", "command -v " + name}).wait().status == 0;
  return is_installed ? "" : "needs " + name + ", which is not installed";
}

target at_most(double limit) {
  return {std::format("at most {}", limit), [limit](double value) { return value <= limit; }};
}

target at_least(double limit) {
  return {std::format("at least {}", limit), [limit](double value) { return value >= limit; }};
}

target under(double limit) {
  return {std::format("under {}", limit), [limit](double value) { return value < limit; }};
}

target unenforced(target bound) {
  bound.enforced = false;
  return bound;
}

registration::registration(scenario new_scenario) {
  const std::string name = new_scenario.name;
  if (!get_registry().emplace(name, std::move(new_scenario)).second)
    throw std::logic_error("two scenarios are named " + name);
}

const std::map<std::string, scenario>& get_scenarios() { return get_registry(); }

}  // namespace bench
