#include "kv/client.hpp"

#include <weft/printable.hpp>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>

#include <unistd.h>

#include <cerrno>
#include <memory>
#include <span>
#include <stdexcept>
#include <system_error>

#include "common/files.hpp"
#include "common/output.hpp"

namespace kv {
namespace {

/// Not zeroed, since it may be gigabytes.
struct uninitialized_buffer {
  explicit uninitialized_buffer(std::uint64_t requested_size) : size(requested_size) {
    if (size > max_value_size)
      throw std::runtime_error(sample::format_text("value size {} exceeds limit {} GiB", size, max_value_size >> 30U));
    data = std::make_unique_for_overwrite<std::byte[]>(size);
  }

  std::size_t size;
  std::unique_ptr<std::byte[]> data;
};

void print_value(std::string_view value) {
  if (::isatty(STDOUT_FILENO) != 0) return sample::print_line(stdout, "{}", weft::printable(value));
  if (std::fwrite(value.data(), 1, value.size(), stdout) != value.size() || std::fflush(stdout) != 0) {
    throw std::runtime_error("cannot write the value: " + std::generic_category().message(errno));
  }
}

asio::awaitable<void> upload_standard_input(rpc::client& server, const std::string& key) {
  asio::posix::stream_descriptor input(server.get_executor(), ::dup(STDIN_FILENO));
  const upload_request request{key};
  auto stream = co_await server.async_open(upload, request);
  for (std::string chunk;;) {
    // A blocking read would stop the heartbeats, and `async_read_some` would leave the shell's descriptor non-blocking.
    // The wait fails at once for a file, which never blocks.
    const auto [ec] =
        co_await input.async_wait(asio::posix::descriptor_base::wait_read, asio::as_tuple(asio::deferred));
    if (ec == asio::error::operation_aborted) throw boost::system::system_error(ec);
    chunk.resize(std::size_t{64} << 10U);
    const ssize_t size = ::read(input.native_handle(), chunk.data(), chunk.size());
    if (size < 0) throw std::runtime_error("cannot read standard input: " + std::generic_category().message(errno));
    if (size == 0) break;
    chunk.resize(static_cast<std::size_t>(size));
    co_await stream.async_write(chunk);
  }
  co_await stream.async_finish();
}

}  // namespace

asio::awaitable<void> set_value(rpc::client& server, const command& arguments) {
  if (arguments.file == "-") co_return co_await upload_standard_input(server, arguments.key);
  set_request request{arguments.key, rpc::readable(asio::buffer(arguments.value))};
  std::optional<uninitialized_buffer> contents;
  if (arguments.file) {
    sample::input_file source(*arguments.file);
    contents.emplace(source.size());
    source.read({contents->data.get(), contents->size});
    request.value = rpc::readable(asio::buffer(contents->data.get(), contents->size));
  }
  co_await server.async_call(set, request);
}

asio::awaitable<void> get_value(rpc::client& server, const command& arguments) {
  // Most values fit the initial buffer. Otherwise `reply.size` is the size to retry with.
  uninitialized_buffer buffer(4096);
  get_reply reply;
  do {
    if (reply.size > buffer.size) buffer = uninitialized_buffer(reply.size);
    const get_request request{arguments.key, rpc::writable(asio::buffer(buffer.data.get(), buffer.size))};
    reply = co_await server.async_call(get, request);
  } while (reply.size > buffer.size);

  if (!arguments.file) co_return print_value({reinterpret_cast<const char*>(buffer.data.get()), reply.size});
  sample::output_file target(*arguments.file);
  target.write({buffer.data.get(), reply.size});
  target.commit();
}

asio::awaitable<void> erase_value(rpc::client& server, const command& arguments) {
  const erase_request request{arguments.key};
  co_await server.async_call(erase, request);
}

asio::awaitable<void> print_changes(rpc::client& server, const command& arguments) {
  const watch_request request{arguments.key};
  rpc::reader<change> changes = co_await server.async_open(watch, request);
  sample::print_line(stdout, "watching");
  for (;;) {
    const change event = co_await changes.async_read();
    if (event.size) {
      sample::print_line(stdout, "set {} ({} bytes)", weft::printable(event.key), *event.size);
    } else {
      sample::print_line(stdout, "erased {}", weft::printable(event.key));
    }
  }
}

}  // namespace kv
