#include "diagnosis/relaxation.hpp"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "base/text.hpp"
#include "diagnosis/messages.hpp"
#include "diagnosis/requirements.hpp"

namespace weft::detail::ofi {
namespace {

fi_ep_type get_requested_type(const fi_info& hints) {
  return hints.ep_attr != nullptr ? hints.ep_attr->type : FI_EP_UNSPEC;
}

// The search for one endpoint type. Within a type a provider checks each requirement independently, so a minimal set is
// also the smallest. The search relaxes all requirements, then restores them by bisection.
class relaxation {
 public:
  relaxation(const probe& provider, const fi_info& hints, std::span<const requirement> requirements, fi_ep_type type)
      : provider_(&provider), hints_(&hints), type_(type) {
    for (const requirement& item : requirements) relaxed_.push_back(&item);
    is_feasible_ = static_cast<bool>(query_relaxed());
    // Restore one kind at a time, because a partial set of mr_mode bits can fail where the empty set matches.
    while (is_feasible_ && !requirements.empty()) {
      const auto end = std::ranges::find_if(requirements,
                                            [&](const requirement& item) { return item.kind != requirements[0].kind; });
      restore_requirements({requirements.begin(), end});
      requirements = {end, requirements.end()};
    }
  }

  [[nodiscard]] bool is_feasible() const noexcept { return is_feasible_; }

  // The mr_mode bits count as one change. Otherwise dropping RMA would rank above setting the bits that it needs.
  [[nodiscard]] std::size_t count_changes() const {
    const std::size_t bits = get_subjects(cause::mr_mode).size();
    return relaxed_.size() - bits + std::min<std::size_t>(bits, 1) + (has_changed_type() ? 1 : 0);
  }

  [[nodiscard]] std::vector<finding> get_findings(const query_result& all_entries) const {
    std::vector<finding> result;
    if (has_changed_type()) result.push_back(explain_endpoint_type(all_entries));
    if (const auto caps = get_subjects(cause::capability); !caps.empty()) {
      result.push_back({cause::capability, caps,
                        "it lacks " + format_list(caps) + " on " + format_fabric_value(type_, FI_TYPE_EP_TYPE),
                        "Remove " + join(caps, "|") + " from caps"});
    }
    if (const auto modes = get_subjects(cause::mode); !modes.empty()) {
      result.push_back({cause::mode, modes, "it needs " + format_list(modes) + ", which is not set in mode",
                        "Add " + join(modes, "|") + " to mode, and follow the rules that fi_getinfo(3) gives for it"});
    }
    if (!get_subjects(cause::mr_mode).empty()) result.push_back(explain_mr_mode());
    const query_result relaxed = query_relaxed();
    for (const requirement* item : relaxed_) {
      if (item->kind == cause::size_limit) result.push_back(explain_size_limit(*item));
      if (item->kind == cause::attribute) result.push_back(explain_attribute(*item, relaxed));
      if (item->kind == cause::unknown_interface) result.push_back(explain_domain(*item, relaxed));
    }
    return result;
  }

 private:
  [[nodiscard]] query_result query_relaxed(const std::function<void(fi_info&)>& modify_hints = {}) const {
    trial_hints trial(*hints_);
    if (trial->ep_attr != nullptr) trial->ep_attr->type = type_;
    for (const requirement* item : relaxed_) item->relax(*trial);
    if (modify_hints) modify_hints(*trial);
    return provider_->query_entries(*trial);
  }

  void restore_requirements(std::span<const requirement> subset) {
    const auto previous = relaxed_;
    std::erase_if(relaxed_, [&](const requirement* item) { return item >= &subset.front() && item <= &subset.back(); });
    if (query_relaxed()) return;
    relaxed_ = previous;
    if (subset.size() == 1) return;
    restore_requirements(subset.first(subset.size() / 2));
    restore_requirements(subset.subspan(subset.size() / 2));
  }

  [[nodiscard]] bool has_changed_type() const {
    return get_requested_type(*hints_) != FI_EP_UNSPEC && get_requested_type(*hints_) != type_;
  }

  [[nodiscard]] std::vector<std::string> get_subjects(cause kind) const {
    std::vector<std::string> names;
    for (const requirement* item : relaxed_) {
      if (item->kind == kind) names.push_back(item->subject);
    }
    return names;
  }

  [[nodiscard]] finding explain_endpoint_type(const query_result& all_entries) const {
    const std::string requested = format_fabric_value(get_requested_type(*hints_), FI_TYPE_EP_TYPE);
    const std::string supported = format_fabric_value(type_, FI_TYPE_EP_TYPE);
    const bool has_type = std::ranges::contains(all_entries.get_endpoint_types(), get_requested_type(*hints_));
    return {cause::endpoint_type,
            {requested},
            has_type ? "it supports these hints on " + supported + ", but not on " + requested
                     : "it has no " + requested + " endpoints",
            "Request " + supported + ", or use another provider"};
  }

  [[nodiscard]] finding explain_mr_mode() const {
    const int requested = hints_->domain_attr->mr_mode;
    const std::string legacy_mode = format_fabric_value(requested & legacy_mr_modes, FI_TYPE_MR_MODE);
    auto bits = get_subjects(cause::mr_mode);
    std::erase(bits, legacy_mode);
    if (legacy_mode.empty()) {
      return {cause::mr_mode, bits, "it needs " + format_list(bits) + ", which is not set in mr_mode",
              "Add " + join(bits, "|") + " to mr_mode, and follow the rules that fi_mr(3) gives for it"};
    }
    finding result{cause::mr_mode, {legacy_mode}, "it rejects " + legacy_mode + " in mr_mode", "Remove that mode"};
    if (!bits.empty()) {
      result.subjects.insert(result.subjects.end(), bits.begin(), bits.end());
      result.problem += ", and needs " + format_list(bits);
      result.cure = "Replace it with " + join(bits, "|") + ", and follow the rules that fi_mr(3) gives for it";
    }
    return result;
  }

  // Searches for the limit, because an entry holds only a default, which may be far lower.
  [[nodiscard]] std::size_t find_max_size(const requirement& size) const {
    std::size_t max_accepted = 0;
    std::size_t min_rejected = size.get_size_field(*hints_);
    const auto try_size = [&](std::size_t value) {
      if (value <= max_accepted || value >= min_rejected) return;
      (query_relaxed([&](fi_info& hints) { size.get_size_field(hints) = value; }) ? max_accepted : min_rejected) =
          value;
    };
    if (const query_result relaxed = query_relaxed()) try_size(size.get_size_field(*relaxed.entries.front()));
    try_size(max_accepted + 1);
    while (min_rejected - max_accepted > 1)
      try_size(max_accepted + std::min((min_rejected - max_accepted) / 2, max_accepted * 15 + 1));
    return max_accepted;
  }

  [[nodiscard]] finding explain_size_limit(const requirement& size) const {
    const std::string limit = std::to_string(find_max_size(size));
    return {cause::size_limit,
            {size.subject},
            size.subject + " is " + size.requested_value + ", but its limit is " + limit,
            "Request at most " + limit};
  }

  static finding explain_attribute(const requirement& attribute, const query_result& relaxed) {
    const std::string offered =
        attribute.format_offered_value && relaxed ? attribute.format_offered_value(*relaxed.entries.front()) : "";
    const bool has_alternative =
        !offered.empty() && offered != attribute.requested_value && !offered.ends_with("UNSPEC");
    return {cause::attribute,
            {attribute.subject},
            "it does not support " + attribute.requested_value + " for " + attribute.subject,
            has_alternative ? "Request " + offered + ", or leave the field unset" : "Remove that value"};
  }

  static finding explain_domain(const requirement& domain, const query_result& relaxed) {
    return {cause::unknown_interface,
            {domain.subject},
            "it has no domain " + domain.requested_value + " for this request",
            "Choose " + format_list(relaxed.get_domains(), "or")};
  }

  const probe* provider_;
  const fi_info* hints_;
  fi_ep_type type_;
  std::vector<const requirement*> relaxed_;
  bool is_feasible_;
};

}  // namespace

std::vector<finding> explain_hints(const probe& provider, const fi_info& hints, const query_result& all_entries) {
  const auto requirements = collect_requirements(hints);
  // The requested type comes first, so it wins a tie. FI_EP_DGRAM, the least similar, comes last.
  auto types = all_entries.get_endpoint_types();
  std::ranges::stable_sort(
      types, {}, [&](fi_ep_type type) { return std::pair(type != get_requested_type(hints), type == FI_EP_DGRAM); });

  std::optional<relaxation> best;
  for (const fi_ep_type type : types) {
    relaxation attempt(provider, hints, requirements, type);
    if (attempt.is_feasible() && (!best || attempt.count_changes() < best->count_changes())) best = std::move(attempt);
    if (best && best->count_changes() <= 1) break;
  }
  if (best && best->count_changes() > 0) return best->get_findings(all_entries);
  return {{cause::unexplained,
           {},
           "it rejects the hints even with every known requirement relaxed",
           "Check the handle, nic and auth_key fields, and run with FI_LOG_LEVEL=info"}};
}

}  // namespace weft::detail::ofi
