#include "tagged/channel_peer.hpp"

#include "base/text.hpp"
#include "ofi/quirks/provider_sockets.hpp"
#include "tagged/introduced_endpoint.hpp"

namespace weft::detail::tagged {
namespace {

using namespace std::chrono_literals;
using hello_type = protocol::hello::hello_type;

constexpr clock::duration min_dial_delay = 1ms;
constexpr clock::duration max_dial_delay = 200ms;
constexpr clock::duration warning_delay = 3s;
constexpr std::chrono::seconds dial_probe_interval = 1s;
constexpr unsigned max_unanswered_dial_probes = 3;

}  // namespace

channel_peer::channel_peer(introduced_endpoint& parent, const peer_handle& handle)
    : peer_entry(handle),
      peer_session(parent.context_, handle),
      parent_(parent),
      dial_timer_(*parent.engine_, [this] { start_dial(); }),
      dial_probe_timer_(*parent.engine_, [this] { probe_dial(); }),
      absence_timer_(*parent.engine_, [this] { on_absent(); }),
      warning_timer_(*parent.engine_, [this] { warn_if_waiting(); }) {}

void channel_peer::submit(transfer& op) {
  if (op.kind == transfer::opcode::send) {
    // The handle may be from before the peer left, and its address was reused.
    const peer_handle& destination = static_cast<tagged_transfer&>(op).peer;
    if (destination != identity && destination->authenticated_name && !try_bind(*destination->authenticated_name)) {
      return parent_.reject(op, status::authentication_failed,
                            describe_identity_change(*identity->authenticated_name, *destination->authenticated_name));
    }
  }
  if (get_link()) get_channel()->check_connection();
  start(op);
}

bool channel_peer::try_bind(const std::string& name) {
  if (!identity->authenticated_name) identity->authenticated_name = name;
  return identity->authenticated_name == name;
}

std::string channel_peer::describe_identity_change(const std::string& actual, const std::string& expected) const {
  return format_text("the peer at {} has identity {}, but first had {}", identity->address.to_string(), quoted(actual),
                     quoted(expected));
}

void channel_peer::start_dial() {
  if (dialer_ || !needs_link()) return;
  dial_delay_ = std::clamp(dial_delay_ + dial_delay_ / 2, min_dial_delay, max_dial_delay);
  dial_timer_.expire_after(dial_delay_);
  // Each link brings a new window, so a peer could otherwise use unlimited memory by resetting its links.
  if (!has_waiting_operations() && parent_.has_excess_orphans()) return;
  if (!name_socket::is_name(identity->address)) return dial_address(identity->address);
  try {
    if (!query_socket_) query_socket_.emplace(*parent_.engine_, std::bind_front(&channel_peer::dial_address, this));
    query_socket_->query(identity->address);
  } catch (const failure& cause) {
    dial_error_ = cause.what();
  }
}

void channel_peer::dial_address(const location& target) {
  if (dialer_ || !needs_link()) return;
  dial_timer_.cancel();
  dial_time_ = clock::now();
  unanswered_probe_count_ = 0;
  dial_probe_timer_.expire_after(dial_probe_interval);
  try {
    hello_ = protocol::hello::make_request(
        framing::messages, parent_.channel_options_,
        parent_.options_.discover_rails ? hello_type::discover_rails : hello_type::single_rail);
    dialer_ = make_owned<rail_dialer>(*parent_.engine_, std::vector{target}, parent_.get_source_address(), hello_,
                                      std::bind_front(&channel_peer::on_rail, this),
                                      std::bind_front(&channel_peer::on_unreachable, this));
  } catch (const failure& cause) {
    on_unreachable(cause.get_code(), cause.what());
  }
}

// A dial has no timeout, since the peer may not be running its event loop. Without keepalive it would outlast a
// reboot of the peer's host, and the kernel's intervals between SYN packets grow to a minute.
void channel_peer::probe_dial() {
  if (!dialer_) return;
  const int socket = dialer_->get_socket();
  unanswered_probe_count_ = is_tcp_handshake_pending(socket) ? unanswered_probe_count_ + 1 : 0;
  if (unanswered_probe_count_ == max_unanswered_dial_probes)
    return on_unreachable(status::timed_out, "its host does not respond");
  if (socket >= 0 && parent_.options_.peer_timeout.count() > 0)
    ofi::enable_keepalive(socket, dial_probe_interval, dial_probe_interval);
  dial_probe_timer_.expire_after(dial_probe_interval);
}

void channel_peer::on_rail(connected_rail new_rail, const protocol::hello& reply) {
  owned<rail_dialer> finished_dialer = std::move(dialer_);
  // The best provider may have timed out only because the peer was not running its event loop, as it is now.
  const bool was_slow = new_rail.transport->get_counters().fallbacks > 0 && !new_rail.shm_link &&
                        clock::now() - dial_time_ >= warning_delay;
  if (const std::string name = new_rail.security.get_peer_identity(); !try_bind(name))
    return on_unreachable(status::authentication_failed, describe_identity_change(name, *identity->authenticated_name));
  std::shared_ptr<channel_link> link;
  try {
    link = parent_.make_link(negotiate_for_rail(new_rail, hello_, reply, reply.packet_size,
                                                connection::get_linger(parent_.channel_options_)));
  } catch (const std::bad_alloc&) {
    return on_unreachable(status::no_memory, "no memory is available for the channel");
  }
  link->attach_as_client(std::move(new_rail), hello_, reply);
  if (get_link() || (was_slow && !std::exchange(has_redialled_, true))) {
    link->close(status::aborted);
    return resume();
  }
  if (link->get_session().get_parameters().is_multi_rail) link->adopt_dialer(std::move(finished_dialer));
  local_host = link->get_info().local.host;
  dial_error_.clear();
  const location& local = parent_.info_.local;
  on_connected(*link,
               (local.is_provider_name() ? local : location{introduced_endpoint::strip_zone(local_host), local.port})
                   .to_string());
}

void channel_peer::on_unreachable(status cause, const std::string& text) {
  parent_.pacer_.remove(*this);
  dial_error_ = text;
  dialer_.reset();
  if (cause == status::authentication_failed && !get_link() && has_waiting_operations()) {
    fail_waiting(cause);
    parent_.report(dial_error_);
  }
  resume();
}

void channel_peer::on_waiting() {
  if (has_waiting_operations() && !has_warned_ && !warning_timer_.is_set()) warning_timer_.expire_after(warning_delay);
  if (!needs_link()) {
    query_socket_.reset();
    return parent_.schedule_removal(*this);
  }
  if (dialer_ || dial_timer_.is_set() || is_behind_nat) return;
  if (dial_delay_ != clock::duration()) return dial_timer_.expire_after(dial_delay_);
  parent_.pacer_.submit(*this, parent_.info_.local < identity->address);
}

void channel_peer::warn_if_waiting() {
  has_warned_ = has_waiting_operations();
  if (!has_warned_) return;
  parent_.report(format_text("still waiting for {} from {}: {}", identity->address.to_string(),
                             parent_.info_.local.to_string(),
                             dial_error_.empty() ? "it has not started, is not running its io_context, has reached "
                                                   "max_peers, or is not an rdm_endpoint with introductions"
                                                 : dial_error_));
}

void channel_peer::on_opened() {
  parent_.pacer_.remove(*this);
  for (timer* pending : {&dial_timer_, &absence_timer_, &warning_timer_}) pending->cancel();
  query_socket_.reset();
  dial_delay_ = {};
  has_warned_ = has_redialled_ = identity->is_removed = false;
  const connection_info& link_info = get_channel()->get_info();
  parent_.info_.provider = link_info.provider;
  parent_.info_.nic = link_info.nic;
  parent_.info_.limits.enforces_access = link_info.limits.enforces_access;
  parent_.info_.limits.needs_registration = link_info.limits.needs_registration;
}

void channel_peer::on_disconnected() {
  ++parent_.counters_.errors;
  dial_delay_ = min_dial_delay;
  // A peer behind NAT returns with another address, so even without a timeout it has left.
  if (parent_.options_.peer_timeout.count() > 0 || is_behind_nat)
    absence_timer_.expire_after(parent_.options_.peer_timeout);
}

void channel_peer::on_change(peer_change change) {
  if (!is_own_client) parent_.add_event(identity, change);
}

}  // namespace weft::detail::tagged
