#include "stress/strict_nic/provider/link.hpp"

#include <arpa/inet.h>
#include <netinet/in.h>

#include <utility>

#include "stress/strict_nic/provider/endpoint.hpp"
#include "stress/strict_nic/provider/rules.hpp"

namespace weft::test::strict_nic {
namespace {

/// A channel sends only into announced receives. Minor version 255 marks a test's raw client, which posts none.
bool is_hello_with_receive_credit(std::string_view private_data) {
  constexpr std::string_view major_version = "weft\x02";
  constexpr std::size_t upgrade_offset = 51;
  const bool is_tls_handshake =
      private_data.size() > upgrade_offset && (private_data[upgrade_offset] == 7 || private_data[upgrade_offset] == 8);
  return !is_tls_handshake && private_data.starts_with(major_version) && private_data.size() > major_version.size() &&
         private_data[major_version.size()] != '\xff';
}

std::string format_address(const void* address) {
  std::array<char, INET6_ADDRSTRLEN> host{};
  const auto print = [&](int family, const void* bytes) {
    return std::string(::inet_ntop(family, bytes, host.data(), host.size()));
  };
  const auto* ipv4 = static_cast<const sockaddr_in*>(address);
  const std::string port = ":" + std::to_string(ntohs(ipv4->sin_port));
  if (ipv4->sin_family != AF_INET6) return print(AF_INET, &ipv4->sin_addr) + port;
  const in6_addr& ipv6 = static_cast<const sockaddr_in6*>(address)->sin6_addr;
  return (IN6_IS_ADDR_V4MAPPED(&ipv6) ? print(AF_INET, &ipv6.s6_addr[12]) : "[" + print(AF_INET6, &ipv6) + "]") + port;
}

std::string query_address(auto call, auto* object) {
  sockaddr_storage address{};
  std::size_t size = sizeof address;
  return call(object, &address, &size) == 0 ? format_address(&address) : "";
}

}  // namespace

void link::on_connect(const void* address, std::string_view private_data) {
  local_ = query_address(fi_getname, &owner_.handle->fid);
  remote_ = format_address(address);
  uses_receive_credit_ = is_hello_with_receive_credit(private_data);
  if (!is_linked()) get_all().push_back(*this);
}

void link::on_accept(std::string_view private_data) {
  local_ = query_address(fi_getname, &owner_.handle->fid);
  remote_ = query_address(fi_getpeer, owner_.handle);
  uses_receive_credit_ = is_hello_with_receive_credit(private_data);
  accepted_with_no_receive_ = empty_receives_.empty();
  for (auto client = get_all().rbegin(); client != get_all().rend() && !peer_; ++client) {
    if (client->local_ != remote_ || client->remote_ != local_) continue;
    peer_ = &*client;
    peer_->peer_ = this;
    uses_receive_credit_ = peer_->uses_receive_credit_ = uses_receive_credit_ && peer_->uses_receive_credit_;
  }
  if (!is_linked()) get_all().push_back(*this);
}

void link::on_receive(post& receive) {
  if (early_messages_ == 0) return empty_receives_.push_back(receive);
  --early_messages_;
  owner_.rx.queue->count_completion(receive);
}

void link::on_send(std::size_t size) {
  if (!peer_) return;
  accepted_with_no_receive_ = false;
  const bool server_was_late = std::exchange(peer_->accepted_with_no_receive_, false);
  if (peer_->empty_receives_.empty()) {
    ++peer_->early_messages_;
    if (counts_receives()) report_send_violation(size, "finds no receive posted");
    return;
  }
  post& receive = peer_->empty_receives_.front();
  peer_->empty_receives_.pop_front();
  peer_->owner_.rx.queue->count_completion(receive);
  // tcp reports FI_CONNECTED to the server first, but hardware reports it to the client first.
  if (uses_receive_credit_ && server_was_late)
    report_send_violation(size, "could overtake a receive that was posted after fi_accept");
  if (size > receive.size && counts_receives()) {
    report_send_violation(size, "is longer than its receive of " + std::to_string(receive.size));
  }
}

void link::disconnect() {
  if (peer_) std::exchange(peer_, nullptr)->peer_ = nullptr;
}

bool link::counts_receives() const {
  return peer_ && (uses_receive_credit_ || (get_rules().nic && get_rules().nic->count_all_receives));
}

void link::report_send_violation(std::size_t size, const std::string& fault) const {
  report_violation("a message of " + std::to_string(size) + " bytes from " + local_ + " to " + remote_ + " " + fault);
}

}  // namespace weft::test::strict_nic
