#include "channel/connection.hpp"

#include <algorithm>

#include "channel/device/device_link.hpp"
#include "channel/heartbeat_source.hpp"
#include "diagnosis/warnings.hpp"
#include "memory/range_check.hpp"
#include "ofi/resources.hpp"
#include "transport/multiplexed_rail.hpp"

namespace weft::detail {

using protocol::rail_id;

protocol::duration connection::get_linger(const channel_options& options) noexcept {
  return std::min<std::chrono::milliseconds>(options.linger, std::chrono::years(1));
}

connection::connection(engine& io_engine, const protocol::negotiated_parameters& parameters)
    : engine_(io_engine.get_shared()),
      addresses_(io_engine.use_service<memory_table>().get_address_space()),
      session_(*this, parameters),
      timer_(io_engine, [this] { session_.on_timer(); }) {
  session_.get_context().has_device_memory = &io_engine.use_service<memory_table>().get_devices().is_enabled();
  session_.get_context().is_next_handler_immediate = &io_engine.get_next_handler_flag();
}

connection::~connection() = default;

protocol::device_transport* connection::get_device_transport() {
  const auto expose_window = [this](segment memory) {
    try {
      return std::pair(expose_to_peer(memory, remote_access::read_write), true);
    } catch (const failure&) {
      return std::pair(expose_unregistered(memory, remote_access::read_write), false);
    }
  };
  if (!device_link_) device_link_ = std::make_unique<device::device_link>(*engine_, session_, info_, expose_window);
  return device_link_.get();
}

void connection::attach(connected_rail new_rail) {
  // A shared-memory rail is never combined with other rails.
  if (self_ && (shm_link_ || new_rail.shm_link)) return;
  const std::size_t index = get_path_index(new_rail.id);
  if (index >= paths_.size()) paths_.resize(index + 1);
  if (is_bulk(new_rail.id)) return attach_bulk(std::move(new_rail));
  if (session_.has_ended() || new_rail.id <= paths_[index].latest_main) return;
  if (new_rail.security.is_encrypted != session_.get_parameters().is_encrypted) return;
  if (new_rail.security.is_encrypted) multiplex_rail(new_rail);
  const connection_info& rail_info = new_rail.transport->get_connection_info();
  const bool is_first = !self_;
  if (is_first) {
    engine_->register_closable(*this);
    self_ = shared_from_this();
    info_ = rail_info;
    info_.limits.max_message_size = session_.get_parameters().peer.max_message_size;
    info_.limits.max_private_data = 0;
    info_.limits.atomics = true;
    info_.peer_identity = new_rail.security.get_peer_identity();
    if (new_rail.security.is_encrypted) info_.limits.enforces_access = true;
    shm_link_ = new_rail.shm_link;
    if (shm_link_) shm_link_->set_bulk_handler(std::bind_front(&connection::attach_linked_bulk, this, index));
  }
  if (new_rail.rdm_link)
    new_rail.rdm_link->set_bulk_handler(std::bind_front(&connection::attach_linked_bulk, this, index));
  // The client redials a path only after it has abandoned the previous rail on that path.
  path& rail_path = paths_[index];
  session_.drop_rail(rail_path.latest_main, status::connection_reset);
  if (session_.has_ended()) return;

  if (rail_path.latest_main == rail_id::none) warn_if_subnet_shared(rail_info);
  rail_path.latest_main = new_rail.id;
  rail_path.stats.local_address = rail_info.local.to_string();
  rail_path.stats.remote_address = rail_info.remote.to_string();
  rail_path.stats.provider = rail_info.provider;
  rail_path.stats.domain = rail_info.nic;
  log_rail(log_level::info, rail_path, rail_path.stats.losses > 0 ? "has rejoined" : "is up");
  const connected_rail& added = rails_.emplace_back(std::move(new_rail));
  session_.attach(added.id, *added.transport, added.peer_receive_count);
  if (is_first) on_established();
}

// A single rail copies through frames instead, in packets that can grow.
void connection::multiplex_rail(connected_rail& new_rail) {
  const auto& parameters = session_.get_parameters();
  if (!parameters.is_multi_rail) return;
  auto link = std::make_unique<multiplexed_rail>(
      *engine_, *new_rail.transport, parameters.packet_size,
      std::make_unique<heartbeat_source>(session_.get_context().packets, new_rail.id));
  link->set_bulk_handler(std::bind_front(&connection::attach_linked_bulk, this, get_path_index(new_rail.id)));
  wrap_transport(new_rail, std::move(link));
}

void connection::warn_if_subnet_shared(const connection_info& added) {
  for (const connected_rail& attached_rail : rails_) {
    if (const auto warning =
            ofi::explain_shared_subnet(added.local, attached_rail.transport->get_connection_info().local))
      return engine_->log(log_level::warning, *warning);
  }
}

void connection::attach_as_client(connected_rail new_rail, const protocol::hello& request,
                                  const protocol::hello& reply) {
  bulk_hello_ = request;
  bulk_hello_.type = protocol::hello::hello_type::join;
  bulk_hello_.channel = reply.channel;
  attach(std::move(new_rail));
}

bulk_secrets connection::get_bulk_secrets(const connected_rail& main_rail, rail_id id, const location& client) const {
  const auto& records = main_rail.security.records;
  if (!records) return {.client = bulk_hello_.secret};
  return {records->export_secret("EXPORTER-weft-bulk-client", std::to_underlying(id), remove_zone(client.host)),
          records->export_secret("EXPORTER-weft-bulk-server", std::to_underlying(id))};
}

std::optional<std::uint64_t> connection::authorize_bulk_rail(const protocol::hello& request, const location& client) {
  if (!engine_->get_credentials())
    return request.secret == bulk_hello_.secret ? std::optional<std::uint64_t>(0) : std::nullopt;
  const std::size_t index = get_path_index(request.rail);
  const auto main_rail = index < paths_.size() ? find_rail(paths_[index].latest_main) : rails_.end();
  if (main_rail == rails_.end() || request.rail <= paths_[index].latest_authorized_bulk) return std::nullopt;
  const bulk_secrets secrets = get_bulk_secrets(*main_rail, request.rail, client);
  if (request.secret != secrets.client) return std::nullopt;
  paths_[index].latest_authorized_bulk = request.rail;
  return secrets.server;
}

void connection::attach_bulk(connected_rail new_rail) {
  rail_id& latest = paths_[get_path_index(new_rail.id)].latest_bulk;
  if (new_rail.id <= latest) return;
  session_.drop_rail(std::exchange(latest, new_rail.id), status::ok);
  if (session_.has_ended()) return;
  const connected_rail& added = rails_.emplace_back(std::move(new_rail));
  session_.attach(added.id, *added.transport, 0);
}

void connection::attach_linked_bulk(std::size_t path_index, rail_number number, std::unique_ptr<rail> new_rail) {
  const auto serial = std::to_underlying(number);
  if (serial > protocol::max_serial)
    return session_.fail(status::malformed_frame,
                         format_text("bulk rail serial number {} exceeds limit {}", serial, protocol::max_serial));
  attach_bulk({protocol::make_bulk_id(serial, path_index), {new_rail.release(), rail_deleter{engine_.get()}}});
}

// Returns whether the rail will open, or nullopt if it needs a connection of its own.
std::optional<bool> connection::open_linked_bulk(rail_id main_rail) {
  if (session_.get_parameters().is_encrypted) {
    rail& transport = *find_rail(main_rail)->transport;
    if (!transport.get_capabilities().opens_bulk_rail || linked_bulk_serial_ == protocol::max_serial) return false;
    if (session_.get_parameters().is_client)
      static_cast<multiplexed_rail&>(transport).open_bulk_rail(rail_number{++linked_bulk_serial_});
    return true;
  }
  if (shm_link_) {
    const bool has_serials_left =
        paths_[get_path_index(main_rail)].latest_bulk < protocol::make_bulk_id(protocol::max_serial, 0);
    if (has_serials_left) shm_link_->open_bulk_rail();
    return has_serials_left;
  }
  if (rdm::rdm_rail* const link = find_rail(main_rail)->rdm_link) {
    if (linked_bulk_serial_ == protocol::max_serial) return false;
    link->open_bulk_rail(rail_number{++linked_bulk_serial_});
    return true;
  }
  return std::nullopt;
}

std::optional<std::uint16_t> connection::admit_bulk_rail(rail_id main_rail) {
  constexpr std::uint16_t main_rail_port = 0;
  if (const auto is_opening = open_linked_bulk(main_rail))
    return *is_opening ? std::optional(main_rail_port) : std::nullopt;
  // Leave descriptors for new channels, which require one; a bulk rail is optional.
  if (!ofi::has_spare_descriptors()) return std::nullopt;
  if (admit_bulk_rails_()) return main_rail_port;
  if (!bulk_acceptor_)
    bulk_acceptor_ =
        make_owned<bulk_acceptor>(*engine_, bulk_hello_, std::bind_front(&connection::authorize_bulk_rail, this),
                                  std::bind_front(&connection::attach, this));
  try {
    return bulk_acceptor_->listen_for_rail(get_path_index(main_rail),
                                           find_rail(main_rail)->transport->get_connection_info());
  } catch (const failure& cause) {
    engine_->log(log_level::info, std::string("cannot listen for a bulk rail: ") + cause.what());
    return std::nullopt;
  }
}

bool connection::dial_bulk_rail(rail_id main_rail, std::uint16_t port) {
  if (const auto is_opening = open_linked_bulk(main_rail)) return *is_opening;
  if (!ofi::has_spare_descriptors()) return false;
  if (!bulk_dialer_) {
    bulk_dialer_ = make_owned<bulk_dialer>(*engine_, bulk_hello_, std::bind_front(&connection::attach, this),
                                           std::bind_front(&protocol::session::on_bulk_failed, &session_));
  }
  const connected_rail& main = *find_rail(main_rail);
  const connection_info& main_info = main.transport->get_connection_info();
  return bulk_dialer_->start_dial(get_path_index(main_rail), main_info, port,
                                  [&](rail_id id) { return get_bulk_secrets(main, id, main_info.local); });
}

void connection::on_bulk_unavailable(const std::string& reason) {
  engine_->log(log_level::info, format_text("transfers with {} are copied, because there is no bulk rail: {}",
                                            info_.remote.to_string(), reason));
}

void connection::adopt_dialer(owned<rail_dialer> dialer) noexcept {
  dialer_ = std::move(dialer);
  dialer_->set_rail_handler(
      [this](connected_rail new_rail, const protocol::hello& /*reply*/) { attach(std::move(new_rail)); });
}

void connection::on_rail_closed(rail_id id, status cause) {
  path& rail_path = paths_[get_path_index(id)];
  const auto closed = find_rail(id);
  WEFT_ASSERT(closed != rails_.end());
  rail_path.stats.traffic += closed->transport->get_counters();
  const std::string reason = cause == status::eof || cause == status::malformed_frame
                                 ? closed->transport->get_connection_info().error_text
                                 : std::string();
  rails_.erase(closed);

  if (cause == status::ok || session_.is_ending()) return;
  if (is_bulk(id)) {
    if (!reason.empty())
      engine_->log(log_level::warning, "the bulk rail to " + rail_path.stats.remote_address + " has failed: " + reason);
    return;
  }
  ++rail_path.stats.losses;
  const char* default_reason =
      cause == status::timed_out ? "nothing was received within rail_timeout" : "the connection was lost";
  log_rail(log_level::warning, rail_path, "is down: " + (reason.empty() ? default_reason : reason));
  if (dialer_ && id == rail_path.latest_main) dialer_->schedule_redial(id);
}

void connection::log_rail(log_level level, const path& rail_path, const std::string& event) {
  if (!session_.get_parameters().is_multi_rail) return;
  const rail_stats& stats = rail_path.stats;
  engine_->log(level, format_text("the rail from {} to {} on {} {}", stats.local_address, stats.remote_address,
                                  stats.domain, event));
}

void connection::set_session_timer(protocol::time_point expiry_time) {
  if (!session_.has_ended()) timer_.expire_at(expiry_time);
}

bool connection::check_destination(std::span<const segment> buffers, std::size_t size) {
  const segment prefix = buffers.front().first(std::min(size, buffers.front().size()));
  const auto error =
      find_bad_range(*engine_, prefix.size() == size ? std::span(&prefix, 1) : buffers, remote_access::write);
  if (error) info_.error_text = error->what();
  return !error;
}

void connection::fail_if_inherited() {
  if (shm_link_ && shm_link_->is_inherited())
    session_.fail(status::connection_reset, shm::shm_rail::inherited_error_text);
}

bool connection::has_memory_fault(std::span<const segment> buffers, bool is_write) {
  // Unlike `find_bad_range`, this does not trust the earlier check of a region.
  return report_fault(addresses_.find_fault(buffers, is_write));
}

bool connection::is_truncated(std::span<const segment> buffers, position start, std::size_t size) {
  return report_fault(addresses_.find_truncation(buffers, start, size));
}

bool connection::report_fault(const std::optional<address_space::fault>& fault) {
  if (fault)
    info_.error_text = format_text("a transfer was interrupted: address {:#x} {}", fault->address, fault->reason);
  return fault.has_value();
}

void connection::reject_operation(operation& op, status error, std::string text) {
  ++rejection_count_;
  info_.error_text = std::move(text);
  engine_->complete(op, error);
}

std::shared_ptr<grant_record> connection::expose(segment memory, remote_access rights, bool is_public) {
  if (rails_.empty() || session_.has_ended())
    throw failure(status::not_connected, "cannot expose memory: the connection has ended");
  const connected_rail& oldest_rail = *std::ranges::min_element(rails_, {}, &connected_rail::id);
  const auto resolve_address = [&](const persistent_memory& granted) {
    if (granted.device) return rma_address();  // Only a lookup yields a key.
    try {
      // The key in a ticket serves peers that do not look up the grant, such as a `msg_endpoint`. Those use the
      // network.
      if (is_public && oldest_rail.network_memory) return oldest_rail.network_memory->expose(granted);
    } catch (const failure&) {
      // Shared memory needs no registration, so the grant still works for the channel's own peer.
    }
    return oldest_rail.transport->expose(granted);
  };
  auto grant =
      std::make_shared<grant_record>(*engine_, memory, rights, oldest_rail.transport->get_connection_info().local,
                                     incarnation::unknown, resolve_address);
  track_grant(*grant);
  return grant;
}

std::shared_ptr<grant_record> connection::expose_unregistered(segment memory, remote_access rights) {
  auto grant = std::make_shared<grant_record>(*engine_, memory, rights, info_.local, incarnation::unknown,
                                              [](const persistent_memory& /*granted*/) { return rma_address(); });
  track_grant(*grant);
  return grant;
}

void connection::track_grant(grant_record& grant) {
  grants_.emplace(grant.get_id(), &grant);
  grant.add_user(*this);
}

std::optional<grant_view> connection::find_grant(grant_id id) {
  const grant_record* grant = engine_->use_service<grant_table>().find(id);
  if (!grant) return std::nullopt;
  return grant->get_view();
}

// Raw tickets are too rare to justify an index that every grant pays for.
std::optional<grant_view> connection::find_raw_grant(rma_address start, std::size_t size, remote_access required) {
  const auto make_view = [](const grant_record& grant) { return grant.get_view(grant.ticket.range.base.address); };
  const auto is_match = [&](const grant_record& grant) {
    return grant.ticket.range.base.key == start.key && make_view(grant).get_range(start.address, size, required);
  };
  const grant_table& table = engine_->use_service<grant_table>();
  const grant_record* grant = table.find(cached_raw_grant_);
  if (!grant || !is_match(*grant)) grant = table.find_if(is_match);
  if (!grant) return std::nullopt;
  cached_raw_grant_ = grant->get_id();
  return make_view(*grant);
}

std::optional<rma_address> connection::open_grant(grant_id grant, rail_id id) {
  grant_record& record = *engine_->use_service<grant_table>().find(grant);
  rail& transport = *find_rail(id)->transport;
  try {
    const rma_address remote_address = transport.expose(record.get_memory());
    track_grant(record);
    return remote_address;
  } catch (const failure& cause) {
    engine_->log(log_level::warning,
                 "cannot open a grant on " + transport.get_connection_info().nic + ": " + cause.what());
    return std::nullopt;
  }
}

void connection::on_revoked(grant_id id) { grants_.extract(id).mapped()->release(*this); }

std::size_t connection::request_notification_space(grant_id id, std::size_t credit) {
  grant_record& grant = *engine_->use_service<grant_table>().find(id);
  track_grant(grant);
  return grant.request_notification_space(*this, credit);
}

void connection::force_revoke(grant_record& grant) noexcept {
  grants_.erase(grant.get_id());
  session_.drop(grant.get_id());
}

void connection::force_close() noexcept { session_.fail(status::aborted, {}); }

void connection::on_port(std::string_view address) {
  if (dialer_) dialer_->add_advertised_address(address);
}

void connection::on_ended(status cause, const std::string& text) {
  if (cause != status::ok) info_.error_text = text;
  if (cause != status::ok && cause != status::aborted) {
    engine_->log(log_level::warning, "the connection with " + info_.remote.to_string() + " has failed: " + text);
  }
  timer_.cancel();
  dialer_.reset();
  bulk_dialer_.reset();
  bulk_acceptor_.reset();
  admit_bulk_rails_ = nullptr;
  shm_link_ = nullptr;
  rails_.clear();
  closable::unlink();
  for (const auto& [id, grant] : std::exchange(grants_, {})) grant->release(*this);
  if (device_link_) device_link_->on_session_ended();
  engine_->destroy_unlocked(std::move(self_));
}

traffic_stats connection::get_stats() const {
  traffic_stats total = session_.get_unassigned_stats();
  total.errors += rejection_count_;
  for (const path& rail_path : paths_) total += rail_path.stats.traffic;
  for (const connected_rail& attached_rail : rails_) total += attached_rail.transport->get_counters();
  return total;
}

std::vector<rail_stats> connection::get_rail_stats() const {
  std::vector<rail_stats> all_stats;
  for (const path& rail_path : paths_) {
    if (rail_path.latest_main == rail_id::none) continue;
    rail_stats& path_stats = all_stats.emplace_back(rail_path.stats);
    const auto current = find_rail(rail_path.latest_main);
    path_stats.up = current != rails_.end();
    if (path_stats.up) path_stats.traffic += current->transport->get_counters();
    if (const auto bulk = find_rail(rail_path.latest_bulk); bulk != rails_.end())
      path_stats.traffic += bulk->transport->get_counters();
  }
  return all_stats;
}

}  // namespace weft::detail
