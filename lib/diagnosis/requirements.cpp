#include "diagnosis/requirements.hpp"

#include <bit>
#include <cstdint>
#include <utility>

#include "base/text.hpp"
#include "diagnosis/messages.hpp"

namespace weft::detail::ofi {
namespace {

template <class Function>
void for_each_bit(std::uint64_t bits, Function function) {
  for (std::uint64_t bit = 1; bit != 0; bit <<= 1U) {
    if ((bits & bit) != 0) function(bit);
  }
}

std::string get_bit_name(std::uint64_t bit, fi_type type) {
  const std::string name = format_fabric_value(bit, type);
  return name.empty() ? "bit " + std::to_string(std::countr_zero(bit)) : name;
}

std::string format_number(std::uint64_t value) { return std::to_string(value); }
std::string format_name(const char* name) { return quoted(name != nullptr ? name : ""); }

// `caps` and `mode` are fields of `fi_info` and of three of its attribute structs.
template <class Function>
void for_each_part(const fi_info& info, Function function) {
  if (info.tx_attr != nullptr) function(*info.tx_attr);
  if (info.rx_attr != nullptr) function(*info.rx_attr);
  if (info.domain_attr != nullptr) function(*info.domain_attr);
}

class requirement_collector {
 public:
  explicit requirement_collector(const fi_info& hints) : hints_(hints) {}

  std::vector<requirement> take_requirements() { return std::move(requirements_); }

  void add_capabilities() {
    std::uint64_t caps = hints_.caps;
    for_each_part(hints_, [&](const auto& part) { caps |= part.caps; });
    for_each_bit(caps, [&](std::uint64_t bit) {
      add_requirement(cause::capability, get_bit_name(bit, FI_TYPE_CAPS), [bit](fi_info& info) {
        info.caps &= ~bit;
        for_each_part(info, [bit](auto& part) { part.caps &= ~bit; });
      });
    });
  }

  void add_modes() {
    std::uint64_t modes = hints_.mode;
    for_each_part(hints_, [&](const auto& part) { modes &= part.mode != 0 ? part.mode : modes; });
    for_each_bit(~modes, [&](std::uint64_t bit) {
      if (format_fabric_value(bit, FI_TYPE_MODE).empty()) return;
      add_requirement(cause::mode, format_fabric_value(bit, FI_TYPE_MODE), [bit](fi_info& info) {
        info.mode |= bit;
        for_each_part(info, [bit](auto& part) { part.mode |= part.mode != 0 ? bit : 0; });
      });
    });
  }

  // A legacy mode excludes all mode bits, so adding any bit clears it. Its requirement comes last, because it can be
  // kept only if no bit had to be added.
  void add_mr_modes() {
    if (hints_.domain_attr == nullptr) return;
    const int modes = hints_.domain_attr->mr_mode;
    const auto allow_bits = [](int bits) {
      return
          [bits](fi_info& info) { info.domain_attr->mr_mode = (info.domain_attr->mr_mode | bits) & ~legacy_mr_modes; };
    };
    for_each_bit(static_cast<unsigned>(all_mr_modes & ~modes), [&](std::uint64_t bit) {
      const std::string name = format_fabric_value(static_cast<int>(bit), FI_TYPE_MR_MODE);
      if (!name.empty()) add_requirement(cause::mr_mode, name, allow_bits(static_cast<int>(bit)));
    });
    if ((modes & legacy_mr_modes) != 0)
      add_requirement(cause::mr_mode, format_fabric_value(modes & legacy_mr_modes, FI_TYPE_MR_MODE), allow_bits(0));
  }

  void add_address_format() {
    if (hints_.addr_format == FI_FORMAT_UNSPEC) return;
    requirement& added =
        add_requirement(cause::attribute, "addr_format", [](fi_info& info) { info.addr_format = FI_FORMAT_UNSPEC; });
    added.format_offered_value = [](const fi_info& info) {
      return format_fabric_value(info.addr_format, FI_TYPE_ADDR_FORMAT);
    };
    added.requested_value = added.format_offered_value(hints_);
  }

  /// Adds a requirement for a `field` in which zero or null means unspecified. Returns null if it is unspecified.
  template <class Part, class Value, class Format>
  requirement* add_value(const char* subject, Part* fi_info::* part, Value Part::* field, Format format,
                         cause kind = cause::attribute) {
    if (hints_.*part == nullptr || (hints_.*part)->*field == Value{}) return nullptr;
    requirement& added = add_requirement(kind, subject, [=](fi_info& info) { (info.*part)->*field = Value{}; });
    added.format_offered_value = [=](const fi_info& info) { return format((info.*part)->*field); };
    added.requested_value = added.format_offered_value(hints_);
    return &added;
  }

  template <class Part, class Value>
  void add_enum(const char* subject, Part* fi_info::* part, Value Part::* field, fi_type type) {
    add_value(subject, part, field, [type](Value enumerator) { return format_fabric_value(enumerator, type); });
  }

  template <class Part>
  void add_flags(const char* subject, Part* fi_info::* part, std::uint64_t Part::* field, fi_type type) {
    if (hints_.*part == nullptr) return;
    for_each_bit((hints_.*part)->*field, [&](std::uint64_t bit) {
      add_requirement(cause::attribute, subject, [=](fi_info& info) { (info.*part)->*field &= ~bit; }).requested_value =
          get_bit_name(bit, type);
    });
  }

  template <class Part>
  void add_size(const char* subject, Part* fi_info::* part, std::size_t Part::* field) {
    if (requirement* added = add_value(subject, part, field, format_number, cause::size_limit))
      added->get_size_field = [=](const fi_info& info) -> std::size_t& { return (info.*part)->*field; };
  }

  /// Adds a requirement for a `field` that holds a count or `FI_SHARED_CONTEXT`.
  void add_context_count(const char* subject, std::size_t fi_ep_attr::* field) {
    if (hints_.ep_attr != nullptr && hints_.ep_attr->*field == FI_SHARED_CONTEXT) {
      add_requirement(cause::attribute, subject, [=](fi_info& info) { info.ep_attr->*field = 0; }).requested_value =
          "FI_SHARED_CONTEXT";
    } else {
      add_size(subject, &fi_info::ep_attr, field);
    }
  }

 private:
  requirement& add_requirement(cause kind, std::string subject, std::function<void(fi_info&)> relax) {
    return requirements_.emplace_back(
        requirement{.kind = kind, .subject = std::move(subject), .relax = std::move(relax)});
  }

  const fi_info& hints_;
  std::vector<requirement> requirements_;
};

}  // namespace

std::vector<requirement> collect_requirements(const fi_info& hints) {
  constexpr auto tx = &fi_info::tx_attr;
  constexpr auto rx = &fi_info::rx_attr;
  constexpr auto ep = &fi_info::ep_attr;
  constexpr auto domain = &fi_info::domain_attr;
  requirement_collector collector(hints);
  collector.add_value("domain_attr.name", domain, &fi_domain_attr::name, format_name, cause::unknown_interface);
  collector.add_capabilities();

  collector.add_value("fabric_attr.name", &fi_info::fabric_attr, &fi_fabric_attr::name, format_name);
  collector.add_value("fabric_attr.prov_version", &fi_info::fabric_attr, &fi_fabric_attr::prov_version, format_version);
  collector.add_address_format();
  collector.add_enum("ep_attr.protocol", ep, &fi_ep_attr::protocol, FI_TYPE_PROTOCOL);
  collector.add_value("ep_attr.protocol_version", ep, &fi_ep_attr::protocol_version, format_number);
  collector.add_value("ep_attr.mem_tag_format", ep, &fi_ep_attr::mem_tag_format, format_number);
  collector.add_value("ep_attr.auth_key_size", ep, &fi_ep_attr::auth_key_size, format_number);
  collector.add_value("domain_attr.auth_key_size", domain, &fi_domain_attr::auth_key_size, format_number);
  collector.add_enum("domain_attr.threading", domain, &fi_domain_attr::threading, FI_TYPE_THREADING);
  collector.add_enum("domain_attr.control_progress", domain, &fi_domain_attr::control_progress, FI_TYPE_PROGRESS);
  collector.add_enum("domain_attr.data_progress", domain, &fi_domain_attr::data_progress, FI_TYPE_PROGRESS);
  collector.add_enum("domain_attr.av_type", domain, &fi_domain_attr::av_type, FI_TYPE_AV_TYPE);
  collector.add_value("domain_attr.resource_mgmt", domain, &fi_domain_attr::resource_mgmt, [](fi_resource_mgmt value) {
    return value == FI_RM_ENABLED ? "FI_RM_ENABLED" : "FI_RM_DISABLED";
  });
  collector.add_flags("tx_attr.op_flags", tx, &fi_tx_attr::op_flags, FI_TYPE_OP_FLAGS);
  collector.add_flags("rx_attr.op_flags", rx, &fi_rx_attr::op_flags, FI_TYPE_OP_FLAGS);
  collector.add_flags("tx_attr.msg_order", tx, &fi_tx_attr::msg_order, FI_TYPE_MSG_ORDER);
  collector.add_flags("rx_attr.msg_order", rx, &fi_rx_attr::msg_order, FI_TYPE_MSG_ORDER);
  collector.add_flags("tx_attr.comp_order", tx, &fi_tx_attr::comp_order, FI_TYPE_MSG_ORDER);
  collector.add_flags("rx_attr.comp_order", rx, &fi_rx_attr::comp_order, FI_TYPE_MSG_ORDER);

  collector.add_context_count("ep_attr.tx_ctx_cnt", &fi_ep_attr::tx_ctx_cnt);
  collector.add_context_count("ep_attr.rx_ctx_cnt", &fi_ep_attr::rx_ctx_cnt);
  collector.add_size("ep_attr.max_msg_size", ep, &fi_ep_attr::max_msg_size);
  collector.add_size("ep_attr.max_order_raw_size", ep, &fi_ep_attr::max_order_raw_size);
  collector.add_size("ep_attr.max_order_war_size", ep, &fi_ep_attr::max_order_war_size);
  collector.add_size("ep_attr.max_order_waw_size", ep, &fi_ep_attr::max_order_waw_size);
  collector.add_size("tx_attr.size", tx, &fi_tx_attr::size);
  collector.add_size("rx_attr.size", rx, &fi_rx_attr::size);
  collector.add_size("tx_attr.inject_size", tx, &fi_tx_attr::inject_size);
  collector.add_size("tx_attr.iov_limit", tx, &fi_tx_attr::iov_limit);
  collector.add_size("rx_attr.iov_limit", rx, &fi_rx_attr::iov_limit);
  collector.add_size("tx_attr.rma_iov_limit", tx, &fi_tx_attr::rma_iov_limit);
  collector.add_size("rx_attr.total_buffered_recv", rx, &fi_rx_attr::total_buffered_recv);
  collector.add_size("domain_attr.mr_key_size", domain, &fi_domain_attr::mr_key_size);
  collector.add_size("domain_attr.cq_data_size", domain, &fi_domain_attr::cq_data_size);
  collector.add_size("domain_attr.cq_cnt", domain, &fi_domain_attr::cq_cnt);
  collector.add_size("domain_attr.ep_cnt", domain, &fi_domain_attr::ep_cnt);
  collector.add_size("domain_attr.tx_ctx_cnt", domain, &fi_domain_attr::tx_ctx_cnt);
  collector.add_size("domain_attr.rx_ctx_cnt", domain, &fi_domain_attr::rx_ctx_cnt);
  collector.add_size("domain_attr.max_ep_tx_ctx", domain, &fi_domain_attr::max_ep_tx_ctx);
  collector.add_size("domain_attr.max_ep_rx_ctx", domain, &fi_domain_attr::max_ep_rx_ctx);
  collector.add_size("domain_attr.max_ep_stx_ctx", domain, &fi_domain_attr::max_ep_stx_ctx);
  collector.add_size("domain_attr.max_ep_srx_ctx", domain, &fi_domain_attr::max_ep_srx_ctx);
  collector.add_size("domain_attr.cntr_cnt", domain, &fi_domain_attr::cntr_cnt);
  collector.add_size("domain_attr.mr_iov_limit", domain, &fi_domain_attr::mr_iov_limit);
  collector.add_size("domain_attr.mr_cnt", domain, &fi_domain_attr::mr_cnt);
  collector.add_size("domain_attr.max_err_data", domain, &fi_domain_attr::max_err_data);

  collector.add_modes();
  collector.add_mr_modes();
  return collector.take_requirements();
}

}  // namespace weft::detail::ofi
