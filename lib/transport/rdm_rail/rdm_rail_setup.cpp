// The handshakes of an RDM rail and its bulk rails: `request`, `reply`, a probe and its reply over the provider, and
// then the client's `open`.

#include <weft/printable.hpp>

#include <unistd.h>

#include "base/random.hpp"
#include "ofi/resources.hpp"
#include "transport/rdm_rail/rdm_rail.hpp"

namespace weft::detail::rdm {
namespace {

// Shorter than the handshake timeout, so that the client can report the specific cause.
constexpr std::chrono::seconds probe_timeout{8};
// A client repeats its request from another endpoint if the first cannot reach the server's.
constexpr std::uint8_t max_main_requests = 4;

std::uint64_t get_thread_id() {
  thread_local const std::uint64_t id = generate_secret();
  return id + static_cast<std::uint64_t>(::getpid());  // A forked child inherits `id`.
}

[[noreturn]] void throw_unexpected(const control_message& message) {
  throw_rail_protocol_error(format_text("control message type {} is unexpected for rail {}",
                                        std::to_underlying(message.kind), std::to_underlying(message.rail)));
}

}  // namespace

void rdm_rail::send_control_message(control_message::type kind, rail_number number, std::string text) {
  bootstrap_->send(control_message{.kind = kind, .rail = number, .text = std::move(text)}.encode());
}

std::uint64_t rdm_rail::get_instance_id() const {
  return endpoint_->get_ep().get_rdm_traits().connects_synchronously ? get_thread_id() : endpoint_->get_instance_id();
}

void rdm_rail::send_endpoint_address(control_message::type kind, rail_number number, const peer_path& path) {
  const std::string address = path.get_ep().local_address().to_string();
  bootstrap_->send(control_message{kind, number, path.get_token(), engine_.get_job_key().get_fingerprint(),
                                   get_instance_id(), address}
                       .encode());
}

// For an IP address, only the advertised port is used. The host is that of the bootstrap connection.
location rdm_rail::get_peer_address(const control_message& message, const rdm_ep& local_ep) const {
  try {
    const location advertised = location::parse(message.text);
    const bool is_opaque = local_ep.get_traits().has_opaque_addresses;
    return rdm_ep::canonicalize_address(is_opaque ? advertised : location{info_.remote.host, advertised.port},
                                        local_ep.local_address());
  } catch (const failure& cause) {
    throw_rail_protocol_error(cause.what());
  }
}

void rdm_rail::advance_setup() {
  if (on_open_) {
    join_endpoint();
    ++request_count_;
    return send_endpoint_address(control_message::type::request, rail_number::main, *path_);
  }
  if (is_peer_disconnected_) return;
  has_bulk_request_ = try_direct_rail();
  if (!has_bulk_request_) return use_copying_rail();
  send_endpoint_address(control_message::type::request, bulk_number_, pending_direct_->get_path());
}

void rdm_rail::join_endpoint() {
  access_.reset();
  path_.reset();
  endpoint_ = &engine_.use_service<rail_endpoints>().get_shared_endpoint(info_.local, path_index_);
  path_.emplace(*endpoint_, static_cast<peer_path::owner&>(*this));
  access_.emplace(*path_, static_cast<copy_access::owner&>(*this), meter_);
  rdm_ep& local_ep = endpoint_->get_ep();
  has_doorbell_ = local_ep.get_completion_queue().get_descriptor() < 0;
  info_.provider = local_ep.get_provider_name();
  info_.nic = local_ep.get_nic();
  info_.limits.needs_registration = local_ep.get_traits().needs_local_registration;
  info_.limits.enforces_access = local_ep.get_registrar().enforces_access();
}

// Either condition would make a provider that connects synchronously abort the process.
void rdm_rail::check_peer(const control_message& message) {
  rdm_ep& local_ep = endpoint_->get_ep();
  if (message.job_fingerprint != engine_.get_job_key().get_fingerprint()) {
    throw failure(status::connection_refused, "the two sides have different job keys for provider " + info_.provider +
                                                  "; set the same fabric_options::job_key on both");
  }
  if (local_ep.get_rdm_traits().connects_synchronously && message.instance_id == get_thread_id() &&
      get_peer_address(message, local_ep) != local_ep.local_address()) {
    throw failure(status::connection_refused, format_text("provider {} cannot connect two endpoints on the same "
                                                          "thread; use one fabric for both ends, or a thread for each",
                                                          info_.provider));
  }
}

bool rdm_rail::try_set_peer(const control_message& message) {
  check_peer(message);
  location address = get_peer_address(message, endpoint_->get_ep());
  if (!endpoint_->try_add_peer(address, message.instance_id)) return false;
  path_->set_peer(std::move(address), message.token);
  return true;
}

void rdm_rail::on_main_control_message(const control_message& message) {
  using enum control_message::type;
  if (!on_open_) throw_unexpected(message);
  if (side_ == side::client) {
    if (message.kind != reply || !path_ || path_->has_peer()) throw_unexpected(message);
    return on_main_reply(message);
  }
  // The probe is required so that a plain TCP client cannot make this side send to an arbitrary address, which can
  // crash psm3.
  if (message.kind == open && path_ && path_->has_been_probed()) return finish_opening();
  const bool may_repeat = path_ && path_->get_ep().get_rdm_traits().keeps_packet_numbers;
  if (message.kind != request || request_count_++ >= (may_repeat ? max_main_requests : 1)) throw_unexpected(message);
  on_main_request(message);
}

void rdm_rail::on_main_request(const control_message& message) {
  try {
    join_endpoint();
    while (!try_set_peer(message)) join_endpoint();
  } catch (const failure& cause) {
    send_control_message(control_message::type::reply, rail_number::main, cause.what());
    throw;
  }
  send_endpoint_address(control_message::type::reply, rail_number::main, *path_);
}

void rdm_rail::on_main_reply(const control_message& message) {
  if (message.token == rail_token::none)
    throw failure(status::connection_refused, "the server reports: " + printable(message.text));
  if (!try_set_peer(message)) {
    if (request_count_ < max_main_requests) return advance_setup();
    throw_rail_protocol_error(format_text("{} replies had the address of an earlier endpoint", max_main_requests));
  }
  deadline_timer_.expire_after(probe_timeout);
  path_->start_probing();
}

void rdm_rail::on_connected() {
  deadline_timer_.cancel();
  send_control_message(control_message::type::open, rail_number::main);
  finish_opening();
}

void rdm_rail::finish_opening() {
  meter_.attach(endpoint_->get_ep().get_port_totals());
  std::exchange(on_open_, nullptr)(nullptr);
}

void rdm_rail::on_deadline() {
  if (is_peer_disconnected_) return endpoint_->get_ep().get_completion_queue().defer_until_drained(eof_task_);
  const std::string description = "the peer responds over TCP, but not over provider " + info_.provider + " from " +
                                  endpoint_->get_ep().local_address().to_string() + " on " + info_.nic;
  if (on_open_) {
    throw failure(
        status::host_unreachable,
        description + "; check that both NICs are on one network, and any firewall, security group or job key");
  }
  engine_.log(log_level::warning, "large transfers with " + info_.remote.to_string() + " are copied: " + description);
  use_copying_rail();
}

void rdm_rail::open_bulk_rail(rail_number next) noexcept {
  ++requested_bulk_rails_;
  if (side_ == side::server) return;
  bulk_number_ = next;
  engine_.defer(setup_task_);
}

bool rdm_rail::try_direct_rail() {
  std::string reason;
  if (endpoint_->get_ep().get_rdm_traits().close_blocks) {
    reason = "provider " + info_.provider + " can block for seconds when it closes an endpoint to reclaim a buffer";
  } else if (engine_.use_service<rail_endpoints>().dedicated_count >= engine_.get_options().zero_copy_channels) {
    reason = format_text("the dedicated endpoint count has reached fabric_options::zero_copy_channels ({})",
                         engine_.get_options().zero_copy_channels);
  } else if (!ofi::has_spare_descriptors()) {
    reason = "this process uses more than half of its descriptors (ulimit -n)";
  } else {
    try {
      pending_direct_ = make_owned<direct_rail>(engine_, endpoint_->duplicate_candidate(),
                                                static_cast<direct_rail::link&>(*this), info_);
      return true;
    } catch (const failure& cause) {
      reason = cause.what();
    }
  }
  engine_.log(log_level::info, "large transfers with " + info_.remote.to_string() + " are copied: " + reason);
  return false;
}

void rdm_rail::on_bulk_control_message(const control_message& message) {
  if (on_open_ || requested_bulk_rails_ == 0) throw_unexpected(message);
  if (is_peer_disconnected_) return;
  if (side_ == side::client) {
    if (message.kind != control_message::type::reply || message.rail != bulk_number_ ||
        !std::exchange(has_bulk_request_, false))
      throw_unexpected(message);
    if (message.token == rail_token::none) return use_copying_rail();
    pending_direct_->get_path().set_peer(get_peer_address(message, pending_direct_->get_ep()), message.token);
    deadline_timer_.expire_after(probe_timeout);
    return pending_direct_->get_path().start_probing();
  }

  // One request per `open_bulk_rail` call bounds the endpoints that a client can make this side open.
  const bool had_request = std::exchange(has_bulk_request_, message.kind == control_message::type::request);
  const bool is_expected = had_request ? message.rail == bulk_number_ : message.rail > bulk_number_;
  bulk_number_ = message.rail;
  if (is_expected && message.kind == control_message::type::open_copying) return use_copying_rail();
  if (is_expected && message.kind == control_message::type::open && pending_direct_) return on_bulk_connected();
  if (!is_expected || message.kind != control_message::type::request || had_request) throw_unexpected(message);
  if (!try_direct_rail()) return send_control_message(control_message::type::reply, bulk_number_);
  pending_direct_->get_path().set_peer(get_peer_address(message, pending_direct_->get_ep()), message.token);
  send_endpoint_address(control_message::type::reply, bulk_number_, pending_direct_->get_path());
}

void rdm_rail::on_bulk_connected() {
  if (side_ == side::client) send_control_message(control_message::type::open, bulk_number_);
  close_bulk();
  direct_ = pending_direct_.release();
  deliver_bulk_rail(std::unique_ptr<rail>(direct_));
}

void rdm_rail::use_copying_rail() {
  if (side_ == side::client) send_control_message(control_message::type::open_copying, bulk_number_);
  pending_direct_.reset();
  close_bulk();
  auto bulk = std::make_unique<copying_rail>(*this, bulk_number_);
  copying_bulk_ = bulk.get();
  deliver_bulk_rail(std::move(bulk));
}

void rdm_rail::deliver_bulk_rail(std::unique_ptr<rail> bulk) {
  deadline_timer_.cancel();
  --requested_bulk_rails_;
  on_bulk_(bulk_number_, std::move(bulk));
}

}  // namespace weft::detail::rdm
