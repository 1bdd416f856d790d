#include "tagged/name_socket.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/un.h>

#include "base/format.hpp"
#include "base/text.hpp"

namespace weft::detail::tagged {
namespace {

constexpr std::string_view socket_prefix("\0weft-", 6);

struct unix_address {
  unix_address() = default;
  explicit unix_address(const location& name) {
    const std::size_t length = (std::string(socket_prefix) + name.host).copy(value.sun_path, sizeof value.sun_path);
    size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + length);
  }
  sockaddr* data() noexcept { return reinterpret_cast<sockaddr*>(&value); }

  sockaddr_un value{.sun_family = AF_UNIX};
  socklen_t size = sizeof value;
};

}  // namespace

void name_socket::check_name(const location& name) {
  constexpr std::size_t max_length = 90;
  const std::string_view text = std::string_view(name.host).substr(std::string_view("fi_ns://").size());
  if (!text.empty() && text.size() <= max_length && !text.contains('/')) return;
  throw failure(status::invalid_argument, format_text("{} is not a valid name: expected fi_ns://NAME, with up to {} "
                                                      "characters and no /",
                                                      quoted(name.host), max_length));
}

name_socket::name_socket(engine& owner, const location& name, const location& listen_address)
    : poller_(owner.use_service<shm::poller>()), listen_address_(listen_address.to_string()) {
  open(&name);
}

name_socket::name_socket(engine& owner, result_handler on_result)
    : poller_(owner.use_service<shm::poller>()), on_result_(std::move(on_result)) {
  open(nullptr);
}

void name_socket::open(const location* name) {
  socket_ = descriptor(::socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  unix_address local = name ? unix_address(*name) : unix_address();
  // For an address with only a family, the kernel chooses a name.
  if (!socket_ || ::bind(socket_.get(), local.data(), name ? local.size : sizeof(sa_family_t)) != 0)
    throw make_system_failure(name ? ("cannot take the name " + name->host).c_str() : "cannot open a Unix socket");
  poller_.watch(socket_, *this);
}

void name_socket::query(const location& name) const {
  // Repeating an unread query would fill the peer's queue, and then its send buffer with replies.
  if (int unread_size = 0; ::ioctl(socket_.get(), SIOCOUTQ, &unread_size) == 0 && unread_size > 0) return;
  // A connected socket receives only from that peer.
  unix_address target(name);
  if (::connect(socket_.get(), target.data(), target.size) == 0) ::send(socket_.get(), "", 0, MSG_NOSIGNAL);
}

void name_socket::on_readable() {
  std::array<char, 128> text;
  unix_address sender;
  const ssize_t size = ::recvfrom(socket_.get(), text.data(), text.size(), 0, sender.data(), &sender.size);
  if (size == 0 && !on_result_)
    ::sendto(socket_.get(), listen_address_.data(), listen_address_.size(), MSG_NOSIGNAL, sender.data(), sender.size);
  if (size <= 0 || !on_result_) return;
  try {
    const location address = location::parse({text.data(), static_cast<std::size_t>(size)});
    if (const auto socket = ofi::socket_address::from_numeric(address); socket && ofi::is_local(*socket))
      on_result_(address);
  } catch (const failure&) {  // The datagram is not from an endpoint.
  }
}

}  // namespace weft::detail::tagged
