// The names that the code fragments of each manual page use without declaring them.

#pragma once

#include <weft/pubsub.hpp>
#include <weft/rpc.hpp>
#include <weft/weft.hpp>

#include <boost/asio.hpp>

#include <rdma/fi_domain.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

namespace asio = boost::asio;
namespace rpc = weft::rpc;
using namespace std::chrono_literals;

namespace docs {

struct page_base {
  asio::io_context& context;
  asio::any_io_executor executor;
  weft::fabric fabric;
};

struct channel_page : page_base {
  weft::channel peer;
  asio::mutable_buffer buffer;
};

struct contract_page : page_base {
  weft::msg_endpoint endpoint;
  weft::msg_listener listener;
  weft::address server;
  asio::mutable_buffer buffer;
  weft::fabric fabric_a;
  weft::fabric fabric_b;
};

struct embedding_page {
  asio::any_io_executor executor;
  fid_fabric* fabric;
  fid_cq* cq;
  void handle(ssize_t result, const fi_cq_entry& entry);
};

struct fabrics_page : page_base {
  weft::channel peer;
};

struct memory_page : page_base {
  weft::channel peer;
  std::vector<std::byte> table;
  std::vector<std::byte> row;
  std::vector<std::byte> cache;
  std::vector<std::pair<std::size_t, std::size_t>> moves;
  std::string ticket_text;
  std::size_t offset;
  std::size_t size;
};

struct mpi_page : page_base {
  weft::rdm_endpoint endpoint;
  asio::awaitable<void> exchange_data(weft::rdm_endpoint& endpoint);
  static void rethrow_if_failed(std::exception_ptr exception);
  // NOLINTBEGIN(readability-identifier-naming)
  int MPI_COMM_WORLD;
  int MPI_Barrier(int communicator);
  // NOLINTEND(readability-identifier-naming)
};

struct operating_page : page_base {
  weft::channel_listener listener;
  weft::channel channel;
};

struct pubsub_page : page_base {
  weft::publisher publisher;
  asio::const_buffer buffer;
};

struct rails_page : page_base {
  weft::channel peer;
};

struct rdm_page : page_base {
  std::string request_data;
  std::string response_data;
};

struct same_host_page : page_base {
  weft::channel peer;
};

struct recipes_page : page_base {
  weft::channel peer;
  weft::channel_listener listener;
  weft::address server;
  std::string request;
  static void consume(const weft::message& message);
  static asio::awaitable<void> serve(weft::channel client);
};

struct gpu_page : page_base {
  weft::channel peer;
  void* device_pointer;
  std::size_t cache_size;
  void* cuda_stream;
  weft::ticket remote_cache;
  std::vector<weft::extent> pages;
  std::uint64_t layer;
};

struct rpc_page : page_base {
  struct object_store {
    [[nodiscard]] std::shared_ptr<const std::string> find(const std::string& key) const;
  };

  object_store store;
  std::vector<std::byte> page;
  rpc::server server;
  rpc::client client;
};

using readme_page = rpc_page;

struct troubleshooting_page : page_base {
  std::uint32_t version;
  const char* node;
  const char* service;
  std::uint64_t flags;
  fi_info* hints;
  fi_info* info;
  static void report(const auto&... /*values*/) {}
};

}  // namespace docs
