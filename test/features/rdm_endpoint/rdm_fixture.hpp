// Fixtures for connectionless endpoints on each available provider.

#pragma once

#include <rdma/fabric.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "support/child_process_entry.hpp"
#include "support/fixture.hpp"
#include "support/settings.hpp"

namespace weft::test {

inline const bool has_small_queues = use_small_rxm_queues();

inline constexpr rdm_options plain_options{.introductions = false};

/// The providers for an endpoint with introductions.
inline std::vector<std::string> get_channel_providers() {
  if (get_channel_provider() != "tcp") return {get_channel_provider()};
  return {"tcp", "shm", "tcp;ofi_rxm"};
}

/// The providers for an endpoint without introductions.
inline std::vector<std::string> get_rdm_providers() {
  if (get_test_provider() != "tcp") return {get_test_provider()};
  // From 1.18 on, tcp has native connectionless endpoints.
  if (FI_VERSION_GE(fi_version(), FI_VERSION(1, 18))) return {"tcp;ofi_rxm", "shm", "tcp"};
  return {"tcp;ofi_rxm", "shm"};
}

inline std::string get_provider_label(const testing::TestParamInfo<std::string>& info) {
  return info.param.ends_with(";ofi_rxm") ? "rxm" : info.param;
}

/// An event loop and fabric for a test or a child process.
class rdm_loop : public fabric_loop {
 public:
  explicit rdm_loop(const fabric_options& options)
      : fabric_loop(options), on_shm(options.provider == "shm"), on_rxm(!on_shm && options.provider != "tcp") {}
  explicit rdm_loop(const std::string& name) : rdm_loop(fabric_options{.provider = name}) {}

  rdm_endpoint open(const rdm_options& options = {}) { return {fabric, get_ephemeral_address(), options}; }

  /// An address at which no endpoint is open.
  address get_unused_address() {
    static int address_count = 0;
    if (!on_shm) return reserve_address();
    return address::parse("fi_ns://weft-test-" + std::to_string(::getpid()) + "-" + std::to_string(++address_count));
  }

  static auto start_send(rdm_endpoint& endpoint, const peer& destination, std::string_view text,
                         std::uint64_t tag = 0) {
    return endpoint.async_send_to(asio::const_buffer(text.data(), text.size()), destination, tag, as_pending);
  }

  void send(rdm_endpoint& endpoint, const peer& destination, std::string_view text, std::uint64_t tag = 0) {
    EXPECT_EQ(wait_for_result(start_send(endpoint, destination, text, tag)), text.size());
  }

  struct received_message : envelope {
    std::string text;
  };

  received_message receive(rdm_endpoint& endpoint, const match& filter = match::any(), std::size_t capacity = 1024) {
    std::string text(capacity, '\0');
    const envelope received = wait_for_result(endpoint.async_receive_from(asio::buffer(text), filter, as_pending));
    text.resize(received.size);
    return {received, std::move(text)};
  }

  peer_event wait_for_event(rdm_endpoint& endpoint) { return wait_for_result(endpoint.async_next_event(as_pending)); }

  const bool on_shm;
  const bool on_rxm;
};

class RdmFixture : public testing::TestWithParam<std::string>, public rdm_loop {
 protected:
  RdmFixture() : rdm_loop(GetParam()) {}

  /// Kills `child` and removes the /dev/shm files that it leaves.
  static void kill_process(process& child) {
    const std::string prefix = "weft-rdm-" + std::to_string(child.id()) + "-";
    child.kill();
    remove_regions(prefix);
  }

  static void remove_regions(const std::string& prefix) {
    for (const auto& file : std::filesystem::directory_iterator("/dev/shm")) {
      std::error_code ec;
      const auto name = file.is_symlink(ec) ? std::filesystem::read_symlink(file, ec) : file.path().filename();
      if (name.string().starts_with(prefix)) std::filesystem::remove(file, ec);
    }
  }
};

}  // namespace weft::test
