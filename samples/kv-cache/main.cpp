// Moves a paged KV cache from a prefill worker to a decoder, as disaggregated inference does.
//
// For each request, the decoder exposes its cache and sends a page table. The prefill worker puts each layer into those
// pages as soon as it has computed it, with the layer's index as the notification. The decoder aborts its second
// request midway by dropping the grant, and at once reuses the pages.

#include <weft/cuda.hpp>
#include <weft/weft.hpp>

#include <boost/asio/as_tuple.hpp>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/cuda_memory.hpp"
#include "common/output.hpp"
#include "common/program.hpp"
#include "request.hpp"

namespace asio = boost::asio;

namespace {

using sample::memory_block;
using sample::kv_cache::request;

struct settings {
  [[nodiscard]] bool is_on_gpu() const { return memory == "cuda"; }
  [[nodiscard]] auto make_timeout_token() const {
    return weft::with_timeout(
        std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(timeout_seconds)));
  }

  std::string address = "0.0.0.0:12347";
  std::string memory = "host";
  sample::kv_cache::cache_layout layout;
  double timeout_seconds = 30;
};

constexpr weft::channel_options request_options{.max_message_size = 1U << 20U};

// weft does not know which streams use a buffer, so the program orders its own GPU work before a transfer.
asio::awaitable<void> wait_for_writes(weft::fabric fabric, const memory_block& memory) {
  if (memory.is_on_gpu()) co_await weft::cuda::async_wait(fabric, nullptr);
}

asio::awaitable<void> prefill_request(weft::channel& decoder, request current, settings options) {
  std::vector<std::uint64_t> values(current.page_table.size() * current.layout.page_size / sizeof(std::uint64_t));
  // With both rights on a whole allocation of a multiple of 2 MiB, a decoder on this host copies straight from the GPU.
  const std::size_t granularity = options.is_on_gpu() ? 2U << 20U : 1;
  memory_block source((asio::buffer(values).size() + granularity - 1) / granularity * granularity, options.is_on_gpu());
  const weft::memory_region region(decoder.get_fabric(), source.get_buffer(),
                                   source.is_on_gpu() ? weft::remote_access::read_write : weft::remote_access::none);
  for (std::uint64_t layer = 0; layer < current.layout.layer_count; ++layer) {
    current.compute(layer, 0, values);
    source.write(0, asio::buffer(values));
    co_await wait_for_writes(decoder.get_fabric(), source);
    const std::vector<weft::extent> pages = current.make_extents(layer);
    const auto [ec, size] = co_await decoder.async_put(source.get_buffer(), current.cache, pages,
                                                       weft::put_notification{layer}, asio::as_tuple(asio::deferred));
    if (ec == asio::error::access_denied)
      co_return sample::print_line(stdout, "request {}: stopped at layer {}: {}", current.id, layer,
                                   decoder.error_text());
    if (ec) throw boost::system::system_error(ec);
  }
  sample::print_line(stdout, "request {}: sent {} layers", current.id, current.layout.layer_count);
}

asio::awaitable<void> serve_decoder(weft::channel& decoder, settings options) {
  for (;;) {
    const auto [ec, message] = co_await decoder.async_receive(asio::as_tuple(asio::deferred));
    if (ec == asio::error::eof) co_return;
    if (ec) throw boost::system::system_error(ec);
    co_await prefill_request(decoder, request::parse(message.text()), options);
  }
}

asio::awaitable<void> run_prefill(weft::fabric fabric, settings options) {
  if (options.is_on_gpu()) sample::select_first_gpu();
  weft::channel_listener listener(fabric, weft::address::parse(options.address), request_options);
  sample::print_line(stdout, "listening on {}", listener.local_address().to_string());
  for (;;) {
    weft::channel decoder = co_await listener.async_accept();
    try {
      co_await serve_decoder(decoder, options);
    } catch (const std::exception& failure) {
      sample::print_line(stderr, "{}: {}", decoder.remote_address().to_string(), sample::get_error_message(failure));
    }
  }
}

/// Owns the cache, and has one request in progress at a time.
class cache_decoder {
 public:
  cache_decoder(weft::channel& prefill, const settings& options)
      : prefill_(prefill),
        options_(options),
        cache_(options.layout.layer_count * options.layout.get_layer_size(), options.is_on_gpu()),
        region_(prefill.get_fabric(), cache_.get_buffer()),
        layer_words_(options.layout.get_layer_size() / sizeof(std::uint64_t)) {}

  /// Aborts the request once `received_layer_count` layers have arrived, unless those are all.
  asio::awaitable<void> run_request(request current, std::uint64_t received_layer_count) {
    const std::uint64_t layer_count = current.layout.layer_count;
    co_await clear_cache();
    weft::grant grant = prefill_.expose(cache_.get_buffer(), weft::remote_access::write);
    current.cache = grant.ticket();
    const std::string text = current.to_string();
    co_await prefill_.async_send(asio::buffer(text), options_.make_timeout_token());

    for (std::uint64_t layer = 0; layer < received_layer_count; ++layer) {
      const std::uint64_t notified_layer = co_await grant.async_wait_notification(options_.make_timeout_token());
      if (notified_layer != layer)
        throw std::runtime_error(sample::format_text("layer {} arrived, expected layer {}", notified_layer, layer));
      verify_layer(current, layer);  // A real decoder would launch its kernel here.
    }
    if (received_layer_count < layer_count) {
      grant = {};  // The abort. It waits for no peer, and no put can write another byte.
      co_return sample::print_line(stdout, "request {}: aborted after {} of {} layers", current.id,
                                   received_layer_count, layer_count);
    }
    co_await grant.async_revoke();
    // Again, to detect a late write of an aborted request.
    for (std::uint64_t layer = 0; layer < layer_count; ++layer) verify_layer(current, layer);
    sample::print_line(stdout, "request {}: verified {} layers of {} pages", current.id, layer_count,
                       current.page_table.size());
  }

 private:
  asio::awaitable<void> clear_cache() {
    std::ranges::fill(layer_words_, 0);
    for (std::uint64_t layer = 0; layer < options_.layout.layer_count; ++layer)
      cache_.write(layer * options_.layout.get_layer_size(), asio::buffer(layer_words_));
    co_await wait_for_writes(prefill_.get_fabric(), cache_);
  }

  /// The pages of `current` must hold its values, and all other pages zeros.
  void verify_layer(const request& current, std::uint64_t layer) {
    constexpr std::size_t word_size = sizeof(std::uint64_t);
    std::vector<std::uint64_t> expected(layer_words_.size());
    for (const weft::extent& page : current.make_extents(0))
      current.compute(layer, page.local, std::span(expected).subspan(page.remote / word_size, page.size / word_size));
    cache_.read(layer * current.layout.get_layer_size(), asio::buffer(layer_words_));
    const auto [actual_word, expected_word] = std::ranges::mismatch(layer_words_, expected);
    if (actual_word == layer_words_.end()) return;
    throw std::runtime_error(sample::format_text("request {}: word {} of layer {} is {:#x}, expected {:#x}", current.id,
                                                 actual_word - layer_words_.begin(), layer, *actual_word,
                                                 *expected_word));
  }

  weft::channel& prefill_;
  const settings& options_;
  memory_block cache_;
  weft::memory_region region_;
  std::vector<std::uint64_t> layer_words_;
};

asio::awaitable<void> run_decoder(weft::fabric fabric, settings options) {
  const sample::kv_cache::cache_layout layout = options.layout;
  layout.validate();
  weft::channel prefill(fabric, request_options);
  cache_decoder decoder(prefill, options);

  std::vector<std::uint64_t> pages(layout.page_count);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937_64(std::random_device()()));
  request current{.id = 1, .layout = layout, .page_table = pages};
  try {
    co_await prefill.async_connect(weft::address::parse(options.address), options.make_timeout_token());
    co_await decoder.run_request(current, layout.layer_count);
    current.id = 2;
    co_await decoder.run_request(current, layout.layer_count / 2);
    // Half of the aborted request's pages are reused, and the others must stay as they were cleared.
    current.id = 3;
    current.page_table.resize((pages.size() + 1) / 2);
    co_await decoder.run_request(current, layout.layer_count);
  } catch (const boost::system::system_error& failure) {
    const std::string reason = prefill.error_text();
    throw std::runtime_error(sample::format_text("request {} to {} failed: {}", current.id, options.address,
                                                 reason.empty() ? sample::get_error_message(failure) : reason));
  }
  sample::print_line(stdout, "moved into {} memory over {}", options.memory, prefill.provider());
}

}  // namespace

int main(int argc, char** argv) {
  settings options;
  sample::program program(sample::program::kind::client, "weft-kv-cache",
                          "Moves a paged KV cache layer by layer, and aborts a request midway. Start prefill first.");
  program.get_fabric_options().log = sample::log_to_stderr;
  sample::command& command_line = program.get_command_line();
  command_line.require_subcommand();
  command_line
      .add_option("--memory", &options.memory, "Where this side keeps its data: host, or cuda for the first GPU")
      .parse_as_keyword({"host", "cuda"})
      .show_default();

  sample::command prefill = command_line.add_subcommand("prefill", "Compute layers, for one decoder at a time");
  prefill.add_option("ADDRESS", &options.address, "HOST:PORT to listen on").show_default();
  prefill.on_parsed([&] { program.set_kind(sample::program::kind::server); });

  sample::command decode = command_line.add_subcommand("decode", "Make three requests, and verify each layer");
  decode.add_option("ADDRESS", &options.address, "The prefill worker's HOST:PORT").require();
  decode.add_option("--layers", &options.layout.layer_count, "Number of layers")
      .check_count_range(1, options.layout.max_layer_count)
      .show_default();
  decode.add_option("--pages", &options.layout.page_count, "Number of pages in a layer")
      .check_count_range(1, options.layout.max_page_count)
      .show_default();
  decode.add_option("--page-size", &options.layout.page_size, "Size of a page: a multiple of 8 bytes")
      .parse_as_size(8, options.layout.max_layer_size)
      .show_default();
  decode.add_option("--timeout", &options.timeout_seconds, "Timeout in seconds for each layer")
      .check_real_range(0.001, 86400.0)
      .show_default();

  return program.run(argc, argv, [&](weft::fabric fabric) {
    return (prefill.is_present() ? run_prefill : run_decoder)(fabric, options);
  });
}
