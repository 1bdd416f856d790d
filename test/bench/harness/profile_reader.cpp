// An instruction is attributed to its shared object or, within the executable, to its source file. Code inlined from
// the standard library is attributed to the owner of the preceding code.

#include "harness/profile_reader.hpp"

#include <algorithm>
#include <array>

#include <initializer_list>
#include <optional>
#include <sstream>

#include <string>
#include <string_view>
#include <utility>

namespace bench {
namespace {

enum class owner { weft, asio, provider, libc };

bool contains_any(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return text.contains(word); });
}

// Returns nullopt for the executable, except for its interposed clock and allocation functions.
std::optional<owner> get_function_owner(std::string_view object, std::string_view function) {
  object.remove_prefix(object.rfind('/') + 1);
  if (object.starts_with("weft-bench")) {
    constexpr std::array interposed_functions{"clock_gettime", "malloc",        "calloc",        "realloc",
                                              "memalign",      "aligned_alloc", "posix_memalign"};
    return std::ranges::count(interposed_functions, function) > 0 ? std::optional(owner::libc) : std::nullopt;
  }
  if (object.starts_with("libweft")) return owner::weft;
  return contains_any(object, {"libc.so", "libm.so", "libstdc++", "libgcc", "ld-linux"}) ? owner::libc
                                                                                         : owner::provider;
}

std::optional<owner> get_source_owner(std::string_view file) {
  if (contains_any(file, {"include/weft/"})) return owner::weft;
  if (contains_any(file, {"/boost/", "test/bench/"})) return owner::asio;
  return std::nullopt;
}

class profile_reader {
 public:
  void read_line(const std::string& line) {
    const std::size_t end_of_key = line.find_first_of("=:");
    if (end_of_key == line.npos) return on_cost(line);
    const std::string key = line.substr(0, end_of_key);
    const std::string value = line.substr(end_of_key + 1);
    if (key == "totals") profile_.total = std::stod(value);
    if (key == "ob") object_ = value;
    if (key == "cob") called_object_ = value;
    if (key == "cfn") called_function_ = value;
    if (key == "calls") calls_ = std::stod(value);
    if (key == "fl" || key == "fi" || key == "fe") file_ = value;
    if (key == "fn") {
      fixed_owner_ = get_function_owner(object_, value);
      // The function name determines the owner of standard library templates, and of a statically linked weft.
      owner_ = contains_any(value, {"weft::"}) ? owner::weft : owner::asio;
    }
  }

  profile get_profile() const { return profile_; }

 private:
  void on_cost(const std::string& line) {
    double position = 0;
    double instructions = 0;
    double system_calls = 0;
    if (!(std::istringstream(line) >> position)) return;
    std::istringstream(line) >> position >> instructions >> system_calls;
    owner_ = fixed_owner_.value_or(get_source_owner(file_).value_or(owner_));

    // The line after `calls` has their inclusive cost, which attributes libc's instructions to the caller.
    const std::optional<double> calls = std::exchange(calls_, std::nullopt);
    const std::string callee = std::exchange(called_object_, {});
    if (owner_ == owner::libc) return;
    if (calls && get_function_owner(callee.empty() ? object_ : callee, called_function_) != owner::libc) return;

    if (owner_ == owner::weft) (calls ? profile_.libc_for_weft : profile_.weft) += instructions;
    if (owner_ == owner::asio) profile_.asio += instructions;
    if (owner_ == owner::provider) profile_.provider += instructions;
    (owner_ == owner::provider ? profile_.provider_system_calls : profile_.other_system_calls) += system_calls;
    if (calls && owner_ == owner::weft && contains_any(called_function_, {"clock::now", "clock_gettime"})) {
      profile_.clock_read_count += *calls;
    }
  }

  std::string object_;
  std::string file_;
  std::optional<owner> fixed_owner_;
  owner owner_ = owner::asio;
  std::string called_object_;
  std::string called_function_;
  std::optional<double> calls_;
  profile profile_;
};

}  // namespace

profile read_profile(std::istream& dump) {
  profile_reader reader;
  for (std::string line; std::getline(dump, line);) reader.read_line(line);
  return reader.get_profile();
}

}  // namespace bench
