#pragma once

#include <weft/diagnosis.hpp>

#include <string>
#include <vector>

namespace weft {

/// A network interface, a port of an RDMA device, or the two together.
struct nic_port {
  /// The network interface. It is empty if an RDMA port has none, as with InfiniBand without IPoIB.
  std::string interface;
  std::string device;   ///< The name of the port's RDMA device. If there is none, the name is empty.
  unsigned number = 0;  ///< The number of the port on its RDMA device, counted from 1.
  std::string link;     ///< The link layer of an RDMA port: `InfiniBand` or `Ethernet`.
  std::string state;    ///< The port's state: `up` or `down`. An RDMA port may also be `init` or `armed`.
  /// The port's IP addresses, as text.
  std::vector<std::string> addresses;

  [[nodiscard]] bool is_up() const noexcept { return state == "up"; }
};

/// The capabilities that weft can use on one provider, with one endpoint type.
struct provider_abilities {
  std::string provider;
  bool connected = false;            ///< If true, the endpoint type is `FI_EP_MSG`. Otherwise it is `FI_EP_RDM`.
  bool rma = false;                  ///< Whether the provider has puts and gets (`FI_RMA`).
  bool atomics = false;              ///< Whether weft can use the provider's atomics.
  bool sleeps_when_idle = false;     ///< Whether weft can sleep on the provider's descriptors, rather than poll.
  std::vector<std::string> domains;  ///< The names of the domains that offer this type of endpoint.
};

/// A report on what works on this machine, and why the rest does not.
struct survey {
  /// A known libfabric defect, or a risk in this process's environment.
  struct notice {
    /// The subject of the notice. For a libfabric defect, it is the affected provider. For a risk, it is `memlock`,
    /// `signals`, or the name of an environment variable or a provider.
    std::string topic;
    std::string text;
  };

  std::string libfabric_version;
  std::vector<nic_port> ports;
  /// The providers that weft can use, with one entry for each type of endpoint.
  std::vector<provider_abilities> usable;
  /// The providers that weft cannot use, each with the reasons.
  diagnosis unusable;
  /// The reasons why individual RDMA ports cannot be used.
  std::vector<diagnosis::finding> port_findings;
  /// The known defects of this libfabric version in the usable providers.
  std::vector<notice> known_faults;
  /// The risks in this process's environment, such as a low limit on locked memory.
  std::vector<notice> warnings;
};

/// Initializes libfabric as a `fabric` does, and reports on the machine. The call sends nothing, and blocks for up to a
/// second.
///
/// Call it before you install signal handlers, because it reports the installed handlers.
/// @param provider Restricts the survey to that provider and those layered on it. If it is empty, the survey covers all
/// providers.
survey survey_machine(const std::string& provider = {});

}  // namespace weft
