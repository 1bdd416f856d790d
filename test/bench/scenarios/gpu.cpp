// Puts between the GPU memory of two processes, compared with the CUDA driver's own copies and with host memory.

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/cuda_memory.hpp"
#include "on_asio/links.hpp"
#include "support/check_syscall.hpp"

namespace bench::gpu {
namespace {

namespace asio = boost::asio;
using on_asio::environment;
using sample::cuda_function;
using sample::memory_block;

constexpr std::size_t total_size = 1024 * mebibyte;
constexpr std::size_t cache_page_size = 16 * kibibyte;
constexpr std::byte source_value{0x5a};

// In a child, since a process that has initialized CUDA cannot fork the processes of a run.
std::string check_gpu_present(const settings& /*options*/) {
  const pid_t child = weft::test::check_syscall(::fork(), "fork");
  if (child == 0) {
    try {
      sample::select_first_gpu();
    } catch (const std::runtime_error&) {
      ::_exit(1);
    }
    ::_exit(0);
  }
  int status = 0;
  weft::test::check_syscall(::waitpid(child, &status, 0), "waitpid");
  return status == 0 ? "" : "needs an NVIDIA GPU and its driver";
}

std::vector<weft::extent> make_shuffled_pages(std::size_t size, std::size_t page_size) {
  std::vector<std::size_t> indices(size / page_size);
  std::iota(indices.begin(), indices.end(), 0);
  std::ranges::shuffle(indices, std::mt19937_64(page_size));
  std::vector<weft::extent> pages;
  for (const std::size_t index : indices) pages.push_back({pages.size() * page_size, index * page_size, page_size});
  std::ranges::shuffle(pages, std::mt19937_64(page_size + 1));
  return pages;
}

void fill_memory(memory_block& memory, std::byte value) {
  const std::vector block(mebibyte, value);
  for (std::size_t offset = 0; offset < memory.get_buffer().size(); offset += block.size())
    memory.write(offset, asio::buffer(block));
  if (memory.is_on_gpu()) cuda_function<>("cuCtxSynchronize")();
}

void verify_memory(memory_block& memory) {
  std::vector<std::byte> block(mebibyte);
  const std::vector expected(block.size(), source_value);
  for (std::size_t offset = 0; offset < memory.get_buffer().size(); offset += block.size()) {
    memory.read(offset, asio::buffer(block));
    if (block != expected) throw std::runtime_error("the put has not filled the MiB at " + std::to_string(offset));
  }
}

struct put_workload {
  bool is_on_gpu = true;
  bool use_shared_memory = true;
  /// Both rights on a whole allocation let weft export it through CUDA IPC.
  weft::remote_access region_rights = weft::remote_access::read_write;
  std::size_t page_size = total_size;
};

asio::awaitable<void> expose_destination(environment env, put_workload work) {
  memory_block memory(env.run.size(), work.is_on_gpu);
  fill_memory(memory, {});
  const weft::memory_region region(*env.fabric, memory.get_buffer(), work.region_rights);
  weft::channel_listener listener = on_asio::channel_connections::listen(env);
  weft::channel client = co_await listener.async_accept();
  weft::grant grant = client.expose(memory.get_buffer(), weft::remote_access::write);
  env.run.send_text(grant.ticket().to_string());
  co_await grant.async_wait_notification();
  verify_memory(memory);
  co_await client.async_send(asio::const_buffer());
  co_await client.async_receive();  // No message arrives: the pending receive drives the remote accesses.
}

asio::awaitable<void> put_pages(environment env, put_workload work) {
  memory_block memory(env.run.size(), work.is_on_gpu);
  fill_memory(memory, source_value);
  const weft::memory_region region(*env.fabric, memory.get_buffer(), work.region_rights);
  const std::vector<weft::extent> pages = make_shuffled_pages(env.run.size(), work.page_size);
  weft::channel server = co_await on_asio::channel_connections::connect(env, env.run.receive_value());
  const weft::ticket ticket = weft::ticket::parse(env.run.receive_text());
  co_await server.async_put(memory.get_buffer(), ticket, pages, weft::put_notification{});
  co_await server.async_receive();
  while (env.run.next_batch(1)) {
    if (pages.size() == 1) {
      co_await server.async_put(memory.get_buffer(), ticket, 0);
    } else {
      co_await server.async_put(memory.get_buffer(), ticket, pages);
    }
  }
}

implementation make_puts(const std::string& name, put_workload work) {
  implementation result = on_asio::make_implementation(
      {.transport_type = on_asio::transport::channel, .name = name, .use_shared_memory = work.use_shared_memory},
      [work](environment env) { return expose_destination(env, work); },
      [work](environment env) { return put_pages(env, work); });
  result.prepare = check_gpu_present;
  return result;
}

using ipc_handle = std::array<char, 64>;

void export_allocation(session& run) {
  memory_block memory(run.size(), true);
  ipc_handle handle{};
  cuda_function<ipc_handle*, std::byte*>("cuIpcGetMemHandle")(&handle, memory.data());
  run.send_text({handle.data(), handle.size()});
  run.synchronize();  // The client has closed the handle.
}

void copy_through_ipc(session& run, std::size_t page_size) {
  constexpr unsigned lazy_peer_access = 1;
  constexpr unsigned non_blocking_stream = 1;
  memory_block memory(run.size(), true);
  fill_memory(memory, source_value);
  ipc_handle handle{};
  run.receive_text().copy(handle.data(), handle.size());
  std::byte* destination = nullptr;
  cuda_function<std::byte**, ipc_handle, unsigned>("cuIpcOpenMemHandle_v2")(&destination, handle, lazy_peer_access);
  void* stream = nullptr;
  cuda_function<void**, unsigned>("cuStreamCreate")(&stream, non_blocking_stream);

  const cuda_function<std::byte*, std::byte*, std::size_t, void*> copy_async("cuMemcpyAsync");
  const cuda_function<void*> synchronize_stream("cuStreamSynchronize");
  const std::vector<weft::extent> pages = make_shuffled_pages(run.size(), page_size);
  while (run.next_batch(1)) {
    for (const weft::extent& page : pages)
      copy_async(destination + page.remote, memory.data() + page.local, page.size, stream);
    synchronize_stream(stream);
  }
  cuda_function<void*>("cuStreamDestroy_v2")(stream);
  cuda_function<std::byte*>("cuIpcCloseMemHandle")(destination);
  run.synchronize();
}

implementation make_driver_copies(const std::string& name, std::size_t page_size) {
  return {name, export_allocation, [page_size](session& run) { copy_through_ipc(run, page_size); }, check_gpu_present};
}

scenario make_gpu_scenario(const std::string& name, const std::string& title, std::vector<entry> entries) {
  return {.name = "gpu/" + name,
          .title = title,
          .reported_metric = mebibytes_per_second(),
          .entries = std::move(entries),
          .sizes = {total_size},
          .core_placement = placement::unpinned,
          .duration_factor = 5,
          .max_rounds = 5};
}

const registration contiguous_put(
    make_gpu_scenario("contiguous", "a put of 1 GiB of GPU memory on one host",
                      {{make_puts("weft", {})},
                       {make_driver_copies("cuMemcpyAsync through IPC", total_size), at_least(0.9)},
                       {make_puts("weft, not exported", {.region_rights = weft::remote_access::none})}}));

const registration paged_put(
    make_gpu_scenario("pages", "a put of 65,536 shuffled pages of 16 KiB of GPU memory on one host",
                      {{make_puts("weft", {.page_size = cache_page_size})},
                       {make_puts("weft, contiguous", {}), at_least(0.5)},
                       {make_driver_copies("cuMemcpyAsync for each page", cache_page_size), at_least(20)}}));

const registration network_put(
    make_gpu_scenario("network", "a put of 1 GiB on the provider",
                      {{make_puts("GPU memory", {.use_shared_memory = false})},
                       {make_puts("host memory", {.is_on_gpu = false, .use_shared_memory = false}), at_least(0.85)}}));

}  // namespace
}  // namespace bench::gpu
