#pragma once

#include <cstddef>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "support/network.hpp"

namespace weft::test {

/// A server host and a client host joined by two links that can be cut: those of test/softroce-vm on verbs, otherwise
/// two veth pairs between network namespaces. The constructing thread is on the client host until destruction.
class dual_link_network {
 public:
  static constexpr std::size_t link_count = 2;

  /// The reason why the network cannot be created, or an empty string.
  static std::string get_skip_reason();

  static std::string get_server_host(std::size_t link_index);
  static std::string get_client_host(std::size_t link_index);

  /// For `fabric_options::interfaces`. In the VM, traffic crosses the links only if each side uses only its own ports.
  static std::vector<std::string> get_server_ports();
  static std::vector<std::string> get_client_ports();

  dual_link_network();
  dual_link_network(const dual_link_network&) = delete;
  dual_link_network& operator=(const dual_link_network&) = delete;
  ~dual_link_network();

  /// Both start a weft program that is restricted to the ports of its host.
  [[nodiscard]] process start_server(const std::vector<std::string>& command) const;
  [[nodiscard]] static process start_client(const std::vector<std::string>& command);

  /// Silently drops every packet in both directions.
  void cut_link(std::size_t link_index);
  /// Removes the server's address on link `link_index` from the client's neighbour table.
  void flush_server_neighbour(std::size_t link_index) const;
  void throttle_link(std::size_t link_index, unsigned megabits_per_second);
  void restore_link(std::size_t link_index);

 private:
  struct namespace_pair {
    network_namespace server;
    network_namespace client;
    network_namespace::entry_guard client_scope = client.enter();
  };

  void apply_qdisc(std::size_t link_index, const std::string& action, const std::string& qdisc) const;

  std::unique_ptr<namespace_pair> namespaces_;
  std::set<std::size_t> impaired_links_;
};

}  // namespace weft::test

#define SKIP_WITHOUT_DUAL_LINK_NETWORK()                                                                        \
  if (const std::string skip_reason = ::weft::test::dual_link_network::get_skip_reason(); !skip_reason.empty()) \
  GTEST_SKIP() << skip_reason
