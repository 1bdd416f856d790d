#include "harness/callgrind.hpp"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <csignal>
#include <filesystem>
#include <format>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <vector>

#if __has_include(<valgrind/callgrind.h>)
#include <valgrind/callgrind.h>
#endif

#include "harness/clock.hpp"
#include "harness/profile_reader.hpp"
#include "support/check_syscall.hpp"
#include "support/tools.hpp"

namespace bench::callgrind {
namespace {

namespace fs = std::filesystem;

bool is_resumed = false;

std::vector<std::function<void(session&)>>& get_client_registry() {
  static std::vector<std::function<void(session&)>> registry;
  return registry;
}

std::string get_skip_reason(const settings& /*options*/) {
#ifdef CALLGRIND_DUMP_STATS
  return check_program_installed("valgrind");
#else
  return "needs valgrind, whose headers were missing when this program was built";
#endif
}

// Unlike a `weft::test::process`, it inherits the side channel.
void run_command(std::vector<std::string> command) {
  std::vector<char*> arguments;
  for (std::string& argument : command) arguments.push_back(argument.data());
  arguments.push_back(nullptr);
  const pid_t child = weft::test::check_syscall(::fork(), "fork");
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::execvp(arguments[0], arguments.data());
    ::_exit(weft::test::command_not_found);
  }
  int status = 0;
  weft::test::check_syscall(::waitpid(child, &status, 0), "waitpid");
  if (status != 0) throw std::runtime_error(std::format("callgrind failed with wait status {}", status));
}

void save_profile(const fs::path& dump, const fs::path& directory, const std::string& name) {
  std::string file = "callgrind.out.";
  for (const char character : name) {
    if (std::isalnum(static_cast<unsigned char>(character)) != 0 || character == '_') file += character;
    if (character == ' ') file += '-';
  }
  fs::create_directories(directory);
  fs::copy_file(dump, directory / file, fs::copy_options::overwrite_existing);
}

// Valgrind emulates `rep stosb` and `rep movsb` a byte at a time, so initializing a provider's buffers would take
// seconds.
constexpr const char* tunables =
    "GLIBC_TUNABLES=glibc.cpu.x86_rep_stosb_threshold=0x7fffffff:glibc.cpu.x86_rep_movsb_threshold=0x7fffffff";

// A count does not depend on the core, and another count may be running on this one.
void use_cores_of_harness() {
  cpu_set_t cores{};
  weft::test::check_syscall(::sched_getaffinity(::getppid(), sizeof cores, &cores), "sched_getaffinity");
  weft::test::check_syscall(::sched_setaffinity(0, sizeof cores, &cores), "sched_setaffinity");
}

void run_under_callgrind(session& run, const std::string& name, std::size_t client, std::size_t batch_count) {
  const settings& options = run.options();
  const weft::test::temporary_directory scratch;
  const std::string output = scratch.path("out");
  use_cores_of_harness();
  run_command(
      {"env", tunables, "valgrind", "--quiet", "--tool=callgrind", "--instr-atstart=no", "--collect-systime=yes",
       "--compress-strings=no", "--compress-pos=no", "--vgdb=no", "--callgrind-out-file=" + output,
       fs::read_symlink("/proc/self/exe"), "--provider", options.provider, "--host", options.host, resume_option,
       std::format("{} {} {} {} {}", client, batch_count, run.size(), run.socket(), scratch.path("operations"))});
  const std::string dump = output + ".1";
  if (!options.profile_directory.empty()) save_profile(dump, options.profile_directory, name);
  std::ifstream text(dump);
  run.result().instruction_profile = read_profile(text);
  std::ifstream(scratch.path("operations")) >> run.result().operations;
}

}  // namespace

implementation with_instruction_count(const implementation& base, std::size_t batch_count) {
  const std::size_t index = get_client_registry().size();
  get_client_registry().push_back(base.client);
  return {base.name, base.server,
          [=, name = base.name](session& run) { run_under_callgrind(run, name, index, batch_count); }, get_skip_reason};
}

void resume(const std::string& state, settings options) {
  std::size_t client = 0;
  shared_state state_block;
  int socket = -1;
  std::string result_path;
  std::istringstream fields(state);
  std::getline(fields >> client >> options.batch_count >> state_block.result.size >> socket >> std::ws, result_path);
  const side_channel channel;
  session run(options, state_block, socket, channel.finished_event);
  is_resumed = true;
  get_client_registry().at(client)(run);
  std::ofstream(result_path) << state_block.result.operations;
}

#ifdef CALLGRIND_DUMP_STATS
void warm_up() {
  if (is_resumed) enable_virtual_clock();
}

void start() {
  CALLGRIND_START_INSTRUMENTATION;
  CALLGRIND_ZERO_STATS;
}

void stop() {
  CALLGRIND_DUMP_STATS;
  CALLGRIND_STOP_INSTRUMENTATION;
}
#else
void warm_up() {}
void start() {}
void stop() {}
#endif

}  // namespace bench::callgrind
