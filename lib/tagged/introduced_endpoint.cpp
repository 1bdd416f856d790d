#include "tagged/introduced_endpoint.hpp"

#include "base/format.hpp"

namespace weft::detail::tagged {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_events = 4096;
// New links wait while the unreceived messages of peers that have left fill this many windows.
constexpr std::size_t max_orphaned_windows = 32;

void add_link_stats(const channel_link& link, traffic_stats& total) {
  const traffic_stats link_stats = link.get_stats();
  total.bytes_copied += link_stats.bytes_copied;
  total.bytes_zero_copy += link_stats.bytes_zero_copy;
  total.registrations += link_stats.registrations;
  total.fallbacks += link_stats.fallbacks;
  total.device_bytes_staged += link_stats.device_bytes_staged;
  total.device_bytes_ipc += link_stats.device_bytes_ipc;
  total.device_bytes_rdma += link_stats.device_bytes_rdma;
}

}  // namespace

introduced_endpoint::introduced_endpoint(std::shared_ptr<engine> io_engine, const rdm_options& options)
    : endpoint(std::move(io_engine), options),
      channel_options_{
          .peer_timeout = 0ms, .max_message_size = std::numeric_limits<std::size_t>::max(), .linger = options.linger} {
  info_.limits = {.max_message_size = channel_options_.max_message_size, .atomics = true, .enforces_access = true};
}

[[gnu::always_inline]] inline bool introduced_endpoint::try_send_short(const tagged_transfer& op) {
  const peer_identity* const destination = op.peer.get();
  if (!has_short_path() || !destination || destination->endpoint != incarnation_) return false;
  auto* const peer = static_cast<channel_peer*>(slots_[destination->slot].get());
  return peer && peer->identity.get() == destination &&
         peer->try_send_short(
             op, [peer] [[gnu::always_inline]] (const_segment frame) { return peer->get_channel()->try_write(frame); });
}

void introduced_endpoint::send(tagged_transfer& op) {
  engine& io_engine = *engine_;
  const engine::guard lock(io_engine);
  if (!try_send_short(op)) return begin_send(op);
  count_transfer(transfer::opcode::send, op.transferred = op.size, counters_);
  io_engine.start_completed(op);
}

void introduced_endpoint::receive(tagged_transfer& op) {
  engine& io_engine = *engine_;
  const engine::guard lock(io_engine);
  const bool is_sender_valid = !op.peer || (op.peer->endpoint == incarnation_ && !op.peer->is_removed);
  if (!has_short_path() || !is_sender_valid || op.is_allocating) return begin_receive(op);
  io_engine.start(op);
  context_.matcher.receive(op);
}

void introduced_endpoint::await_event(event_operation& op) {
  const engine::guard lock(*engine_);
  engine_->start(op);
  if (!is_open_) return engine_->complete(op, status::bad_descriptor);
  op.peer_slot = event_slot;
  event_waits_.push_back(op);
  deliver_events();
}

void introduced_endpoint::cancel(operation_id id, cancel_mode mode) {
  const engine::guard lock(*engine_);
  auto* const op = static_cast<transfer*>(engine_->find_for_cancellation(id, mode));
  if (!op || !is_open_) return;
  if (op->kind == transfer::opcode::receive) return context_.matcher.cancel(static_cast<tagged_transfer&>(*op));
  if (op->peer_slot == event_slot) return engine_->complete(*op, status::aborted);
  // Otherwise the operation's link is closing, and is about to complete it.
  if (peer_entry* peer = slots_[op->peer_slot].get()) static_cast<channel_peer*>(peer)->cancel(*op);
}

void introduced_endpoint::cancel_all() {
  const engine::guard lock(*engine_);
  cancel_receives(nullptr);
  for (const auto& [address, peer] : by_address_) static_cast<channel_peer*>(peer)->cancel_all();
}

void introduced_endpoint::close() noexcept {
  if (const auto listener = exchange_listener(nullptr)) listener->close();
  endpoint::close();
}

traffic_stats introduced_endpoint::stats() {
  const auto listener = [&] {
    const engine::guard lock(*engine_);
    return listener_;
  }();
  const std::uint64_t failed_handshakes = listener ? listener->stats().failed : 0;
  const engine::guard lock(*engine_);
  traffic_stats total = counters_;
  total.errors += failed_handshakes;
  for (const auto& link : links_) add_link_stats(*link, total);
  return total;
}

std::string introduced_endpoint::get_peer_identity(const peer_handle& peer) {
  const engine::guard lock(*engine_);
  if (!peer || peer->endpoint != incarnation_) return {};
  // The peer may have been removed before its first link, and added again.
  if (const peer_entry* entry = peer->authenticated_name ? nullptr : find_peer(peer))
    peer->authenticated_name = entry->identity->authenticated_name;
  return peer->authenticated_name.value_or("");
}

bool introduced_endpoint::has_excess_orphans() const noexcept {
  return context_.matcher.get_orphaned_cost() > max_orphaned_windows * options_.receive_window;
}

std::unique_ptr<peer_entry> introduced_endpoint::make_peer(peer_handle handle) {
  return std::make_unique<channel_peer>(*this, handle);
}

std::shared_ptr<channel_link> introduced_endpoint::make_link(const protocol::negotiated_parameters& parameters) {
  return std::make_shared<channel_link>(shared_from_this(), static_cast<channel_link::owner&>(*this), context_,
                                        parameters);
}

peer_session* introduced_endpoint::find_client(channel_link& link, incarnation client, std::string_view address) {
  const connection_info& link_info = link.get_info();
  const location claimed = location::parse(address);
  const location identity = identify_client(link_info.remote, claimed);
  channel_peer* found = nullptr;
  // A link to this endpoint itself needs an entry for each of its ends.
  for (peer_entry* entry : find_peers(identity)) {
    auto* const peer = static_cast<channel_peer*>(entry);
    const bool is_same_path = identity.is_provider_name() || peer->local_host == link_info.local.host;
    if (peer->get_link() ? is_same_path && client != incarnation_ : !found) found = peer;
  }
  if (has_excess_orphans()) return reject_client("too many messages of earlier peers have not been received");
  if (!found && by_address_.size() >= options_.max_peers)
    return reject_client(format_text("the endpoint has reached max_peers ({})", options_.max_peers));
  if (!found) found = static_cast<channel_peer*>(&insert_peer(identity));
  if (!found->try_bind(link_info.peer_identity))
    return reject_client(
        found->describe_identity_change(link_info.peer_identity, *found->identity->authenticated_name));
  found->local_host = link_info.local.host;
  found->is_behind_nat = !identity.is_provider_name() && strip_zone(identity.host) != claimed.host;
  found->is_own_client = client == incarnation_;
  is_address_fixed_ = true;
  return found;
}

// A rejected client tries again, so a repeated reason is not logged.
peer_session* introduced_endpoint::reject_client(const std::string& reason) {
  ++counters_.errors;
  if (const std::string text = "new peers wait: " + reason; text != info_.error_text) report(text);
  return nullptr;
}

void introduced_endpoint::on_link_established(channel_link& link) {
  links_.insert(std::static_pointer_cast<channel_link>(link.shared_from_this()));
  if (!is_open_) link.close(status::aborted);
}

void introduced_endpoint::on_link_closed(channel_link& link) {
  add_link_stats(link, counters_);
  auto closed = std::static_pointer_cast<channel_link>(link.shared_from_this());
  links_.erase(closed);
  engine_->destroy_unlocked(std::move(closed));
}

void introduced_endpoint::start_receive(tagged_transfer& op) {
  if (op.is_allocating && op.buffers.empty()) op.size = options_.max_message_size;
  context_.matcher.receive(op);
}

void introduced_endpoint::cancel_receives(const peer_handle& sender) {
  context_.matcher.cancel_all(sender);
  if (!sender) engine_->complete_all(event_waits_, status::aborted);
}

void introduced_endpoint::add_event(const peer_handle& peer, peer_change change) {
  if (events_.size() == max_events) events_.pop_front();
  events_.emplace_back(peer, change);
  deliver_events();
}

void introduced_endpoint::deliver_events() {
  while (!events_.empty() && !event_waits_.empty()) {
    auto& op = static_cast<event_operation&>(event_waits_.first());
    std::tie(op.peer, op.change) = std::move(events_.front());
    events_.pop_front();
    engine_->complete(op, status::ok);
  }
}

void introduced_endpoint::on_close() noexcept {
  while (!links_.empty()) (*links_.begin())->close(status::aborted);
  context_.matcher.discard_orphans();
  events_.clear();
  pacer_.close();
  name_socket_.reset();
  if (listener_) engine_->destroy_unlocked(std::move(listener_));
}

std::shared_ptr<endpoint> make_introduced_endpoint(std::shared_ptr<engine> io_engine,
                                                   const std::optional<location>& address, const rdm_options& options) {
  auto created = std::make_shared<introduced_endpoint>(std::move(io_engine), options);
  created->open(address);
  return created;
}

}  // namespace weft::detail::tagged
