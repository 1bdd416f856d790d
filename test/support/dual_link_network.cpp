#include "support/dual_link_network.hpp"

#include <gtest/gtest.h>

#include "support/provider.hpp"

namespace weft::test {
namespace {

std::string get_interface_name(std::size_t index) { return "roce" + std::to_string(index); }

std::vector<std::string> restrict_to_ports(const std::vector<std::string>& ports, std::vector<std::string> command) {
  command.insert(command.begin(), {"env", "WEFT_INTERFACES=" + ports[0] + "," + ports[1]});
  return command;
}

}  // namespace

std::string dual_link_network::get_skip_reason() {
  return uses_verbs() ? std::string() : network_namespace::get_skip_reason();
}

std::string dual_link_network::get_server_host(std::size_t link_index) {
  return "192.168." + std::to_string(link_index + 1) + ".17";
}
std::string dual_link_network::get_client_host(std::size_t link_index) {
  return "192.168." + std::to_string(link_index + 1) + ".18";
}

std::vector<std::string> dual_link_network::get_server_ports() {
  if (uses_verbs()) return {"rxe0", "rxe1"};
  return {get_interface_name(0), get_interface_name(1)};
}

std::vector<std::string> dual_link_network::get_client_ports() {
  if (uses_verbs()) return {"rxe2", "rxe3"};
  return {get_interface_name(0), get_interface_name(1)};
}

dual_link_network::dual_link_network() {
  if (uses_verbs()) return;
  namespaces_ = std::make_unique<namespace_pair>();
  for (std::size_t link_index = 0; link_index < link_count; ++link_index) {
    namespaces_->server.add_veth_link(namespaces_->client, get_interface_name(link_index),
                                      get_server_host(link_index) + "/24", get_client_host(link_index) + "/24");
  }
}

dual_link_network::~dual_link_network() {
  if (namespaces_) return;
  try {
    for (const std::size_t link_index : std::set(impaired_links_)) restore_link(link_index);
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
}

process dual_link_network::start_server(const std::vector<std::string>& command) const {
  const auto restricted_command = restrict_to_ports(get_server_ports(), command);
  return namespaces_ ? namespaces_->server.start(restricted_command) : process(restricted_command);
}

process dual_link_network::start_client(const std::vector<std::string>& command) {
  return process(restrict_to_ports(get_client_ports(), command));
}

void dual_link_network::cut_link(std::size_t link_index) {
  impaired_links_.insert(link_index);
  // A queue of length 0 drops everything on every kernel; not all kernels have netem.
  apply_qdisc(link_index, "replace", namespaces_ ? "pfifo limit 0" : "netem loss 100%");
}

void dual_link_network::flush_server_neighbour(std::size_t link_index) const {
  run_shell("ip neighbour flush nud all to " + get_server_host(link_index) + " dev " +
            get_interface_name(namespaces_ ? link_index : link_index + link_count));
}

void dual_link_network::throttle_link(std::size_t link_index, unsigned megabits_per_second) {
  impaired_links_.insert(link_index);
  const std::string rate = "rate " + std::to_string(megabits_per_second) + "mbit";
  apply_qdisc(link_index, "replace", namespaces_ ? "tbf burst 32k latency 50ms " + rate : "netem " + rate);
}

void dual_link_network::restore_link(std::size_t link_index) {
  impaired_links_.erase(link_index);
  apply_qdisc(link_index, "delete", "");
  if (namespaces_) return flush_server_neighbour(link_index);
  run_shell("ip neighbour replace " + get_server_host(link_index) + " lladdr 02:00:00:00:00:0" +
            std::to_string(link_index) + " dev " + get_interface_name(link_index + link_count));
}

void dual_link_network::apply_qdisc(std::size_t link_index, const std::string& action, const std::string& qdisc) const {
  const auto make_command = [&](std::size_t interface_index) {
    return "tc qdisc " + action + " dev " + get_interface_name(interface_index) + " root " + qdisc;
  };
  if (!namespaces_) return run_shell(make_command(link_index) + "; " + make_command(link_index + link_count));
  namespaces_->server.run(make_command(link_index));
  namespaces_->client.run(make_command(link_index));
}

}  // namespace weft::test
