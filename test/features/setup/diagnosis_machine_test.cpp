// Real faults of the machine and the environment. libfabric reads both only once, so most tests need a child process.

#include <weft/diagnosis.hpp>
#include <weft/survey.hpp>

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <sys/stat.h>

#include <cstdlib>
#include <map>
#include <string>

#include "diagnosis/failures.hpp"
#include "features/setup/findings.hpp"
#include "features/setup/hints.hpp"
#include "support/child_process_entry.hpp"

namespace weft::test {
namespace {

namespace ofi = detail::ofi;
using testing::ElementsAre;
using testing::Not;

void set_variable(const char* name, const std::string& value) { ::setenv(name, value.c_str(), 1); }

// The hints of a program written for libfabric 1.4.
hints make_legacy_hints() {
  hints requested_hints("verbs", FI_EP_RDM);
  requested_hints->mode = ofi::legacy::local_mr | FI_CONTEXT | FI_CONTEXT2 | FI_MSG_PREFIX | FI_RX_CQ_DATA;
  requested_hints->domain_attr->mr_mode = ofi::legacy::mr_basic;
  requested_hints->domain_attr->data_progress = requested_hints->domain_attr->control_progress = FI_PROGRESS_AUTO;
  return requested_hints;
}

const child_process_entry under_filter("diagnose-under-filter", [](const child_process_entry::arguments& arguments) {
  set_variable("FI_PROVIDER", arguments[0]);
  const hints requested_hints(arguments[1], arguments[1] == "tcp" ? FI_EP_MSG : FI_EP_RDM);
  ASSERT_EQ(requested_hints.query_info(), nullptr);
  EXPECT_THAT(requested_hints.diagnose(), ReportsCause(arguments[1], cause::filtered_out, arguments[2]));
});

TEST(DiagnosisOfMachine, ReportsFiProviderFilter) {
  if (uses_verbs()) GTEST_SKIP() << "independent of the machine, and slow under emulation";
  EXPECT_THAT(under_filter.start({"udp", "tcp", "FI_PROVIDER=\"udp\""}).wait(), ExitsSuccessfully());
  EXPECT_THAT(under_filter.start({"^udp,TCP", "tcp", "remove the provider"}).wait(), ExitsSuccessfully());
  EXPECT_THAT(under_filter.start({"tpc", "tcp", "write \"tcp\" for \"tpc\""}).wait(), ExitsSuccessfully());
  EXPECT_THAT(under_filter.start({"tcp;ofi_rxm", "tcp", "add the provider"}).wait(), ExitsSuccessfully());
  EXPECT_THAT(under_filter.start({"^tcp;ofi_rxm", "tcp;ofi_rxm", "FI_PROVIDER"}).wait(), ExitsSuccessfully());
}

TEST(DiagnosisOfMachine, ReportsMissingDeviceForRxmOverVerbs) {
  if (has_rdma_device()) GTEST_SKIP() << "needs a machine without RDMA devices";
  EXPECT_THAT(hints("verbs").diagnose(), ReportsCause("verbs", cause::no_device, "no RDMA device"));
  EXPECT_THAT(diagnose(nullptr).find("verbs;ofi_rxm")->findings, ElementsAre(IsFinding(cause::no_device)));
}

TEST(DiagnosisOfMachine, ReportsFilteredRxmForRxmOverVerbs) {
  SKIP_WITHOUT_VERBS();
  EXPECT_THAT(under_filter.start({"^ofi_rxm", "verbs;ofi_rxm", "FI_PROVIDER"}).wait(), ExitsSuccessfully());
}

// With FI_VERBS_IFACE set, verbs does not fall back to native addresses, like the versions that lack them.
const child_process_entry old_cluster("diagnose-old-cluster", [](const child_process_entry::arguments& arguments) {
  set_variable("FI_VERBS_IFACE", "spare0");
  const hints requested_hints = make_legacy_hints();
  if (arguments[0] == "fixed") {
    ASSERT_NE(requested_hints.query_info(), nullptr);
    EXPECT_TRUE(requested_hints.diagnose().satisfied());
    return;
  }
  ASSERT_EQ(requested_hints.query_info(), nullptr);
  ASSERT_EQ(hints("verbs").query_info(), nullptr);
  const hints datagrams("verbs", FI_EP_DGRAM);
  datagrams->caps = FI_MSG;
  datagrams->mode |= FI_MSG_PREFIX;
  ASSERT_NE(datagrams.query_info(), nullptr);

  const diagnosis report = requested_hints.diagnose();
  EXPECT_THAT(report, ReportsCause("verbs;ofi_rxm", cause::no_ip_address, "rxe9 (spare0) has no IP address"));
  EXPECT_THAT(report.text(), Not(testing::ContainsRegex("XRC|SHARED")));
  EXPECT_THAT(hints("verbs").diagnose(), ReportsCause("verbs", cause::no_ip_address, "ip address add"));
  EXPECT_THAT(diagnose(nullptr).find("verbs;ofi_rxm")->findings, ElementsAre(IsFinding(cause::no_ip_address, "rxe9")));
  EXPECT_TRUE(datagrams.diagnose().satisfied());

  run_shell("ip address add 192.168.9.17/24 dev spare0");
  EXPECT_THAT(requested_hints.diagnose(), ReportsCause("verbs;ofi_rxm", cause::unexplained, "Restart the program"));
});

TEST(DiagnosisOfMachine, ReportsMissingIpAddressWhenOnlyDatagramsMatch) {
  SKIP_WITHOUT_VERBS();
  const spare_device spare;
  ASSERT_THAT(old_cluster.start({"broken"}).wait(), ExitsSuccessfully());
  EXPECT_THAT(old_cluster.start({"fixed"}).wait(), ExitsSuccessfully());
}

const child_process_entry one_bad_port("diagnose-one-bad-port", [](const child_process_entry::arguments& arguments) {
  const cause expected = arguments[0] == "down" ? cause::port_down : cause::no_ip_address;
  const hints requested_hints("verbs");
  EXPECT_THAT(requested_hints.diagnose().verdicts.at(0).domains, ElementsAre("rxe0", "rxe1", "rxe2", "rxe3"));
  requested_hints->domain_attr->name = ::strdup("rxe9");
  EXPECT_THAT(requested_hints.diagnose(), ReportsCause("verbs", expected, "rxe9 (spare0)"));
  EXPECT_THAT(survey_machine("verbs").port_findings, ElementsAre(IsFinding(expected, "rxe9")));
  if (expected != cause::port_down) return;
  EXPECT_THAT(hints("verbs").diagnose("192.168.9.17", "0", FI_SOURCE),
              ReportsCause("verbs", cause::port_down, "spare0"));
  EXPECT_THAT(hints("verbs").diagnose("192.168.9.18", "1"), ReportsCause("verbs", cause::port_down, "spare0"));
});

TEST(DiagnosisOfMachine, DistinguishesDownPortFromMissingAddress) {
  SKIP_WITHOUT_VERBS();
  const spare_device spare;
  EXPECT_THAT(one_bad_port.start({"no address"}).wait(), ExitsSuccessfully());
  run_shell("ip address add 192.168.9.17/24 dev spare0; ip link set spare0 down");
  EXPECT_THAT(one_bad_port.start({"down"}).wait(), ExitsSuccessfully());
}

const child_process_entry inaccessible_device(
    "diagnose-inaccessible-device", [](const child_process_entry::arguments& arguments) {
      const std::map<std::string, cause> expected = {{"no permission", cause::no_permission},
                                                     {"is missing", cause::no_device},
                                                     {"no driver", cause::no_driver},
                                                     {"FI_VERBS_IFACE", cause::filtered_out}};
      const cause kind = expected.at(arguments[0]);
      std::map<std::string, dev_t> files;
      for (const auto& entry : std::filesystem::directory_iterator("/dev/infiniband")) {
        struct stat file{};
        ASSERT_EQ(::stat(entry.path().c_str(), &file), 0);
        files[entry.path()] = file.st_rdev;
      }
      if (kind == cause::filtered_out) set_variable("FI_VERBS_IFACE", "ib7");
      if (kind == cause::no_driver) mask_directory("/etc/libibverbs.d");
      if (kind == cause::no_device || kind == cause::no_permission) mask_directory("/dev/infiniband");
      if (kind == cause::no_permission) {
        for (const auto& [path, number] : files) ASSERT_EQ(::mknod(path.c_str(), S_IFCHR | 0600, number), 0);
        drop_root_privileges();
      }
      ASSERT_EQ(hints("verbs").query_info(), nullptr);
      EXPECT_THAT(hints("verbs").diagnose(), ReportsCause("verbs", kind, arguments[0]));
    });

TEST(DiagnosisOfMachine, DistinguishesCausesOfInaccessibleDevice) {
  SKIP_WITHOUT_VERBS();
  for (const char* scenario : {"no permission", "is missing", "FI_VERBS_IFACE"}) {
    EXPECT_THAT(inaccessible_device.start({scenario}).wait(), ExitsSuccessfully());
  }
  // Another build of libibverbs has its drivers elsewhere.
  if (std::getenv("LD_LIBRARY_PATH") == nullptr) {
    EXPECT_THAT(inaccessible_device.start({"no driver"}).wait(), ExitsSuccessfully());
  }
}

// Throws weft's `failure` if the endpoint cannot be enabled.
void enable_endpoint(fi_info& entry) {
  fi_av_attr table{};
  fi_cq_attr completions{.format = FI_CQ_FORMAT_MSG};
  const auto fabric = ofi::open_fabric(entry);
  const auto domain =
      ofi::open_handle<fid_domain>("", [&](auto out) { return fi_domain(fabric.get(), &entry, out, nullptr); });
  const auto av =
      ofi::open_handle<fid_av>("", [&](auto out) { return fi_av_open(domain.get(), &table, out, nullptr); });
  const auto cq =
      ofi::open_handle<fid_cq>("", [&](auto out) { return fi_cq_open(domain.get(), &completions, out, nullptr); });
  const auto ep =
      ofi::open_handle<fid_ep>("", [&](auto out) { return fi_endpoint(domain.get(), &entry, out, nullptr); });
  ofi::check_result(fi_ep_bind(ep.get(), &av->fid, 0), "bind");
  ofi::check_result(fi_ep_bind(ep.get(), &cq->fid, FI_SEND | FI_RECV), "bind");
  ofi::check_endpoint(fi_enable(ep.get()), entry);
}

// Prints the size that the diagnosis advises, or "fits".
const child_process_entry rxm_queues("diagnose-rxm-queues", [](const child_process_entry::arguments& arguments) {
  set_variable("FI_UNIVERSE_SIZE", arguments[0]);
  set_variable("FI_OFI_RXM_USE_SRX", "0");  // The default of a program without weft, regardless of the inherited value.
  const hints requested_hints("verbs;ofi_rxm", FI_EP_RDM);
  const auto entry = requested_hints.query_info(get_server_host().c_str(), "0", FI_SOURCE);
  ASSERT_NE(entry, nullptr);
  const diagnosis report = requested_hints.diagnose();
  try {
    enable_endpoint(*entry);
    EXPECT_TRUE(report.satisfied()) << report.text();
    child_process_entry::print_line("fits");
  } catch (const detail::failure& setup_failure) {
    EXPECT_THAT(setup_failure.get_report(), ReportsCause("verbs;ofi_rxm", cause::size_limit, "completion queue"));
    ASSERT_THAT(report, ReportsCause("verbs;ofi_rxm", cause::size_limit, "FI_UNIVERSE_SIZE="));
    const std::string& remedy = report.verdicts[0].findings[0].cure;
    child_process_entry::print_line(std::to_string(std::stoul(remedy.substr(remedy.find('=') + 1))));
  }
});

TEST(DiagnosisOfMachine, RxmQueueExceedsSoftRoceLimitUntilAdviceIsApplied) {
  SKIP_WITHOUT_VERBS();
  const process_result default_result = rxm_queues.start({"1024"}).wait();
  ASSERT_THAT(default_result, ExitsSuccessfully());
  ASSERT_EQ(default_result.out, "64\n");
  const process_result advised_result = rxm_queues.start({"64"}).wait();
  EXPECT_THAT(advised_result, ExitsSuccessfully());
  EXPECT_EQ(advised_result.out, "fits\n");
}

TEST(DiagnosisOfAddresses, ReportsRouteAndPortErrorsOnVethLink) {
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace local_host;
  const network_namespace remote_host;
  local_host.add_veth_link(remote_host, "wire", "10.9.0.1/24", "10.9.0.2/24");
  const auto namespace_scope = local_host.enter();
  const hints requested_hints("tcp");
  EXPECT_TRUE(requested_hints.diagnose("10.9.0.1", "0", FI_SOURCE).satisfied());
  EXPECT_TRUE(requested_hints.diagnose("10.9.0.2", "1").satisfied());
  EXPECT_TRUE(requested_hints.diagnose("localhost", "1").satisfied());
  EXPECT_THAT(requested_hints.diagnose("10.9.0.2", "0", FI_SOURCE),
              ReportsCause("tcp", cause::address_not_local, "10.9.0.1 (wire)"));
  EXPECT_THAT(requested_hints.diagnose("10.8.0.2", "1"), ReportsCause("tcp", cause::no_route, "no route to 10.8.0.2"));
  EXPECT_THAT(requested_hints.diagnose("10.9.0.256", "1", FI_NUMERICHOST),
              ReportsCause("tcp", cause::host_not_found, "10.9.0.256"));

  const hints hints_with_destination("tcp");
  ofi::set_destination(*hints_with_destination, *ofi::socket_address::from_numeric({"10.8.0.2", 1}));
  EXPECT_THAT(hints_with_destination.diagnose(), ReportsCause("tcp", cause::no_route, "10.8.0.2"));

  local_host.run("ip link set wire down");
  EXPECT_THAT(requested_hints.diagnose("10.9.0.2", "1"), ReportsCause("tcp", cause::port_down, "ip link set wire up"));
  requested_hints->domain_attr->name = ::strdup("wire");
  EXPECT_THAT(requested_hints.diagnose(), ReportsCause("tcp", cause::port_down, "wire is down"));
}

TEST(DiagnosisOfAddresses, VerbsRequiresAddressOfRdmaPort) {
  SKIP_WITHOUT_VERBS();
  const hints requested_hints("verbs");
  EXPECT_THAT(requested_hints.diagnose("192.168.2.17", "0", FI_SOURCE).verdicts.at(0).domains, ElementsAre("rxe1"));
  EXPECT_THAT(requested_hints.diagnose("127.0.0.1", "0", FI_SOURCE),
              ReportsCause("verbs", cause::address_not_local, "lo, which is not an RDMA"));
  EXPECT_THAT(requested_hints.diagnose("192.168.1.99", "0", FI_SOURCE),
              ReportsCause("verbs", cause::address_not_local, "192.168.1.17"));
  EXPECT_THAT(requested_hints.diagnose("127.0.0.1", "1"), ReportsCause("verbs", cause::no_route, "goes through lo"));
  EXPECT_THAT(requested_hints.diagnose("10.8.0.2", "1"),
              ReportsCause("verbs", cause::no_route, "no route to 10.8.0.2"));

  ASSERT_EQ(requested_hints.query_info("192.168.1.99", "1"), nullptr);
  EXPECT_THAT(requested_hints.diagnose("192.168.1.99", "1"), ReportsCause("verbs", cause::no_route, "did not respond"));

  requested_hints->domain_attr->name = ::strdup("rxe0");
  EXPECT_THAT(requested_hints.diagnose("192.168.2.17", "0", FI_SOURCE),
              ReportsCause("verbs", cause::address_not_local, "rxe1"));
}

}  // namespace
}  // namespace weft::test
