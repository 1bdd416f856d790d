#include "ofi/errors.hpp"

#include "base/format.hpp"
#include "base/text.hpp"
#include "ofi/handle.hpp"
#include "ofi/quirks/verbs_devices.hpp"
#include "ofi/resources.hpp"

namespace weft::detail::ofi {

failure make_failure(status code, std::string text, const diagnosis& report) {
  if (text.ends_with('.')) text.pop_back();
  return {code, text, report};
}

failure make_failure(status code, const std::string& provider, const finding& reason) {
  return make_failure(code, reason.text(), diagnosis{{{.provider = provider, .findings = {reason}}}});
}

finding make_unknown_host_finding(const std::string& name) {
  return {cause::host_not_found,
          {name},
          "cannot find the host " + quoted(name),
          "Check its spelling, or give its IP address"};
}

std::optional<finding> explain_memlock_limit(std::uint64_t bytes) {
  const auto limit = get_memlock_limit();
  if (!limit || is_exempt_from_memlock()) return std::nullopt;
  constexpr std::uint64_t page_rounding_margin = 128 * 1024;
  const std::uint64_t pinned = get_pinned_bytes();
  if (bytes != 0 && pinned + bytes + page_rounding_margin < *limit) return std::nullopt;
  return finding{cause::memlock_limit,
                 {"RLIMIT_MEMLOCK"},
                 format_text("with {} pinned already, that exceeds the locked-memory limit (RLIMIT_MEMLOCK) of {}",
                             format_byte_count(pinned), format_byte_count(*limit)),
                 memlock_remedy};
}

finding make_descriptor_limit_finding() {
  return {cause::descriptor_limit, {"RLIMIT_NOFILE"}, "too many open files", "Raise the limit with ulimit -n"};
}

finding make_unexplained_finding(std::string problem) {
  return {cause::unexplained, {}, std::move(problem), "Run weft-doctor for more detail"};
}

std::optional<failure> explain_resource_exhaustion(status code, const std::string& provider) {
  if (code == status{EMFILE} || code == status{ENFILE})
    return make_failure(code, provider, make_descriptor_limit_finding());
  if (are_descriptors_exhausted()) return make_failure(status{EMFILE}, provider, make_descriptor_limit_finding());
  // A provider that pins memory also pins its queues.
  if (code != status::no_memory || !has_rdma_devices()) return std::nullopt;
  const auto limit = explain_memlock_limit(0);
  return limit ? std::optional(make_failure(code, provider, *limit)) : std::nullopt;
}

failure explain_registration_failure(int result, std::size_t size) {
  const std::string context = "cannot register " + format_byte_count(size) + " of memory";
  const status code = to_status(result);
  if (code == status::no_memory || code == status{EPERM}) {
    if (const auto limit = explain_memlock_limit(size))
      return make_failure(status::no_memory, "", *limit).with_context(context);
  }
  if (code == status::bad_address) {
    return {code,
            context +
                ": the range is unmapped, is read-only but needs write access, or is a shared file mapping, which "
                "the kernel may refuse to pin; map the file with MAP_PRIVATE, or read it into memory"};
  }
  return {code, context + ": " + fi_strerror(-result)};
}

failure explain_call_failure(long result, std::string_view action) {
  // rxm on verbs returns a system call's raw -1, after closing the many descriptors that it had already opened.
  if (result == -1 && are_descriptors_exhausted(16)) result = -FI_EMFILE;
  const status code = to_status(result);
  const std::string context = "cannot " + std::string(action);
  if (const auto exhaustion = explain_resource_exhaustion(code)) return exhaustion->with_context(context);
  return make_failure(code, "", make_unexplained_finding(fi_strerror(static_cast<int>(-result)))).with_context(context);
}

void check_result(long result, std::string_view action) {
  if (result < 0) throw explain_call_failure(result, action);
}

}  // namespace weft::detail::ofi
