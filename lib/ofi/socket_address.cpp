#include "ofi/socket_address.hpp"

#include <ifaddrs.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <netdb.h>
#include <rdma/fi_cm.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <expected>
#include <memory>
#include <tuple>
#include <utility>

#include "base/descriptor.hpp"
#include "base/text.hpp"
#include "ofi/errors.hpp"
#include "ofi/handle.hpp"

namespace weft::detail::ofi {
namespace {

constexpr unsigned lower_up = 1U << 16U;  // IFF_LOWER_UP, whose header clashes with <net/if.h>.

// A UDP socket of the family of `address`, for querying the kernel about addresses and routes.
descriptor open_probe_socket(const socket_address& address) {
  return descriptor(::socket(address.data()->sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
}

// The error is an `EAI_` code.
std::expected<std::vector<socket_address>, int> look_up_host(const location& target, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int error = ::getaddrinfo(target.host.c_str(), nullptr, &hints, &list)) return std::unexpected(error);
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list, ::freeaddrinfo);
  std::vector<socket_address> addresses;
  for (const addrinfo* entry = list; entry; entry = entry->ai_next) {
    const auto address = socket_address::from_native(entry->ai_addr, entry->ai_addrlen);
    const auto is_same = [&](const socket_address& known) { return known.is_same_network(*address); };
    if (address && std::ranges::none_of(addresses, is_same)) addresses.push_back(address->with_port(target.port));
  }
  if (addresses.empty()) return std::unexpected(EAI_NONAME);
  return addresses;
}

// The interface or alias in an `RTM_NEWADDR` message of the family of `local` if it is up and owns `local`, otherwise
// an empty string.
std::string match_address_entry(const descriptor& socket, std::span<const char> message, const socket_address& local) {
  const auto& entry = *reinterpret_cast<const ifaddrmsg*>(&message[sizeof(nlmsghdr)]);
  const char* address = nullptr;
  const char* label = nullptr;
  for (std::size_t offset = sizeof(nlmsghdr) + sizeof entry; offset < message.size();) {
    const auto& attribute = *reinterpret_cast<const rtattr*>(&message[offset]);
    const char* const value = message.data() + offset + sizeof attribute;
    // On a point-to-point link, IFA_ADDRESS is the peer's.
    if (attribute.rta_type == IFA_LOCAL || (attribute.rta_type == IFA_ADDRESS && !address)) address = value;
    if (attribute.rta_type == IFA_LABEL) label = value;
    offset += RTA_ALIGN(attribute.rta_len);
  }
  if (!address) return {};
  sockaddr_in6 ipv6{.sin6_family = AF_INET6};
  sockaddr_in ipv4{.sin_family = AF_INET};
  local.is_ipv6() ? std::memcpy(&ipv6.sin6_addr, address, sizeof(in6_addr))
                  : std::memcpy(&ipv4.sin_addr, address, sizeof(in_addr));
  const auto owned = local.is_ipv6() ? socket_address::from_native(&ipv6, sizeof ipv6)
                                     : socket_address::from_native(&ipv4, sizeof ipv4);
  // The loopback interface owns every address of its network.
  if (!owned->is_same_network(local, local.is_loopback() ? entry.ifa_prefixlen : 128U)) return {};
  ifreq request{};
  request.ifr_ifindex = static_cast<int>(entry.ifa_index);
  if (::ioctl(socket.get(), SIOCGIFNAME, &request) != 0 || ::ioctl(socket.get(), SIOCGIFFLAGS, &request) != 0)
    return {};
  if ((request.ifr_flags & IFF_UP) == 0) return {};
  return label ? label : request.ifr_name;
}

std::uint32_t get_address_format(const socket_address& address) {
  return address.is_ipv6() ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN;
}

}  // namespace

std::optional<socket_address> socket_address::from_native(const void* bytes, std::size_t size) {
  if (!bytes || size < sizeof(sockaddr_in)) return std::nullopt;
  socket_address address;
  std::memcpy(&address.storage_, bytes, sizeof(sockaddr_in));
  if (address.storage_.sin6_family == AF_INET) return address;
  if (!address.is_ipv6() || size < sizeof(sockaddr_in6)) return std::nullopt;
  std::memcpy(&address.storage_, bytes, sizeof(sockaddr_in6));
  if (!IN6_IS_ADDR_V4MAPPED(&address.storage_.sin6_addr)) return address;

  sockaddr_in ipv4{.sin_family = AF_INET, .sin_port = address.storage_.sin6_port};
  std::memcpy(&ipv4.sin_addr, address.get_ip_bytes().last(sizeof ipv4.sin_addr).data(), sizeof ipv4.sin_addr);
  address.storage_ = {};
  std::memcpy(&address.storage_, &ipv4, sizeof ipv4);
  return address;
}

std::optional<socket_address> socket_address::from_numeric(const location& target) {
  const auto addresses = look_up_host(target, AI_NUMERICHOST);
  return addresses ? std::optional(addresses->front()) : std::nullopt;
}

std::span<const std::uint8_t> socket_address::get_ip_bytes() const noexcept {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(&storage_);
  if (is_ipv6()) return {bytes + offsetof(sockaddr_in6, sin6_addr), sizeof(in6_addr)};
  return {bytes + offsetof(sockaddr_in, sin_addr), sizeof(in_addr)};
}

bool socket_address::is_wildcard() const noexcept {
  return std::ranges::all_of(get_ip_bytes(), [](std::uint8_t byte) { return byte == 0; });
}

bool socket_address::is_loopback() const noexcept {
  return is_ipv6() ? IN6_IS_ADDR_LOOPBACK(&storage_.sin6_addr) : get_ip_bytes()[0] == IN_LOOPBACKNET;
}

bool socket_address::is_same_network(const socket_address& other, unsigned bits) const noexcept {
  if (is_ipv6() != other.is_ipv6()) return false;
  for (std::size_t index = 0; index < get_ip_bytes().size(); ++index) {
    const auto difference = static_cast<std::uint8_t>(get_ip_bytes()[index] ^ other.get_ip_bytes()[index]);
    if (difference != 0) return index * 8 + static_cast<unsigned>(std::countl_zero(difference)) >= bits;
  }
  return true;
}

std::string socket_address::host() const {
  std::array<char, NI_MAXHOST> text{};
  ::getnameinfo(data(), size(), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

socket_address socket_address::with_port(std::uint16_t port) const noexcept {
  socket_address changed = *this;
  changed.storage_.sin6_port = htons(port);
  return changed;
}

unsigned get_prefix_length(const socket_address& mask) noexcept {
  unsigned bits = 0;
  for (const std::uint8_t byte : mask.get_ip_bytes()) bits += static_cast<unsigned>(std::popcount(byte));
  return bits;
}

std::vector<socket_address> resolve(const location& target) {
  if (target.host.empty()) throw failure(status::invalid_argument, "the address is empty");
  if (target.is_provider_name()) {
    throw failure(status::invalid_argument, quoted(target.host) + " is not a host: a connection needs HOST:PORT");
  }
  auto addresses = look_up_host(target, 0);
  if (!addresses) {
    if (addresses.error() == EAI_SYSTEM) check_result(-errno, "look up the host " + quoted(target.host));
    finding unknown_host = make_unknown_host_finding(target.host);
    unknown_host.problem += std::string(": ") + ::gai_strerror(addresses.error());
    throw make_failure(status::host_not_found, "", unknown_host);
  }
  std::ranges::stable_partition(*addresses, [](const socket_address& address) { return !address.is_ipv6(); });
  return std::move(*addresses);
}

location to_location_or_empty(const void* bytes, std::size_t size) {
  return socket_address::from_native(bytes, size).transform(&socket_address::to_location).value_or(location());
}

std::optional<socket_address> get_bound_address(fid& endpoint) {
  sockaddr_storage name{};
  std::size_t size = sizeof name;
  if (fi_getname(&endpoint, &name, &size) != 0) return std::nullopt;
  return socket_address::from_native(&name, size);
}

std::optional<socket_address> get_socket_address(int fd, int (*query)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage name{};
  socklen_t size = sizeof name;
  if (query(fd, reinterpret_cast<sockaddr*>(&name), &size) != 0) return std::nullopt;
  return socket_address::from_native(&name, size);
}

void set_source(fi_info& entry, const std::optional<socket_address>& source) {
  replace_field(entry.src_addr, entry.src_addrlen, source ? source->data() : nullptr, source ? source->size() : 0);
  if (source) entry.addr_format = get_address_format(*source);
}

void set_destination(fi_info& entry, const socket_address& destination) {
  replace_field(entry.dest_addr, entry.dest_addrlen, destination.data(), destination.size());
  entry.addr_format = get_address_format(destination);
}

std::vector<interface_address> get_local_addresses(interface_filter filter) {
  ifaddrs* list = nullptr;
  if (::getifaddrs(&list) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, ::freeifaddrs);
  std::vector<interface_address> addresses;
  for (const ifaddrs* entry = list; entry; entry = entry->ifa_next) {
    const auto address = socket_address::from_native(entry->ifa_addr, sizeof(sockaddr_in6));
    const auto mask = socket_address::from_native(entry->ifa_netmask, sizeof(sockaddr_in6));
    if (address && mask && (filter == interface_filter::all || (entry->ifa_flags & IFF_UP) != 0)) {
      addresses.push_back({entry->ifa_name, *address, get_prefix_length(*mask), (entry->ifa_flags & lower_up) != 0});
    }
  }
  return addresses;
}

// Called for each connection, so it avoids `getifaddrs`, which also collects the statistics of every interface.
std::string find_interface(const socket_address& local) {
  const descriptor socket(::socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
  struct dump_request {
    nlmsghdr header;
    ifaddrmsg body;
  };
  const dump_request request{
      {.nlmsg_len = sizeof(dump_request), .nlmsg_type = RTM_GETADDR, .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP},
      {.ifa_family = static_cast<std::uint8_t>(local.data()->sa_family)}};
  if (::send(socket.get(), &request, sizeof request, 0) < 0) return {};
  for (alignas(nlmsghdr) std::array<char, 8192> reply;;) {
    const auto size = ::recv(socket.get(), reply.data(), reply.size(), 0);
    if (size <= 0) return {};
    for (std::size_t offset = 0; std::cmp_less(offset, size);) {
      const auto& header = *reinterpret_cast<const nlmsghdr*>(&reply[offset]);
      if (header.nlmsg_type != RTM_NEWADDR) return {};
      std::string name = match_address_entry(socket, std::span(reply).subspan(offset, header.nlmsg_len), local);
      if (!name.empty()) return name;
      offset += NLMSG_ALIGN(header.nlmsg_len);
    }
  }
}

bool is_local(const socket_address& address) {
  const descriptor socket = open_probe_socket(address);
  if (!socket) return errno != EAFNOSUPPORT;
  return ::bind(socket.get(), address.with_port(0).data(), address.size()) == 0;
}

std::optional<socket_address> find_source_address(const socket_address& peer) {
  const descriptor socket = open_probe_socket(peer);
  if (::connect(socket.get(), peer.data(), peer.size()) != 0) return std::nullopt;
  return get_socket_address(socket.get(), ::getsockname).transform([](auto source) { return source.with_port(0); });
}

void sort_by_reachability(std::vector<socket_address>& local) {
  // These addresses are reserved for documentation, so they match only the default route.
  std::vector<socket_address> default_sources;
  for (const char* remote_host : {"203.0.113.1", "2001:db8:ffff::1"}) {
    const auto peer = socket_address::from_numeric({remote_host, 9});
    if (const auto source = peer.and_then(find_source_address)) default_sources.push_back(*source);
  }
  const std::vector<interface_address> interfaces = get_local_addresses();
  std::ranges::stable_sort(local, {}, [&](const socket_address& address) {
    const auto is_same = [&](const socket_address& other) { return other.is_same_network(address); };
    const auto interface = std::ranges::find_if(interfaces, is_same, &interface_address::address);
    const bool lacks_carrier = interface != interfaces.end() && !interface->has_carrier;
    return std::tuple(address.is_link_local(), address.is_loopback(), lacks_carrier, address.is_ipv6(),
                      std::ranges::none_of(default_sources, is_same));
  });
}

}  // namespace weft::detail::ofi
