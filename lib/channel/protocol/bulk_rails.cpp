#include "channel/protocol/bulk_rails.hpp"

#include <algorithm>

namespace weft::detail::protocol {
namespace {

using event_type = frame::bulk_rail::event_type;

constexpr duration retry_delay = std::chrono::seconds(10);
// Bounds the delay of a transfer if a firewall drops the connection attempt. It does not apply to a main rail that
// opens its bulk rail itself: that can take longer, and ends with a copying rail if the peer is unreachable.
constexpr duration max_open_wait = std::chrono::seconds(1);
// Allows one retry for a server that was suspended, or closed its listener, just after it sent its invitation.
constexpr unsigned max_failed_dials = 2;
// Prevents an access that breaks every bulk rail from being retried indefinitely.
constexpr unsigned max_consecutive_failures = 4;

constexpr const char* server_rejection_reason = "the server is short of descriptors, or cannot listen";

}  // namespace

bulk_rails::path& bulk_rails::get_path(std::size_t index) {
  if (index >= paths_.size()) paths_.resize(index + 1);
  return paths_[index];
}

rail_state* bulk_rails::find_on_path(std::size_t index) const noexcept {
  return index < paths_.size() ? paths_[index].open_rail.get() : nullptr;
}

rail_state* bulk_rails::find(rail_id id) const noexcept {
  rail_state* bulk_rail = find_on_path(get_path_index(id));
  return bulk_rail && bulk_rail->id == id ? bulk_rail : packets_.find(id);
}

rail_state& bulk_rails::get_state(const rail& transport) const noexcept {
  return *std::ranges::find_if(paths_, [&](const path& rail_path) {
            return rail_path.open_rail && &rail_path.open_rail->transport == &transport;
          })->open_rail;
}

rail_state* bulk_rails::select_rail(rail_state& main) {
  if (parameters_.is_encrypted && !main.transport.get_capabilities().opens_bulk_rail) return select_for_copying(main);
  path& rail_path = get_path(get_path_index(main.id));
  if (rail_path.open_rail && rail_path.open_rail->is_confirmed) return rail_path.open_rail.get();
  const time_point now = time_.now();
  if (!rail_path.copy_start_time)
    rail_path.copy_start_time = main.transport.get_capabilities().opens_bulk_rail ? never : now + max_open_wait;
  if (!rail_path.open_rail && !rail_path.is_requested && now >= rail_path.retry_time) request_rail(main);
  return time_.has_passed(*rail_path.copy_start_time, now) ? select_for_copying(main) : nullptr;
}

// A client sends a request before it dials. So it never dials a port that another program has taken over, and no
// attempt times out merely because the server is suspended.
void bulk_rails::request_rail(const rail_state& main) {
  get_path(get_path_index(main.id)).is_requested = true;
  if (parameters_.is_client) {
    packets_.write(frame::bulk_rail{main.id, event_type::request});
  } else if (const auto invitation = make_invitation(main)) {
    packets_.write(*invitation);
  }
}

std::optional<frame::bulk_rail> bulk_rails::make_invitation(const rail_state& main) {
  if (const auto port = host_.admit_bulk_rail(main.id)) return frame::bulk_rail{main.id, event_type::invitation, *port};
  fall_back(get_path(get_path_index(main.id)), server_rejection_reason);
  return std::nullopt;
}

void bulk_rails::dial_rail(const rail_state& main, std::uint16_t port) {
  path& rail_path = get_path(get_path_index(main.id));
  if (rail_path.open_rail || std::exchange(rail_path.is_dialling, true) || host_.dial_bulk_rail(main.id, port)) return;
  on_dial_failed(
      get_path_index(main.id),
      {status::not_supported, "this process is short of descriptors, or the channel has used all rail serial numbers"});
}

void bulk_rails::on_dial_failed(std::size_t index, const failure& cause) {
  path& rail_path = get_path(index);
  rail_path.is_dialling = false;
  const rail_state* main = packets_.find_on_path(index);
  if (!main) return;
  if (cause.get_code() != status::not_supported && ++rail_path.failed_dial_count < max_failed_dials)
    return request_rail(*main);
  fall_back(rail_path, format_text("opening one failed: {}", cause.what()));
  packets_.write_response(frame::bulk_rail{main->id, event_type::rejection});
}

void bulk_rails::fall_back(path& rail_path, const std::string& reason) {
  rail_path.is_requested = false;
  rail_path.failed_dial_count = rail_path.consecutive_failures = 0;
  rail_path.copy_start_time = time_point::min();
  rail_path.retry_time = time_.now() + retry_delay;
  host_.on_bulk_unavailable(reason);
}

rail_state& bulk_rails::attach(rail_id id, rail& transport) {
  path& rail_path = get_path(get_path_index(id));
  rail_path.is_dialling = false;
  rail_path.failed_dial_count = 0;
  rail_path.open_rail = std::make_unique<rail_state>(id, transport, transport.get_counters(), receive_credit_counter(),
                                                     false, time_point(), time_point());
  return *rail_path.open_rail;
}

bool bulk_rails::announce_ready(rail_state& added) {
  path& rail_path = paths_[get_path_index(added.id)];
  if (added.id <= rail_path.last_closed || !packets_.find_on_path(get_path_index(added.id))) return false;
  packets_.write_response(frame::bulk_rail{
      added.id, added.transport.get_capabilities().packs_extents ? event_type::ready_for_packets : event_type::ready});
  update_ready_state(rail_path);
  return true;
}

void bulk_rails::update_ready_state(path& rail_path) noexcept {
  if (!rail_path.open_rail || rail_path.open_rail->id != rail_path.peer_ready.rail) return;
  rail_path.open_rail->is_confirmed = true;
  rail_path.open_rail->packs_extents = rail_path.open_rail->transport.get_capabilities().packs_extents &&
                                       rail_path.peer_ready.event == event_type::ready_for_packets;
  rail_path.copy_start_time.reset();
  rail_path.retry_time = {};
}

void bulk_rails::detach(rail_id id, close_reason cause) {
  path& rail_path = get_path(get_path_index(id));
  const bool was_open = rail_path.open_rail && rail_path.open_rail->id == id;
  if (was_open) rail_path.open_rail.reset();
  rail_path.is_requested = false;  // A client ignores an invitation while it is still dialling this rail.
  rail_path.last_closed = std::max(rail_path.last_closed, id);
  if (cause == close_reason::reclaimed) {
    rail_path.consecutive_failures = 0;
  } else if (was_open && ++rail_path.consecutive_failures == max_consecutive_failures) {
    fall_back(rail_path, format_text("{} consecutive bulk rails failed", max_consecutive_failures));
  }
}

void bulk_rails::reset_path(std::size_t index, bool ends_dialling) noexcept {
  if (index >= paths_.size()) return;
  path& rail_path = paths_[index];
  if (ends_dialling) rail_path.is_dialling = false;
  rail_path.is_requested = false;
  rail_path.failed_dial_count = rail_path.consecutive_failures = 0;
  rail_path.copy_start_time.reset();
  rail_path.retry_time = {};
}

void bulk_rails::on(const frame::bulk_rail& frame) {
  path& rail_path = get_path(get_path_index(frame.rail));
  if (frame.event == event_type::ready || frame.event == event_type::ready_for_packets) {
    rail_path.peer_ready = frame;
    return update_ready_state(rail_path);
  }
  if (frame.event != event_type::rejection &&
      frame.event != (parameters_.is_client ? event_type::invitation : event_type::request)) {
    throw_malformed("bulk_rail event {} is unknown, or is invalid in this direction", std::to_underlying(frame.event));
  }
  const rail_state* main = packets_.find(frame.rail);
  if (!main) return;  // The rail is closed, and its `close_rail` frame is in flight.
  if (frame.event == event_type::rejection) {
    fall_back(rail_path, parameters_.is_client ? server_rejection_reason : "the client could not open one");
  } else if (parameters_.is_client) {
    dial_rail(*main, frame.port);
  } else {
    packets_.write_response(make_invitation(*main).value_or(frame::bulk_rail{main->id, event_type::rejection}));
  }
}

}  // namespace weft::detail::protocol
