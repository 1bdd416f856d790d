#pragma once

#include <weft/detail/core/location.hpp>

#include <netinet/in.h>
#include <rdma/fabric.h>
#include <sys/socket.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace weft::detail::ofi {

/// An IPv4 or IPv6 address and port, in the native `sockaddr` layout.
class socket_address {
 public:
  /// Returns nullopt for any other address family. Converts an IPv4-mapped IPv6 address to IPv4.
  static std::optional<socket_address> from_native(const void* bytes, std::size_t size);
  /// Returns nullopt if the host is not a numeric address.
  static std::optional<socket_address> from_numeric(const location& target);

  [[nodiscard]] const sockaddr* data() const noexcept { return reinterpret_cast<const sockaddr*>(&storage_); }
  [[nodiscard]] socklen_t size() const noexcept { return is_ipv6() ? sizeof(sockaddr_in6) : sizeof(sockaddr_in); }
  [[nodiscard]] bool is_ipv6() const noexcept { return storage_.sin6_family == AF_INET6; }
  [[nodiscard]] bool is_wildcard() const noexcept;
  [[nodiscard]] bool is_loopback() const noexcept;
  [[nodiscard]] bool is_link_local() const noexcept { return is_ipv6() && IN6_IS_ADDR_LINKLOCAL(&storage_.sin6_addr); }

  /// Whether the first `bits` bits of the two addresses are equal. By default, compares all bits.
  [[nodiscard]] bool is_same_network(const socket_address& other, unsigned bits = 128) const noexcept;

  [[nodiscard]] std::string host() const;
  [[nodiscard]] std::uint16_t port() const noexcept { return ntohs(storage_.sin6_port); }
  [[nodiscard]] socket_address with_port(std::uint16_t port) const noexcept;
  [[nodiscard]] location to_location() const { return {host(), port()}; }

 private:
  friend unsigned get_prefix_length(const socket_address& mask) noexcept;
  [[nodiscard]] std::span<const std::uint8_t> get_ip_bytes() const noexcept;

  sockaddr_in6 storage_{};  // sockaddr_in has its family and port at the same offsets.
};

/// The addresses of a host, IPv4 first. Blocks unless the host is numeric. Throws `failure`.
std::vector<socket_address> resolve(const location& target);

/// Returns an empty location if `bytes` is not an IP address.
location to_location_or_empty(const void* bytes, std::size_t size);

/// The address to which an active or passive endpoint is bound.
std::optional<socket_address> get_bound_address(fid& endpoint);

/// Calls `query` (`getsockname` or `getpeername`) on `fd`. Returns nullopt on failure or for a non-IP address.
std::optional<socket_address> get_socket_address(int fd, int (*query)(int, sockaddr*, socklen_t*));

/// These replace an address of `entry`. A `source` of nullopt clears it.
void set_source(fi_info& entry, const std::optional<socket_address>& source);
void set_destination(fi_info& entry, const socket_address& destination);

/// An address of this machine.
struct interface_address {
  std::string name;
  socket_address address;
  unsigned prefix = 0;
  bool has_carrier = true;
};

enum class interface_filter { up, all };

std::vector<interface_address> get_local_addresses(interface_filter filter = interface_filter::up);

/// The name of the interface that has address `local`, or an empty string.
std::string find_interface(const socket_address& local);

/// Whether a socket could be bound to the address.
bool is_local(const socket_address& address);

/// The source address that the routing table selects for `peer`. Sends no packet.
std::optional<socket_address> find_source_address(const socket_address& peer);

/// Sorts local addresses by how likely other hosts are to reach them: the default route's address first; last, those
/// that are loopback, link-local or on an interface without carrier, such as an unused docker0.
void sort_by_reachability(std::vector<socket_address>& local);

}  // namespace weft::detail::ofi
