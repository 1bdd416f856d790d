// Matchers for the diagnosis tests, and fault injection that does not affect other tests.

#pragma once

#include <weft/diagnosis.hpp>

#include <gmock/gmock.h>
#include <grp.h>
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <filesystem>
#include <ostream>
#include <string>
#include <vector>

#include "support/network.hpp"
#include "support/process.hpp"
#include "support/provider.hpp"

namespace weft {

inline void PrintTo(diagnosis::cause kind, std::ostream* out) { *out << to_string(kind); }
inline void PrintTo(const diagnosis::finding& found, std::ostream* out) {
  *out << to_string(found.kind) << ": " << found.text();
}
inline void PrintTo(const diagnosis& report, std::ostream* out) { *out << '\n' << report.text(); }

}  // namespace weft

namespace weft::test {

using cause = diagnosis::cause;
using finding = diagnosis::finding;

// NOLINTBEGIN(readability-identifier-naming): matchers are named as GoogleTest names its own.

/// Matches a finding of `kind` whose subjects include `subjects`.
template <class... Subjects>
testing::Matcher<finding> IsFinding(cause kind, const Subjects&... subjects) {
  return testing::AllOf(
      testing::Field(&finding::kind, kind),
      testing::Field(&finding::subjects, testing::IsSupersetOf(std::vector<std::string>{subjects...})));
}

/// Matches a diagnosis whose first verdict is for provider `name`, has exactly one finding, of `kind`, and contains
/// `words`.
MATCHER_P3(ReportsCause, name, kind, words, "") {
  return !arg.verdicts.empty() && arg.verdicts[0].provider == name &&
         testing::Value(arg.verdicts[0].findings, testing::ElementsAre(IsFinding(kind))) &&
         !arg.verdicts[0].findings[0].cure.empty() && testing::Value(arg.summary(), testing::HasSubstr(words));
}

/// Matches the result of a child process.
MATCHER(ExitsSuccessfully, "") { return arg.status == 0; }

// NOLINTEND(readability-identifier-naming)

inline bool has_rdma_device() {
  std::error_code ignored_error;
  return std::filesystem::directory_iterator("/sys/class/infiniband", ignored_error) !=
         std::filesystem::directory_iterator();
}

/// A fifth Soft-RoCE device, `rxe9` on `spare0`, with a link but no address. Its veth peer is `spare1`. libfabric
/// enumerates devices once, so only a process that starts afterwards sees it.
class spare_device {
 public:
  spare_device() {
    run_shell(
        "ip link add spare0 type veth peer name spare1; ip link set spare0 up; ip link set spare1 up;"
        "rdma link add rxe9 type rxe netdev spare0");
  }
  spare_device(const spare_device&) = delete;
  spare_device& operator=(const spare_device&) = delete;
  ~spare_device() { EXPECT_NO_THROW(run_shell("rdma link delete rxe9; ip link delete spare0")); }
};

/// For a child process: mounts an empty directory over `path`. The virtual machine's mounts are private.
inline void mask_directory(const char* path) {
  ASSERT_EQ(::unshare(CLONE_NEWNS), 0);
  ASSERT_EQ(::mount("none", path, "tmpfs", 0, nullptr), 0);
}

/// For a child process.
inline void drop_root_privileges() {
  constexpr uid_t nobody = 65534;
  if (::geteuid() != 0) return;
  ASSERT_EQ(::setgroups(0, nullptr), 0);
  ASSERT_EQ(::setgid(nobody), 0);
  ASSERT_EQ(::setuid(nobody), 0);
}

}  // namespace weft::test

#define SKIP_WITHOUT_VERBS() \
  if (!::weft::test::uses_verbs()) GTEST_SKIP() << "needs the RDMA devices of test/softroce-vm"
