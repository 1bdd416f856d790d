#include "request.hpp"

#include <weft/printable.hpp>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <cstring>
#include <map>
#include <new>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "common/address.hpp"
#include "common/output.hpp"

namespace doctor {
namespace {

using name_table = std::map<std::string, std::uint64_t>;

// The names come from the loaded libfabric, so they match its version.
template <class Value>
void add_table_entry(name_table& table, Value value, fi_type type) {
  std::array<char, 256> name{};
  fi_tostr_r(name.data(), name.size(), &value, type);
  if (std::string_view(name.data()).starts_with("FI_")) table.emplace(name.data(), value);
}

template <class Value>
name_table make_flag_table(fi_type type) {
  name_table table;
  for (Value bit = 1; bit != 0; bit <<= 1U) add_table_entry(table, bit, type);
  return table;
}

name_table make_enum_table(fi_type type) {
  name_table table;
  for (std::uint32_t value = 0; value < 64; ++value) add_table_entry(table, value, type);
  return table;
}

std::uint64_t parse_constant(const name_table& table, const std::string& option, const std::string& text) {
  std::string word = text;
  std::ranges::transform(word, word.begin(), [](unsigned char character) { return std::toupper(character); });
  if (word == "0") return 0;
  if (word == "FI_ATOMICS") word.pop_back();
  std::vector<std::string> names;
  for (const auto& [name, value] : table) names.push_back(name);
  // Prefixes are optional: msg for FI_MSG, rdm for FI_EP_RDM.
  for (const char* prefix : {"", "FI_", "FI_EP_", "FI_MR_", "FI_PROGRESS_", "FI_THREAD_", "FI_ORDER_"}) {
    if (const auto entry = table.find(prefix + word); entry != table.end()) return entry->second;
  }
  throw sample::usage_error(sample::format_text("{}: \"{}\" is not one of {}", option, weft::printable(text),
                                                sample::join_texts(names, ", ")));
}

template <class Value>
void add_flags_option(sample::command& options, const std::string& names, Value& field, name_table table,
                      const std::string& help) {
  const sample::option_callback<std::string> set_field =
      [&field, table, option = names.substr(names.rfind(',') + 1)](std::string text) {
        std::ranges::replace_if(text, [](char character) { return character == '|' || character == ','; }, ' ');
        std::istringstream list(text);
        std::uint64_t value = 0;
        for (std::string word; list >> word;) value |= parse_constant(table, option, word);
        field = static_cast<Value>(value);
      };
  options.add_option(names, set_field, help).set_type_name("A|B").join_occurrences();
}

template <class Value>
void add_enum_option(sample::command& options, const std::string& names, Value& field, fi_type type,
                     const std::string& help) {
  const sample::option_callback<std::string> set_field =
      [&field, type, option = names.substr(names.rfind(',') + 1)](const std::string& word) {
        field = static_cast<Value>(parse_constant(make_enum_table(type), option, word));
      };
  options.add_option(names, set_field, help).set_type_name("NAME");
}

void add_size_option(sample::command& options, const std::string& name, std::size_t& field, const std::string& help) {
  options.add_option(name, &field, help).parse_as_size(0).check_non_negative();
}

// fi_freeinfo frees the names.
void add_name_option(sample::command& options, const std::string& names, char*& field, std::string* copy,
                     const std::string& help) {
  const sample::option_callback<std::string> set_field = [&field, copy](const std::string& name) {
    if (!name.empty()) field = strdup(name.c_str());
    if (copy != nullptr) *copy = name;
  };
  options.add_option(names, set_field, help).set_type_name("NAME");
}

const char* c_str_or_null(const std::string& text) { return text.empty() ? nullptr : text.c_str(); }

}  // namespace

request::request(sample::command& command_line)
    : options_(command_line.add_group("Hints", "Constants are case-insensitive, and separated by | or commas")),
      hints_(fi_allocinfo(), fi_freeinfo) {
  if (!hints_) throw std::bad_alloc();
  fi_info& hints = *hints_;
  fi_domain_attr& domain = *hints.domain_attr;
  hints.mode = domain.mode = ~std::uint64_t{0};
  domain.mr_mode = 0xfffc;  // All bits except FI_MR_BASIC and FI_MR_SCALABLE, which exclude the rest.

  sample::command& options = options_;
  add_name_option(options, "-p,--provider", hints.fabric_attr->prov_name, &provider_,
                  "Provider, such as tcp, verbs or 'verbs;ofi_rxm'");
  add_name_option(options, "-d,--domain", domain.name, &domain_, "An RDMA device or a network interface");
  add_name_option(options, "-f,--fabric", hints.fabric_attr->name, nullptr, "The fabric's name");
  add_enum_option(options, "-t,--ep-type,--ep_type", hints.ep_attr->type, FI_TYPE_EP_TYPE, "FI_EP_MSG, FI_EP_RDM, ...");
  add_flags_option(options, "-c,--caps", hints.caps, make_flag_table<std::uint64_t>(FI_TYPE_CAPS), "FI_MSG|FI_RMA|...");
  add_flags_option(options, "-m,--mode", hints.mode, make_flag_table<std::uint64_t>(FI_TYPE_MODE),
                   "FI_CONTEXT|..., or 0 (default: all)");
  add_flags_option(options, "--mr-mode,--mr_mode", domain.mr_mode, make_flag_table<std::uint32_t>(FI_TYPE_MR_MODE),
                   "FI_MR_LOCAL|..., or 0 (default: all)");
  add_enum_option(options, "-a,--addr-format,--addr_format", hints.addr_format, FI_TYPE_ADDR_FORMAT,
                  "FI_SOCKADDR_IN, ...");
  const sample::option node =
      options.add_option("-n,--node", &node_, "The destination's HOST or HOST:PORT; nothing is sent to it");
  options.add_option("-s,--src-addr,--src_addr", &source_, "The source's HOST or HOST:PORT").exclude(node);
  options.add_option("-P,--port", &port_, "The port number").check_port_number();
  add_enum_option(options, "--progress,--data-progress,--data_progress", domain.data_progress, FI_TYPE_PROGRESS,
                  "FI_PROGRESS_AUTO or FI_PROGRESS_MANUAL");
  add_enum_option(options, "--control-progress,--control_progress", domain.control_progress, FI_TYPE_PROGRESS,
                  "As --progress");
  add_enum_option(options, "--threading", domain.threading, FI_TYPE_THREADING, "FI_THREAD_SAFE, ...");
  add_flags_option(options, "--op-flags,--op_flags", hints.tx_attr->op_flags,
                   make_flag_table<std::uint64_t>(FI_TYPE_OP_FLAGS), "tx_attr.op_flags: FI_DELIVERY_COMPLETE|...");
  add_flags_option(options, "--msg-order,--msg_order", hints.tx_attr->msg_order,
                   make_flag_table<std::uint64_t>(FI_TYPE_MSG_ORDER), "tx_attr.msg_order: FI_ORDER_SAS|...");
  add_size_option(options, "--tx-size,--tx_size", hints.tx_attr->size, "Length of the send queue");
  add_size_option(options, "--rx-size,--rx_size", hints.rx_attr->size, "Length of the receive queue");
  add_size_option(options, "--iov-limit,--iov_limit", hints.tx_attr->iov_limit, "Maximum number of buffers per send");
  add_size_option(options, "--inject-size,--inject_size", hints.tx_attr->inject_size, "Bytes");
  add_size_option(options, "--max-msg-size,--max_msg_size", hints.ep_attr->max_msg_size, "Bytes");
  add_size_option(options, "--cq-data-size,--cq_data_size", domain.cq_data_size, "Bytes");
}

weft::diagnosis request::diagnose() const {
  // The oldest API version that weft supports. It still accepts the legacy mode bits.
  constexpr std::uint32_t version = FI_VERSION(1, 17);
  const std::uint64_t flags = source_.empty() ? 0 : FI_SOURCE;
  std::string host = source_.empty() ? node_ : source_;
  std::string port = port_;
  if (sample::has_port(host)) {
    if (!port.empty()) throw std::runtime_error("specify the port in HOST:PORT or with --port, but not in both");
    const auto address = weft::address::parse(host);
    host = address.host();
    port = std::to_string(address.port());
  } else if (!host.empty() && !host.contains("://")) {  // A provider may define its own scheme.
    host = weft::address(host, 0).host();
  }
  return weft::diagnose(version, c_str_or_null(host), c_str_or_null(port), flags, hints_.get());
}

}  // namespace doctor
