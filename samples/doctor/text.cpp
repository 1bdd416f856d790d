#include <weft/printable.hpp>

#include <algorithm>
#include <sstream>
#include <string_view>

#include "common/output.hpp"
#include "report.hpp"

namespace doctor {
namespace {

enum class text_style { plain = 0, heading = 1, bad = 31, good = 32, warning = 33 };

struct cell {
  std::string text;
  text_style style = text_style::plain;
};

using row = std::vector<cell>;

cell make_boolean_cell(bool value) { return value ? cell{"yes", text_style::good} : cell{"no"}; }

std::string join_or_dash(const std::vector<std::string>& texts) {
  return texts.empty() ? "-" : sample::join_texts(texts, " ");
}

class text_writer {
 public:
  explicit text_writer(colour_mode colours) : colours_(colours) {}

  [[nodiscard]] const std::string& get_text() const { return text_; }

  void add_heading(const std::string& title) {
    text_ += (text_.empty() ? "" : "\n") + apply_style({title, text_style::heading}) + '\n';
  }

  void add_table(const std::vector<row>& rows) {
    std::vector<std::size_t> widths(rows.front().size());
    for (const row& cells : rows) {
      for (std::size_t i = 0; i < cells.size(); ++i) widths[i] = std::max(widths[i], cells[i].text.size());
    }
    for (const row& cells : rows) {
      for (std::size_t i = 0; i < cells.size(); ++i) {
        text_ += "  " + apply_style(cells[i]);
        if (i + 1 < cells.size()) text_.append(widths[i] - cells[i].text.size(), ' ');
      }
      text_ += '\n';
    }
  }

  /// Long lines are not wrapped, so that grep matches a whole sentence.
  void add_entry(const cell& label, const std::string& body) {
    text_ += "  " + apply_style(label) + ": " + body + '\n';
  }

 private:
  [[nodiscard]] std::string apply_style(const cell& item) const {
    if (colours_ == colour_mode::off || item.style == text_style::plain) return item.text;
    return sample::format_text("\x1b[{}m{}\x1b[0m", static_cast<int>(item.style), item.text);
  }

  colour_mode colours_;
  std::string text_;
};

void add_ports(text_writer& out, const weft::survey& machine) {
  out.add_heading("NIC ports");
  std::vector<row> rows{{{"interface"}, {"RDMA device"}, {"link"}, {"state"}, {"addresses"}}};
  for (const auto& port : machine.ports) {
    const bool rdma = !port.device.empty();
    rows.push_back({{port.interface.empty() ? "-" : weft::printable(port.interface)},
                    {rdma ? sample::format_text("{} port {}", weft::printable(port.device), port.number) : "-"},
                    {rdma ? port.link : "-"},
                    {port.state, port.is_up() ? text_style::good : text_style::bad},
                    {join_or_dash(port.addresses)}});
  }
  out.add_table(rows);
  for (const auto& finding : machine.port_findings) out.add_entry({"unusable", text_style::bad}, finding.text());
}

void add_providers(text_writer& out, const weft::survey& machine) {
  out.add_heading(sample::format_text("Providers that weft can use (libfabric {})", machine.libfabric_version));
  if (machine.usable.empty()) return out.add_table({{{"none", text_style::bad}}});
  std::vector<row> rows{
      {{"provider"}, {"connected"}, {"connectionless"}, {"RMA"}, {"atomics"}, {"sleeps when idle"}, {"domains"}}};
  for (const auto& abilities : machine.usable) {
    rows.push_back({{abilities.provider},
                    make_boolean_cell(abilities.connected),
                    make_boolean_cell(!abilities.connected),
                    make_boolean_cell(abilities.rma),
                    make_boolean_cell(abilities.atomics),
                    make_boolean_cell(abilities.sleeps_when_idle),
                    {join_or_dash(abilities.domains)}});
  }
  out.add_table(rows);
}

void add_verdicts(text_writer& out, const std::string& title, weft::diagnosis diagnosis, bool matching) {
  std::erase_if(diagnosis.verdicts,
                [&](const weft::diagnosis::verdict& verdict) { return verdict.matches() != matching; });
  if (diagnosis.verdicts.empty()) return;
  out.add_heading(title);
  std::istringstream lines(diagnosis.text());
  for (std::string line; std::getline(lines, line);) {
    const auto colon = line.find(": ");
    out.add_entry({line.substr(0, colon), matching ? text_style::good : text_style::bad}, line.substr(colon + 2));
  }
}

void add_notices(text_writer& out, const std::string& title, const std::vector<weft::survey::notice>& notices) {
  if (!notices.empty()) out.add_heading(title);
  for (const auto& notice : notices) out.add_entry({notice.topic, text_style::warning}, notice.text);
}

void add_shared_memory_check(text_writer& out, const shared_memory_check& result) {
  out.add_heading("Channels and streams between processes of this host");
  const cell label{result.works ? "shared memory" : "no shared memory",
                   result.works ? text_style::good : text_style::warning};
  out.add_entry(label, result.works ? "available" : result.reason);
}

void add_credentials_check(text_writer& out, const credentials_check& result) {
  out.add_heading("TLS credentials");
  out.add_entry({weft::printable(result.description), result.error.empty() ? text_style::good : text_style::bad},
                result.error.empty() ? "passed" : "FAILED: " + result.error);
  out.add_entry({"data"}, result.encrypts_data ? "encrypted" : "encrypted only if the peer asks for it");
}

void add_port_tests(text_writer& out, const std::vector<port_test>& tests) {
  out.add_heading("Connection and transfer on each local port");
  std::vector<row> rows;
  for (const auto& test : tests) {
    const cell outcome =
        test.error.empty() ? cell{"passed", text_style::good} : cell{"FAILED: " + test.error, text_style::bad};
    rows.push_back({{test.provider}, {weft::printable(test.port)}, {test.address}, outcome});
  }
  if (rows.empty()) rows.push_back({{"FAILED: no port is usable for connections", text_style::bad}});
  out.add_table(rows);
}

void add_peer_check(text_writer& out, const peer_check& result) {
  out.add_heading("Channel to weft-doctor --serve at " + result.server);
  if (!result.local_description.empty()) out.add_entry({"this host"}, result.local_description);
  if (!result.remote_description.empty()) out.add_entry({"that host"}, result.remote_description);
  for (const auto& [name, error] : result.steps) {
    out.add_entry({name, error.empty() ? text_style::good : text_style::bad},
                  error.empty() ? "passed" : "FAILED: " + error);
  }
  if (result.steps.back().error.empty()) out.add_entry({"large transfers"}, result.zero_copy ? "zero-copy" : "copied");
  for (const std::string& line : result.log) out.add_entry({"log", text_style::warning}, line);
}

}  // namespace

std::string to_text(const report& result, colour_mode colours) {
  text_writer out(colours);
  if (result.machine) {
    add_ports(out, *result.machine);
    add_providers(out, *result.machine);
    add_verdicts(out, "Providers that weft cannot use", result.machine->unusable, false);
    if (result.shared_memory) add_shared_memory_check(out, *result.shared_memory);
    add_notices(out, "Known faults of this version", result.machine->known_faults);
    add_notices(out, "Warnings", result.machine->warnings);
  }
  if (result.request) {
    add_verdicts(out, "The request can be met", *result.request, true);
    add_verdicts(out, result.request->satisfied() ? "Providers that do not match" : "The request cannot be met",
                 *result.request, false);
  }
  if (result.credentials) add_credentials_check(out, *result.credentials);
  if (result.port_tests) add_port_tests(out, *result.port_tests);
  if (result.peer) add_peer_check(out, *result.peer);
  return out.get_text();
}

}  // namespace doctor
