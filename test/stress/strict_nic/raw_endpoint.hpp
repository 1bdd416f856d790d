// Connections on the strict NIC that a test drives with direct libfabric calls, valid or invalid.

#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "stress/strict_nic/violation_collector.hpp"

namespace weft::test {

struct raw_handle_deleter {
  void operator()(fi_info* info) const { fi_freeinfo(info); }
  void operator()(auto* object) const { fi_close(&object->fid); }
};

template <class T>
using raw_handle = std::unique_ptr<T, raw_handle_deleter>;

inline constexpr int verbs_mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
inline constexpr std::uint64_t any_access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

/// tcp's entries for `port` on 127.0.0.1, or null.
raw_handle<fi_info> get_tcp_info(std::uint16_t port, std::uint64_t flags, int mr_mode = verbs_mr_mode,
                                 bool requests_hmem = false);

struct raw_options {
  std::size_t depth = 16;  ///< The transmit and the receive queue size.
  std::size_t queue_size = 64;
  std::uint64_t bind_flags = 0;
  bool requests_hmem = false;
};

/// One endpoint with its own fabric and a registered buffer. Failures and timeouts throw.
class raw_endpoint {
 public:
  explicit raw_endpoint(const raw_options& options = {}) : options_(options) {}

  // The steps of connection setup, in order.
  std::uint16_t listen();
  void connect(std::uint16_t port, std::string_view private_data = {});
  raw_handle<fi_info> wait_for_request();
  void open_endpoint(fi_info& info);
  void accept(std::string_view private_data = {});
  void wait_for_event(std::uint32_t event);

  /// Returns the error entry of a rejected `connect`.
  fi_eq_err_entry wait_for_rejection();

  /// `err` is 0 for a successful completion.
  fi_cq_err_entry wait_for_completion();

  [[nodiscard]] raw_handle<fid_mr> register_memory(std::string& memory, std::uint64_t access) const;

  // Each uses the first `size` bytes of `bytes`.
  ssize_t send(std::size_t size, void* context = nullptr);
  ssize_t receive(std::size_t size, void* context = nullptr);
  ssize_t write(std::size_t size, const raw_endpoint& target, void* context = nullptr);
  ssize_t read(std::size_t size, const raw_endpoint& target, void* context = nullptr);

  [[nodiscard]] fid_ep* get_ep() const { return endpoint.get(); }
  [[nodiscard]] void* get_descriptor() const { return fi_mr_desc(region.get()); }
  [[nodiscard]] std::uint64_t get_key() const { return fi_mr_key(region.get()); }
  [[nodiscard]] std::uint64_t get_address() const { return reinterpret_cast<std::uintptr_t>(bytes.data()); }

  /// Another endpoint in this process that must make progress while this one waits.
  raw_endpoint* other = nullptr;

  std::string bytes = std::string(4096, '.');
  raw_handle<fid_fabric> fabric;
  raw_handle<fid_eq> events;
  raw_handle<fid_domain> domain;
  raw_handle<fid_cq> queue;
  raw_handle<fid_mr> region;
  raw_handle<fid_pep> listener;
  raw_handle<fid_ep> endpoint;

 private:
  void open_fabric(const fi_info& info);
  void make_progress();
  void poll_until(const std::function<bool()>& condition);

  raw_options options_;
};

/// Parameters of the handshake between two endpoints.
struct raw_handshake {
  std::string request;
  std::string acceptance;
  std::size_t early_receives = 0;  ///< Receives of 100 bytes that the server posts before it accepts.
};

/// Connects two endpoints in this process.
void connect_raw_pair(raw_endpoint& client, raw_endpoint& server, const raw_handshake& handshake = {});

/// Starts with a NIC with default settings, and fails on any violation that the test does not take.
class NicTest : public testing::Test {
 protected:
  NicTest() { strict_nic::emulate_nic(); }

  violation_collector violations;
};

class NicPairTest : public NicTest {
 protected:
  explicit NicPairTest(const strict_nic::settings& nic_settings = {}) {
    strict_nic::emulate_nic(nic_settings);
    connect_raw_pair(client, server);
  }

  raw_endpoint client;
  raw_endpoint server;
};

}  // namespace weft::test
