// Hints that no provider accepts. Each `cure` is verified by applying it.

#include <weft/diagnosis.hpp>

#include <array>
#include <cstdlib>
#include <future>
#include <string>

#include "diagnosis/messages.hpp"
#include "features/setup/findings.hpp"
#include "features/setup/hints.hpp"

namespace weft::test {
namespace {

namespace legacy = detail::ofi::legacy;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::UnorderedElementsAre;

std::vector<finding> get_findings(const hints& requested_hints, const std::string& name = get_test_provider()) {
  const diagnosis report = requested_hints.diagnose();
  const diagnosis::verdict* found = report.find(name);
  if (found == nullptr) throw std::runtime_error(name + " is not in: " + report.text());
  return found->findings;
}

TEST(DiagnosisOfHints, ValidHintsMatchAndListDomains) {
  const hints requested_hints(get_test_provider());
  const diagnosis report = requested_hints.diagnose();
  ASSERT_TRUE(report.satisfied()) << report.text();
  EXPECT_EQ(report.verdicts[0].provider, get_test_provider());
  EXPECT_THAT(report.verdicts[0].domains, testing::Contains(requested_hints.query_info()->domain_attr->name));
}

TEST(DiagnosisOfHints, AcceptsNullAndPartialHints) {
  EXPECT_TRUE(diagnose(nullptr).find(get_test_provider())->matches());
  const fi_info partial_hints{.caps = FI_MSG | FI_MULTICAST, .mode = ~std::uint64_t{0}};
  EXPECT_THAT(diagnose(&partial_hints).find(get_test_provider())->findings,
              ElementsAre(IsFinding(cause::capability, "FI_MULTICAST")));
}

TEST(DiagnosisOfHints, SuggestsClosestProviderName) {
  for (const auto& [provider_name, expected] : {std::pair{"vrebs", "verbs"},
                                                {"tpc", "tcp"},
                                                {"socket", "sockets"},
                                                {"infiniband", "verbs"},
                                                {"tcp;rxm", "ofi_rxm"},
                                                {"tcp;ofi_rmx", "ofi_rxm"}}) {
    EXPECT_THAT(hints(provider_name).diagnose(),
                ReportsCause(provider_name, cause::unknown_provider, '"' + std::string(expected) + '"'));
  }
  EXPECT_THAT(hints("nonexistent").diagnose(), ReportsCause("nonexistent", cause::unknown_provider, "Choose from"));
  EXPECT_THAT(hints("\x1b[2J\n").diagnose().text(), Not(HasSubstr("\x1b")));
}

TEST(DiagnosisOfHints, DistinguishesMissingProviderFromMisspeltName) {
  ASSERT_EQ(hints("bgq").query_info(), nullptr);  // It runs only on a Blue Gene.
  EXPECT_THAT(hints("bgq").diagnose(), ReportsCause("bgq", cause::not_built_in, "built without bgq"));
}

TEST(DiagnosisOfHints, ParsesProviderNamesLikeLibfabric) {
  EXPECT_EQ(hints("OFI_RXM;TCP", FI_EP_RDM).diagnose().verdicts.at(0).provider, "tcp;ofi_rxm");
  EXPECT_TRUE(hints("ofi_rxm", FI_EP_RDM).diagnose().find("tcp;ofi_rxm")->matches());
  EXPECT_EQ(hints("tcp;^ofi_rxm").diagnose().find("tcp;ofi_rxm"), nullptr);
  EXPECT_THAT(hints("udp;ofi_rxm", FI_EP_RDM).diagnose(),
              ReportsCause("udp;ofi_rxm", cause::endpoint_type, "cannot be layered on udp"));
}

TEST(DiagnosisOfHints, ReportsEndpointType) {
  const hints requested_hints("shm");
  ASSERT_EQ(requested_hints.query_info(), nullptr);
  EXPECT_THAT(requested_hints.diagnose(),
              ReportsCause("shm", cause::endpoint_type, "no FI_EP_MSG endpoints. Request FI_EP_RDM"));
}

TEST(DiagnosisOfHints, ReportsExactlyTheCapabilitiesThatLibfabricRejects) {
  int rejected_count = 0;
  for (const std::uint64_t bit :
       std::array<std::uint64_t, 10>{FI_TAGGED, FI_ATOMIC, FI_MULTICAST, FI_MULTI_RECV, FI_TRIGGER, FI_FENCE,
                                     FI_RMA_PMEM, FI_SOURCE_ERR, FI_RMA_EVENT, FI_REMOTE_COMM}) {
    const hints requested_hints(get_test_provider());
    requested_hints->caps |= bit;
    const std::string name = detail::ofi::format_fabric_value(bit, FI_TYPE_CAPS);
    if (requested_hints.query_info()) {
      EXPECT_THAT(get_findings(requested_hints), IsEmpty()) << name;
      continue;
    }
    ++rejected_count;
    const auto found = get_findings(requested_hints);
    ASSERT_THAT(found, ElementsAre(IsFinding(cause::capability))) << name;
    EXPECT_THAT(found[0].subjects, ElementsAre(name));
  }
  EXPECT_GE(rejected_count, 4);
}

TEST(DiagnosisOfHints, FindsCapabilityInNestedAttributes) {
  const hints requested_hints(get_test_provider());
  requested_hints->rx_attr->caps = FI_MSG | FI_RECV | FI_SOURCE_ERR;
  ASSERT_EQ(requested_hints.query_info(), nullptr);
  EXPECT_THAT(get_findings(requested_hints), ElementsAre(IsFinding(cause::capability, "FI_SOURCE_ERR")));
}

TEST(DiagnosisOfHints, ListsExactlyTheUnsupportedHints) {
  const hints requested_hints(get_test_provider());
  requested_hints->caps |= FI_MULTICAST | FI_TRIGGER | FI_SEND | FI_READ;
  requested_hints->tx_attr->iov_limit = 100'000;
  requested_hints->tx_attr->size = 16;
  requested_hints->tx_attr->msg_order = FI_ORDER_SAS;
  requested_hints->ep_attr->protocol = FI_PROTO_UDP;
  requested_hints->domain_attr->threading = FI_THREAD_DOMAIN;
  const std::string before = fi_tostr(&*requested_hints, FI_TYPE_INFO);
  const auto found = get_findings(requested_hints);
  ASSERT_THAT(found,
              UnorderedElementsAre(IsFinding(cause::capability), IsFinding(cause::size_limit, "tx_attr.iov_limit"),
                                   IsFinding(cause::attribute, "ep_attr.protocol")));
  EXPECT_THAT(found[0].subjects, UnorderedElementsAre("FI_MULTICAST", "FI_TRIGGER"));
  EXPECT_EQ(fi_tostr(&*requested_hints, FI_TYPE_INFO), before);

  requested_hints->caps &= ~(FI_MULTICAST | FI_TRIGGER);
  requested_hints->tx_attr->iov_limit = 0;
  requested_hints->ep_attr->protocol = FI_PROTO_UNSPEC;
  EXPECT_NE(requested_hints.query_info(), nullptr);
}

TEST(DiagnosisOfHints, PrefersTypeChangeToDroppingSeveralHints) {
  SKIP_WITHOUT_VERBS();
  const hints requested_hints("verbs", FI_EP_DGRAM);
  requested_hints->caps |= FI_ATOMIC;
  requested_hints->mode |= FI_MSG_PREFIX;
  EXPECT_THAT(get_findings(requested_hints), ElementsAre(IsFinding(cause::endpoint_type, "FI_EP_DGRAM")));
}

TEST(DiagnosisOfHints, ReportsExactSizeLimit) {
  const hints requested_hints(get_test_provider());
  requested_hints->tx_attr->size = std::size_t{1} << 30U;
  const auto found = get_findings(requested_hints);
  ASSERT_THAT(found, ElementsAre(IsFinding(cause::size_limit, "tx_attr.size")));
  requested_hints->tx_attr->size = std::stoull(found[0].cure.substr(found[0].cure.rfind(' ')));
  EXPECT_NE(requested_hints.query_info(), nullptr);
  ++requested_hints->tx_attr->size;
  EXPECT_EQ(requested_hints.query_info(), nullptr);
}

TEST(DiagnosisOfHints, ReportsAttributeAndSupportedValue) {
  const hints requested_hints("shm", FI_EP_RDM);
  requested_hints->domain_attr->data_progress = FI_PROGRESS_AUTO;
  EXPECT_THAT(requested_hints.diagnose(),
              ReportsCause("shm", cause::attribute, "data_progress. Request FI_PROGRESS_MANUAL"));
}

TEST(DiagnosisOfHints, ReportsUnknownDomainAndAlternatives) {
  const hints requested_hints(get_test_provider());
  const std::string existing_domain = requested_hints.query_info()->domain_attr->name;
  requested_hints->domain_attr->name = ::strdup("mlx9_9");
  EXPECT_THAT(requested_hints.diagnose(), ReportsCause(get_test_provider(), cause::unknown_interface, existing_domain));
}

TEST(DiagnosisOfHints, ReportsUnsupportedApiVersion) {
  EXPECT_THAT(diagnose(FI_VERSION(99, 0), nullptr, nullptr, 0, nullptr), ReportsCause("", cause::api_version, "99.0"));
}

TEST(DiagnosisOfHints, ReportsMissingModeBit) {
  SKIP_WITHOUT_VERBS();
  const hints requested_hints("verbs", FI_EP_DGRAM);
  requested_hints->caps = FI_MSG;
  ASSERT_EQ(requested_hints.query_info(), nullptr);
  const auto found = get_findings(requested_hints);
  ASSERT_THAT(found, ElementsAre(IsFinding(cause::mode)));
  EXPECT_THAT(found[0].subjects, ElementsAre("FI_MSG_PREFIX"));
  requested_hints->mode |= FI_MSG_PREFIX;
  EXPECT_NE(requested_hints.query_info(), nullptr);
}

TEST(DiagnosisOfHints, ReportsEachMissingMrModeBit) {
  SKIP_WITHOUT_VERBS();
  for (const int bit : {FI_MR_LOCAL, FI_MR_VIRT_ADDR, FI_MR_ALLOCATED, FI_MR_PROV_KEY}) {
    const hints requested_hints("verbs");
    requested_hints->domain_attr->mr_mode &= ~bit;
    const auto found = get_findings(requested_hints);
    ASSERT_THAT(found, ElementsAre(IsFinding(cause::mr_mode)));
    EXPECT_THAT(found[0].subjects, ElementsAre(detail::ofi::format_fabric_value(bit, FI_TYPE_MR_MODE)));
  }
}

TEST(DiagnosisOfHints, ReportsScalableMrModeOnProviderThatNeedsBasicBits) {
  SKIP_WITHOUT_VERBS();
  const hints requested_hints("verbs");
  requested_hints->domain_attr->mr_mode = legacy::mr_scalable;
  ASSERT_EQ(requested_hints.query_info(), nullptr);
  EXPECT_THAT(requested_hints.diagnose(),
              ReportsCause("verbs", cause::mr_mode,
                           "Replace it with FI_MR_LOCAL|FI_MR_VIRT_ADDR|FI_MR_ALLOCATED|FI_MR_PROV_KEY,"));

  const hints layered("verbs", FI_EP_RDM);
  layered->domain_attr->mr_mode = legacy::mr_scalable;
  EXPECT_THAT(layered.diagnose(), ReportsCause("verbs;ofi_rxm", cause::mr_mode, "rejects FI_MR_SCALABLE"));
}

TEST(DiagnosisOfHints, ReportsLegacyMrModeCombinedWithBits) {
  const hints requested_hints(get_test_provider());
  requested_hints->domain_attr->mr_mode |= legacy::mr_basic;
  ASSERT_EQ(requested_hints.query_info(), nullptr);
  EXPECT_THAT(requested_hints.diagnose(),
              ReportsCause(get_test_provider(), cause::mr_mode, "rejects FI_MR_BASIC in mr_mode. Remove that mode"));
}

TEST(DiagnosisOfHints, IsThreadSafe) {
  const hints requested_hints(get_test_provider());
  requested_hints->caps |= FI_MULTICAST;
  const std::string expected_text = requested_hints.diagnose().text();
  auto other = std::async(std::launch::async, [&] { return requested_hints.diagnose().text(); });
  EXPECT_EQ(requested_hints.diagnose().text(), expected_text);
  EXPECT_EQ(other.get(), expected_text);
}

}  // namespace
}  // namespace weft::test
