#include "common/json.hpp"

#include <boost/json/array.hpp>
#include <boost/json/object.hpp>

#include <string_view>
#include <vector>

#include "report.hpp"

namespace doctor {
namespace {

namespace json = boost::json;

template <class Item>
json::array to_json(const std::vector<Item>& items);

json::string to_json(std::string_view text) { return json::string(text.data(), text.size()); }

json::object to_json(const weft::diagnosis::finding& finding) {
  return {{"cause", to_json(to_string(finding.kind))},
          {"subjects", to_json(finding.subjects)},
          {"problem", finding.problem},
          {"cure", finding.cure}};
}

json::object to_json(const weft::diagnosis::verdict& verdict) {
  return {{"provider", verdict.provider},
          {"matches", verdict.matches()},
          {"domains", to_json(verdict.domains)},
          {"findings", to_json(verdict.findings)}};
}

json::object to_json(const weft::nic_port& port) {
  return {{"interface", port.interface}, {"device", port.device}, {"number", port.number},
          {"link", port.link},           {"state", port.state},   {"addresses", to_json(port.addresses)}};
}

json::object to_json(const weft::provider_abilities& abilities) {
  return {{"provider", abilities.provider},         {"connected", abilities.connected},
          {"connectionless", !abilities.connected}, {"rma", abilities.rma},
          {"atomics", abilities.atomics},           {"sleeps_when_idle", abilities.sleeps_when_idle},
          {"domains", to_json(abilities.domains)}};
}

json::object to_json(const weft::survey::notice& notice) { return {{"topic", notice.topic}, {"text", notice.text}}; }

json::object to_json(const shared_memory_check& check) { return {{"works", check.works}, {"reason", check.reason}}; }

json::object to_json(const credentials_check& check) {
  return {{"description", check.description},
          {"encrypt_data", check.encrypts_data},
          {"passed", check.error.empty()},
          {"error", check.error}};
}

json::object to_json(const port_test& test) {
  return {{"provider", test.provider},
          {"port", test.port},
          {"address", test.address},
          {"passed", test.error.empty()},
          {"error", test.error}};
}

json::object to_json(const peer_check::step& step) {
  return {{"name", step.name}, {"passed", step.error.empty()}, {"error", step.error}};
}

json::object to_json(const peer_check& check) {
  return {{"server", check.server},        {"here", check.local_description}, {"there", check.remote_description},
          {"steps", to_json(check.steps)}, {"zero_copy", check.zero_copy},    {"log", to_json(check.log)}};
}

template <class Item>
json::array to_json(const std::vector<Item>& items) {
  json::array array;
  for (const Item& item : items) array.emplace_back(to_json(item));
  return array;
}

}  // namespace

void print_json(const report& result) {
  json::object root;
  root["ok"] = result.ok;
  if (result.machine) {
    root["libfabric"] = result.machine->libfabric_version;
    root["ports"] = to_json(result.machine->ports);
    root["port_findings"] = to_json(result.machine->port_findings);
    root["usable"] = to_json(result.machine->usable);
    root["unusable"] = to_json(result.machine->unusable.verdicts);
    root["known_faults"] = to_json(result.machine->known_faults);
    root["warnings"] = to_json(result.machine->warnings);
  }
  if (result.shared_memory) root["shared_memory"] = to_json(*result.shared_memory);
  if (result.credentials) root["credentials"] = to_json(*result.credentials);
  if (result.request) root["verdicts"] = to_json(result.request->verdicts);
  if (result.port_tests) root["tests"] = to_json(*result.port_tests);
  if (result.peer) root["two_hosts"] = to_json(*result.peer);
  sample::print_json_line(stdout, root);
}

}  // namespace doctor
