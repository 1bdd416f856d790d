#pragma once

#include <weft/weft.hpp>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>

#include <cstring>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

#include "common/output.hpp"
#include "daq/fragment.hpp"

namespace daq {

namespace asio = boost::asio;

/// A thread that receives fragments, with its own event loop, fabric and buffer pool. Workers share no lock.
class worker {
 public:
  struct summary {
    totals received;
    std::uint64_t lost_senders = 0;
  };

  worker(const weft::fabric_options& options, std::size_t block_count)
      : fabric_(context_.get_executor(), options), pool_(fabric_, block_count, max_fragment_size) {}
  worker(const worker&) = delete;
  worker& operator=(const worker&) = delete;
  ~worker() { context_.stop(); }

  [[nodiscard]] const weft::fabric& get_fabric() const noexcept { return fabric_; }

  /// Takes ownership of `sender`, which must be on this worker's fabric.
  void add_sender(weft::channel sender) { asio::co_spawn(context_, serve_sender(std::move(sender)), asio::detached); }

  /// Half-closes every sender's channel. The thread exits when all their fragments have been received.
  void drain() {
    asio::post(context_, [this] {
      draining_ = true;
      for (weft::channel* sender : senders_) sender->async_shutdown(asio::detached);
      work_.reset();
    });
  }

  summary join() {
    thread_.join();
    return summary_;
  }

 private:
  asio::awaitable<void> serve_sender(weft::channel sender) {
    if (draining_) co_return;
    senders_.insert(&sender);
    totals received;
    try {
      co_await sender.async_send(asio::buffer(start_message));
      co_await receive_fragments(sender, received);
    } catch (const std::exception& failure) {
      const std::string cause = sender.error_text();
      sample::print_line(stderr, "lost {} after {} fragments: {}", sender.remote_address().to_string(),
                         received.fragment_count, cause.empty() ? sample::get_error_message(failure) : cause);
      ++summary_.lost_senders;
    }
    summary_.received += received;
    senders_.erase(&sender);
  }

  asio::awaitable<void> receive_fragments(weft::channel& sender, totals& received) {
    for (;;) {
      // An idle sender holds no block. When the pool is empty, channel credits apply backpressure.
      const auto [ec, next_size] = co_await sender.async_next_size(asio::as_tuple(asio::deferred));
      if (ec == asio::error::eof) co_return;
      if (ec) throw boost::system::system_error(ec);
      const weft::lease block = co_await pool_.async_acquire();
      const std::size_t size = co_await sender.async_receive(block.buffer());
      // An event builder would move the lease from here to any thread.
      received += {1, size, verify_fragment({block.data(), size}, received.fragment_count)};
    }
  }

  /// Returns the fragment's checksum.
  static std::uint64_t verify_fragment(std::span<const std::byte> fragment, std::uint64_t sequence) {
    header fragment_header;
    if (fragment.size() < sizeof fragment_header) {
      throw std::runtime_error(
          sample::format_text("fragment size {} is less than header size {}", fragment.size(), sizeof fragment_header));
    }
    std::memcpy(&fragment_header, fragment.data(), sizeof fragment_header);
    if (fragment_header.sequence != sequence) {
      throw std::runtime_error(
          sample::format_text("fragment sequence {} does not match expected {}", fragment_header.sequence, sequence));
    }
    if (fragment_header.checksum != compute_checksum(fragment.subspan(sizeof fragment_header)))
      throw std::runtime_error(sample::format_text("fragment {} does not match its checksum", sequence));
    return fragment_header.checksum;
  }

  asio::io_context context_{1};
  asio::executor_work_guard<asio::io_context::executor_type> work_{context_.get_executor()};
  weft::fabric fabric_;
  weft::buffer_pool pool_;

  // Accessed only by the worker's thread.
  std::set<weft::channel*> senders_;
  bool draining_ = false;
  summary summary_;

  std::jthread thread_{[this] { context_.run(); }};
};

}  // namespace daq
