#include "network.hpp"

#include <algorithm>

#include "memory/ticket.hpp"

namespace weft::simulation {
namespace {

bool overlap(segment a, segment b) noexcept {
  return !a.empty() && !b.empty() && a.data() < b.data() + b.size() && b.data() < a.data() + a.size();
}

std::string gather_to_string(std::span<const segment> slices, std::size_t size) {
  std::string data(size, '\0');
  position start;
  gather(slices, start, std::as_writable_bytes(std::span(data)));
  return data;
}

constexpr std::uint8_t min_receives = 4;

}  // namespace

simulated_rail::simulated_rail(simulated_link& link, std::size_t side)
    : link_(link), side_(side), node_(*link.nodes_[side]), receive_size_(node_.protocol.get_parameters().packet_size) {
  const link_properties& properties = link_.properties_;
  capabilities_ = {properties.pins_memory, properties.is_nic, properties.is_nic ? min_receives : std::uint8_t{0},
                   properties.is_nic ? 32U : 4U};
  capabilities_.sends_payloads_directly = properties.is_local_socket && !is_bulk(link_.id);
  if (is_bulk(link_.id)) {
    capabilities_.max_sends = 64;
    capabilities_.packs_extents = !properties.is_nic && !properties.pins_memory;
    receive_size_ = packed_access::max_packet_size;
  }
  post_receives();
}

simulated_rail& simulated_rail::get_peer() const noexcept { return link_.rails[1 - side_]; }

void simulated_rail::post_receives() {
  while (receives_.size() < min_receives || (receives_.size() < planned_receives_ &&
                                             !link_.simulator_.one_in(link_.properties_.allocation_failure_one_in))) {
    receives_.push_back(receive_size_);
    ++receives_posted_;
  }
}

void simulated_rail::configure_receives(std::size_t size, std::size_t count) {
  receive_size_ = size;
  planned_receives_ = count;
  post_receives();
}

void simulated_rail::send(packet_ptr outgoing) {
  require(state_ == state::open && can_send(), "a packet is sent only on an open rail with send capacity");
  if (node_.on_send && !is_bulk(link_.id)) node_.on_send(outgoing->get_bytes());
  if (link_.properties_.is_nic) {
    require(static_cast<std::uint16_t>(get_peer().receives_posted_ - sent_++) > 0,
            "a packet is sent only for a receive that is posted");
  }
  link_.transmit(1 - side_, outgoing->size,
                 [this, bytes = std::string(to_text(outgoing->get_bytes()))] { get_peer().receive(to_bytes(bytes)); });
  ++sends_in_flight_;
  // As on a socket, a send can complete long before it arrives.
  link_.simulator_.schedule_after(link_.simulator_.random_duration(100us), [this] {
    --sends_in_flight_;
    if (state_ == state::open) observer_->on_ready(*this);
  });
}

std::size_t simulated_rail::send_with_payload(packet_ptr outgoing, const_segment payload) {
  rail::send_with_payload(std::move(outgoing), payload);
  return link_.simulator_.one_in(4) ? payload.size() / 2 : payload.size();
}

void simulated_rail::receive(const_segment bytes) {
  if (state_ != state::open) return;
  apply_delayed_writes();
  require(bytes.size() <= receives_.front(), "a packet fits the peer's receive");
  const packet_ptr arrived = packet_ptr::allocate_on_heap(receives_.front());
  receives_.pop_front();
  std::ranges::copy(bytes, arrived->data);
  arrived->size = static_cast<std::uint32_t>(bytes.size());

  const bool may_keep = !link_.simulator_.one_in(link_.properties_.allocation_failure_one_in);
  // A rail with growable packets has so few receives that it posts the replacement only after this packet.
  if (may_keep && link_.properties_.is_nic) post_receives();
  observer_->on_packet(*this, *arrived, may_keep);
  require(may_keep || arrived->reference_count == 1, "a packet is retained only if may_keep is set");
  post_receives();
  if (state_ == state::open && !may_keep) observer_->on_ready(*this);
}

void simulated_rail::start_access(rma_transfer& op) {
  require(state_ == state::open, "nothing is posted on a closed rail");
  require(is_bulk(link_.id), "only a bulk rail carries RMA");
  require(accesses_.try_emplace(&op, op.buffers.begin(), op.buffers.end()).second,
          "a transfer is posted once at a time");
  const std::size_t remote_side = 1 - side_;
  const std::size_t size = op.size;
  std::vector<std::pair<rma_address, std::size_t>> remote_ranges;
  if (op.offsets.empty()) remote_ranges.emplace_back(op.remote, size);
  for (std::size_t index = 0; index < op.offsets.size(); ++index) {
    remote_ranges.emplace_back(rma_address{op.remote.address + op.offsets[index], op.remote.key},
                               op.buffers[index].size());
  }
  const auto resolve = [this, remote_ranges](bool writes) {
    std::vector<segment> memory;
    memory.reserve(remote_ranges.size());
    for (const auto& [remote_address, length] : remote_ranges)
      memory.push_back(get_peer().node_.resolve(link_.id, remote_address, length, writes));
    return memory;
  };

  if (op.kind == transfer::opcode::get) {
    return link_.transmit(remote_side, 0, [=, this, &op] {
      get_peer().apply_delayed_writes();
      link_.transmit(side_, size, [this, &op, data = gather_to_string(resolve(false), size)] {
        position start;
        scatter(to_bytes(data), accesses_.at(&op), start);
        complete_transfer(op);
      });
    });
  }
  link_.transmit(remote_side, size,
                 [=, this, &op, data = gather_to_string(op.buffers, size), put = node_.puts_completed] {
                   get_peer().delayed_writes_.emplace_back([=, this] {
                     require(!node_.puts_succeeded.contains(put) || node_.ended,
                             "no write is applied after its put has succeeded");
                     require(std::exchange(node_.latest_applied_put, put) <= put || node_.ended,
                             "no write is applied after one of a later put");
                     position start;
                     scatter(to_bytes(data), resolve(true), start);
                   });
                   if (!link_.properties_.is_nic) get_peer().apply_delayed_writes();
                   link_.transmit(side_, 0, [this, &op] { complete_transfer(op); });
                 });
}

std::optional<std::chrono::milliseconds> simulated_rail::get_idle_time() const noexcept {
  return std::chrono::floor<std::chrono::milliseconds>(link_.simulator_.now() - link_.last_delivery_);
}

void simulated_rail::apply_delayed_writes() {
  for (const auto& apply_write : std::exchange(delayed_writes_, {})) apply_write();
}

void simulated_rail::complete_transfer(transfer& op) {
  if (state_ != state::open) return;
  accesses_.erase(&op);
  observer_->on_transferred(*this, op);
}

std::optional<registered_memory> simulated_rail::register_memory(segment slice, segment buffer,
                                                                 registration_purpose purpose) {
  simulator& random_source = link_.simulator_;
  require(contains(buffer, slice), "a slice lies within its buffer");
  if (random_source.one_in(link_.properties_.allocation_failure_one_in)) return std::nullopt;
  const segment registered_range = capabilities_.pins_memory && random_source.one_in(2) ? slice : buffer;
  if (purpose == registration_purpose::local_sink || purpose == registration_purpose::local_source)
    return registered_memory{registered_range};
  return node_.open_for_reading(link_.id, registered_range);
}

void simulated_rail::report_failure() {
  if (state_ == state::open) observer_->on_lost(*this, status::eof);
}

void simulated_rail::close() noexcept {
  const auto finish_closing = [this] {
    apply_delayed_writes();
    state_ = state::closed;
    accesses_.clear();
    link_.transmit(1 - side_, 0, [this] { get_peer().report_failure(); });
  };
  if (!link_.properties_.closes_slowly || !observer_) return finish_closing();
  state_ = state::closing;
  link_.simulator_.schedule_after(link_.simulator_.random_duration(5ms), [this, finish_closing] {
    finish_closing();
    observer_->on_closed(*this);
  });
}

bool simulated_rail::references_memory(segment memory) const noexcept {
  return std::ranges::any_of(accesses_, [&](const auto& access) {
    return std::ranges::any_of(access.second, [&](segment slice) { return overlap(slice, memory); });
  });
}

simulated_link::simulated_link(simulator& event_loop, rail_id id, std::array<node*, 2> nodes, double bytes_per_second,
                               link_properties properties)
    : id(id),
      simulator_(event_loop),
      nodes_(nodes),
      properties_(properties),
      rate_(bytes_per_second),
      delay_(1us + event_loop.random_duration(2ms)) {}

void simulated_link::connect() {
  connect(0);
  connect(1);
}

void simulated_link::connect(std::size_t side) {
  simulator_.schedule_after(simulator_.random_duration(1ms), [this, &end = rails.at(side)] {
    end.state_ = simulated_rail::state::open;
    end.node_.attach(id, end);
  });
}

void simulated_link::disconnect() {
  is_disconnected_ = true;
  for (simulated_rail& end : rails)
    simulator_.schedule_after(2ms + simulator_.random_duration(50ms), [&end] { end.report_failure(); });
}

bool simulated_link::is_healthy() const noexcept {
  return std::ranges::count(rails, simulated_rail::state::open, &simulated_rail::state_) == 2 && !is_disconnected_ &&
         stalled_until_ <= simulator_.now();
}

void simulated_link::transmit(std::size_t destination_side, std::size_t size, std::function<void()> on_arrival) {
  pipe& direction = pipes_[destination_side];
  const std::chrono::duration<double> transmit_time(static_cast<double>(size) / rate_);
  direction.busy_until = std::max(direction.busy_until, simulator_.now()) + std::chrono::ceil<duration>(transmit_time);
  direction.items.push_back(std::move(on_arrival));
  simulator_.schedule_at(direction.busy_until + delay_, [this, destination_side] { deliver(destination_side); });
}

void simulated_link::deliver(std::size_t destination_side) {
  if (is_disconnected_ || rails[destination_side].state_ >= simulated_rail::state::closing) return;
  if (rails[destination_side].state_ == simulated_rail::state::unconnected || simulator_.now() < stalled_until_) {
    return simulator_.schedule_at(std::max(stalled_until_, simulator_.now() + 500us),
                                  [this, destination_side] { deliver(destination_side); });
  }
  const auto on_arrival = std::move(pipes_[destination_side].items.front());
  pipes_[destination_side].items.pop_front();
  last_delivery_ = simulator_.now();
  on_arrival();
}

void node::attach(rail_id id, simulated_rail& end) {
  rail_id& latest = latest_[get_path_index(id) + (is_bulk(id) ? max_paths : 0)];
  if (latest < id) protocol.drop_rail(latest, is_bulk(id) ? status::ok : status::connection_reset);
  if (protocol.has_ended() || latest > id) return end.close();
  latest = id;
  rails_[id] = &end;
  protocol.attach(id, end, end.get_capabilities().initial_receives);
}

void node::on_rail_closed(rail_id rail, status cause) {
  require(rails_.extract(rail).mapped()->is_closed(), "a rail is removed only when it has closed");
  if (cause != status::ok && !is_bulk(rail) && on_rail_lost) on_rail_lost(rail);
}

void node::set_session_timer(time_point expiry_time) {
  simulator_.schedule_at(expiry_time, [this, generation = ++timer_generation_] {
    if (generation == timer_generation_) protocol.on_timer();
  });
}

void node::complete(operation& op, status result) {
  require(!op.is_linked(), "a completed operation is unlinked");
  op.result = result;
  on_complete(op);
}

void node::on_ended(status cause, const std::string& text) {
  require(!ended && rails_.empty(), "a session ends once, with its rails closed");
  ended = cause;
  ended_text = text;
}

registered_memory node::open_for_reading(rail_id rail, segment memory) {
  auto registration = std::make_shared<int>();
  windows_.push_back({memory, rail, registration});
  return {memory, {0, windows_.size() - 1}, nullptr, std::move(registration)};
}

grant_id node::expose(segment memory) { return grants_.emplace(grant_id{++grant_count_}, memory).first->first; }

void node::revoke(grant_id grant) {
  grants_.erase(grant);
  protocol.revoke(grant);
}

void node::drop(grant_id grant) {
  grants_.erase(grant);
  protocol.drop(grant);
  revoked.insert(grant);
}

void node::read_notifications(grant_id grant) {
  unread_notifications.erase(grant);
  protocol.on_notification_space(grant);
}

std::size_t node::request_notification_space(grant_id grant, std::size_t credit) {
  require(grants_.contains(grant), "only a live grant gives notification credit");
  return notification_limit - unread_notifications[grant].size() - credit;
}

void node::push_notification(grant_id grant, std::uint64_t value) {
  std::vector<std::uint64_t>& unread = unread_notifications[grant];
  require(grants_.contains(grant) && unread.size() < notification_limit, "a notification has space in a live grant");
  unread.push_back(value);
  if (on_notification) on_notification(value);
}

std::optional<grant_view> node::find_grant(grant_id grant) {
  if (!grants_.contains(grant)) return std::nullopt;
  return grant_view{grants_.at(grant), remote_access::read_write};
}

// A raw ticket's key is its grant's id, and its base address is `raw_base_address`.
std::optional<grant_view> node::find_raw_grant(rma_address start, std::size_t /*size*/, remote_access /*required*/) {
  auto view = find_grant(grant_id{start.key});
  if (view) view->base_address = raw_base_address;
  return view;
}

std::optional<rma_address> node::open_grant(grant_id grant, rail_id rail) {
  windows_.push_back({grants_.at(grant), rail, {}, grant});
  return rma_address{0, windows_.size() - 1};
}

segment node::resolve(rail_id rail, rma_address remote_address, std::size_t size, bool writes) {
  const memory_window& window = windows_.at(remote_address.key);
  require(window.rail == rail, "a key is used only on its own rail");
  require(is_in_bounds(remote_address.address, size, window.memory.size()), "an access stays in bounds");
  if (window.grant == grant_id::none) {
    require(!writes && !window.registration.expired(), "a message is only read, and only while it is registered");
  } else {
    require(!revoked.contains(window.grant), "a revoked grant is never accessed");
  }
  return window.memory.subspan(remote_address.address, size);
}

bool node::references_memory(segment memory) const noexcept {
  return std::ranges::any_of(rails_, [&](const auto& rail) { return rail.second->references_memory(memory); }) ||
         std::ranges::any_of(windows_, [&](const memory_window& window) {
           return !window.registration.expired() && overlap(window.memory, memory);
         });
}

}  // namespace weft::simulation
