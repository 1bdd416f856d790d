#include "harness/runner.hpp"

#include <sched.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <format>
#include <map>
#include <memory>
#include <print>
#include <span>
#include <stdexcept>
#include <system_error>

#include "harness/heap.hpp"
#include "support/check_syscall.hpp"

namespace bench {

using weft::test::check_syscall;

namespace {

constexpr unsigned setup_timeout_seconds = 120;
constexpr std::size_t count_metric_batches = 128;

using core_list = std::vector<std::size_t>;

void set_affinity(const core_list& cores) {
  if (cores.empty()) return;
  cpu_set_t set{};
  for (const std::size_t core : cores) CPU_SET(core, &set);
  check_syscall(::sched_setaffinity(0, sizeof set, &set), "sched_setaffinity");
}

per_process<core_list> get_cores(placement core_placement, per_process<std::size_t> cores) {
  if (core_placement == placement::core_per_process) return {{cores.server}, {cores.client}};
  if (core_placement == placement::unpinned) return {};
  const core_list shared =
      core_placement == placement::one_core ? core_list{cores.client} : core_list{cores.server, cores.client};
  return {shared, shared};
}

void raise_descriptor_limit() {
  rlimit files{};
  check_syscall(::getrlimit(RLIMIT_NOFILE, &files), "getrlimit");
  files.rlim_cur = files.rlim_max;
  check_syscall(::setrlimit(RLIMIT_NOFILE, &files), "setrlimit");
}

/// Objects that child processes share with this one.
template <class T>
std::shared_ptr<T[]> make_shared_with_children(std::size_t count) {
  void* pages = ::mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  std::uninitialized_value_construct_n(static_cast<T*>(pages), count);
  return {static_cast<T*>(pages), [count](T* first) { ::munmap(first, count * sizeof(T)); }};
}

/// The processes of a run. The destructor kills any that remain after a failure, since they might spin.
class child_processes {
 public:
  child_processes() = default;
  child_processes(const child_processes&) = delete;
  child_processes& operator=(const child_processes&) = delete;
  ~child_processes() {
    for (const auto& [child, name] : running_) {
      ::kill(child, SIGKILL);
      ::waitpid(child, nullptr, 0);
    }
  }

  // The harness never initializes libfabric, so each child starts with fresh library state.
  pid_t start(const std::string& name, const core_list& cores, const std::function<void()>& body) {
    std::fflush(stdout);
    const pid_t child = check_syscall(::fork(), "fork");
    if (child > 0) return running_.emplace(child, name).first->first;
    try {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      set_affinity(cores);
      raise_descriptor_limit();
      body();
    } catch (const std::exception& error) {
      std::print(stderr, "weft-bench: {}\n", error.what());
      ::_exit(1);
    }
    ::_exit(0);
  }

  void wait_for_all() {
    while (!running_.empty()) {
      int status = 0;
      const auto node = running_.extract(check_syscall(::wait(&status), "wait"));
      if (status == 0 || node.empty()) continue;
      const char* failure_kind = WIFEXITED(status) ? "failed" : WTERMSIG(status) == SIGALRM ? "timed out" : "crashed";
      throw std::runtime_error(std::format("the {} {}", node.mapped(), failure_kind));
    }
  }

 private:
  std::map<pid_t, std::string> running_;
};

void start_pair(child_processes& processes, const implementation& subject, const settings& options,
                const per_process<core_list>& cores, std::span<shared_state> states) {
  const side_channel channel;
  const unsigned timeout_seconds = setup_timeout_seconds + 2 * static_cast<unsigned>(options.seconds);
  const pid_t server = processes.start("server of '" + subject.name + "'", cores.server, [&] {
    for (shared_state& state : states) {
      ::alarm(timeout_seconds);
      count_allocations_in(state.allocations.server.value);
      session run(options, state, channel.sockets.server, channel.finished_event);
      subject.server(run);
      run.wait_until_finished();
      run.synchronize();  // The client may have yet to see the event.
      eventfd_t event_count = 0;
      check_syscall(::eventfd_read(channel.finished_event, &event_count), "eventfd_read");
      run.synchronize();
    }
  });
  processes.start("client of '" + subject.name + "'", cores.client, [&] {
    for (shared_state& state : states) {
      ::alarm(timeout_seconds);
      count_allocations_in(state.allocations.client.value);
      if (::clock_getcpuclockid(server, &state.server_cpu_clock) != 0)
        throw std::runtime_error("the server process has exited");
      session run(options, state, channel.sockets.client, channel.finished_event);
      subject.client(run);
      run.finish();
      run.synchronize();
      run.synchronize();  // The server has reset the event.
    }
  });
}

std::vector<measurement> run_once(const scenario& benchmark, const implementation& subject, const settings& options,
                                  per_process<std::size_t> cores) {
  const std::size_t pair_count = benchmark.core_placement == placement::oversubscribed ? oversubscribed_pair_count : 1;
  const std::size_t size_count = benchmark.sizes.size();
  const auto start_barrier = make_shared_with_children<pthread_barrier_t>(1);
  pthread_barrierattr_t barrier_attributes{};
  ::pthread_barrierattr_init(&barrier_attributes);
  ::pthread_barrierattr_setpshared(&barrier_attributes, PTHREAD_PROCESS_SHARED);
  ::pthread_barrier_init(start_barrier.get(), &barrier_attributes, static_cast<unsigned>(pair_count));

  const auto memory = make_shared_with_children<shared_state>(pair_count * size_count);
  const std::span states(memory.get(), pair_count * size_count);
  for (std::size_t index = 0; index < states.size(); ++index) {
    states[index].result.size = static_cast<double>(benchmark.sizes[index % size_count]);
    states[index].start_barrier = start_barrier.get();
  }

  child_processes processes;
  for (std::size_t pair = 0; pair < pair_count; ++pair) {
    start_pair(processes, subject, options, get_cores(benchmark.core_placement, cores),
               states.subspan(pair * size_count, size_count));
  }
  processes.wait_for_all();

  std::vector<measurement> results;
  for (std::size_t index = 0; index < states.size(); ++index) {
    const measurement& result = states[index].result;
    if (result.operations <= 0) throw std::runtime_error(std::format("'{}' reported no operations", subject.name));
    if (index < size_count) {
      results.push_back(result);
      continue;
    }
    measurement& sum = results[index % size_count];
    sum.operations += result.operations;
    sum.seconds += result.seconds;
    sum.cpu_seconds.server += result.cpu_seconds.server;
    sum.cpu_seconds.client += result.cpu_seconds.client;
  }
  return results;
}

}  // namespace

series record::get_values(const quantity& requested, std::size_t size) const {
  series results;
  for (const auto& round : runs) results.push_back(requested.compute(round[size]));
  return results;
}

std::vector<std::size_t> get_usable_cores() {
  cpu_set_t set{};
  check_syscall(::sched_getaffinity(0, sizeof set, &set), "sched_getaffinity");
  core_list cores;
  for (std::size_t core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  }
  return cores;
}

std::vector<record> run_rounds(const scenario& benchmark, const selection& filter, settings options,
                               per_process<std::size_t> cores) {
  options.seconds *= benchmark.duration_factor;
  options.rounds = std::min(options.rounds, benchmark.max_rounds);
  if (benchmark.reported_metric.type == metric::kind::count) {
    options.rounds = 1;
    options.batch_count = count_metric_batches;
  }
  std::vector<record> results;
  for (const entry& candidate : benchmark.entries) {
    const auto name_contains = [&](const std::string& part) { return candidate.subject.name.contains(part); };
    if (name_contains(filter.only) && (filter.except.empty() || !name_contains(filter.except)))
      results.push_back({&candidate});
  }
  for (std::size_t round = 0; round < static_cast<std::size_t>(options.rounds); ++round) {
    // The order rotates, so that drift in the machine's speed does not bias any entry.
    for (std::size_t position = 0; position < results.size(); ++position) {
      record& current = results[(round + position) % results.size()];
      const implementation& subject = current.source->subject;
      if (current.skip_reason.empty() && subject.prepare) current.skip_reason = subject.prepare(options);
      if (current.skip_reason.empty()) current.runs.push_back(run_once(benchmark, subject, options, cores));
    }
  }
  return results;
}

}  // namespace bench
