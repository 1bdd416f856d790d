#include "channel/protocol/target.hpp"

#include <algorithm>

namespace weft::detail::protocol {
namespace {

// Closing a bulk rail restarts the peer's other accesses, so a busy peer gets this long to acknowledge first.
constexpr duration reclaim_delay = std::chrono::seconds(1);

}  // namespace

void target::on(const frame::lookup& request) {
  frame::key response{request.grant, request.rail};
  const auto grant = context_.host.find_grant(request.grant);
  if (!grant || !is_bulk(request.rail) || !context_.bulk.find(request.rail))
    return void(context_.packets.write_response(response));
  if (has_memory_fault(request.grant, *grant)) {
    context_.bulk.reset_failure_counts();
    response.outcome = frame::result_code::bad_address;
    return void(context_.packets.write_response(response));
  }

  const auto remote_address = context_.host.open_grant(request.grant, request.rail);
  response.outcome = remote_address ? frame::result_code::ok : frame::result_code::no_memory;
  response.rights = grant->rights;
  response.size = grant->memory.size();
  response.remote_address = remote_address.value_or(rma_address());
  if (!remote_address) return void(context_.packets.write_response(response));

  issued_keys& issued = keys_[request.grant];
  std::erase(issued.rails, request.rail);
  issued.rails.push_back(request.rail);
  issued.was_released ? context_.packets.write_response(response)
                      : context_.packets.write_response(frame::transient_key{response});
}

// The provider does not tell the target why a rail failed, so a grant that was in use on it is checked again.
bool target::has_memory_fault(grant_id id, const grant_view& grant) {
  const auto issued = keys_.find(id);
  const auto is_closed = [&](rail_id rail) { return !context_.bulk.find(rail); };
  if (issued == keys_.end() || is_device_grant(id) || std::ranges::none_of(issued->second.rails, is_closed))
    return false;
  if (context_.host.has_memory_fault({&grant.memory, 1}, (grant.rights & remote_access::write) != remote_access::none))
    return true;
  std::erase_if(issued->second.rails, is_closed);  // So that the check is not repeated for each copied request.
  return false;
}

std::optional<frame::key> target::issue_key(grant_id grant) {
  const rail_state* bulk = context_.bulk.find_on_path(get_path_index(context_.packets.get_rails().front()->id));
  const auto remote_address = bulk && bulk->is_confirmed ? context_.host.open_grant(grant, bulk->id) : std::nullopt;
  if (!remote_address) return std::nullopt;
  keys_[grant].rails.push_back(bulk->id);
  return frame::key{.grant = grant, .rail = bulk->id, .remote_address = *remote_address};
}

void target::on(const frame::grant_release& notification) {
  const auto issued = keys_.find(notification.grant);
  if (issued == keys_.end()) return;
  issued->second = {{}, true};
  if (revoking_.contains(notification.grant)) complete_if_unreferenced(notification.grant);
}

void target::on(const frame::atomic& request) {
  if (request.is_compare_swap > 1) throw_malformed("atomic opcode {} is unknown", request.is_compare_swap);
  const auto grant = context_.host.find_grant(request.grant);
  if (grant && grant->get_range(request.offset, sizeof request.operand, remote_access::read_write) &&
      context_.host.is_truncated({&grant->memory, 1}, {0, request.offset}, sizeof request.operand)) {
    return void(context_.packets.write_response(frame::result{frame::result_code::bad_address, 0}));
  }
  const auto expected = request.is_compare_swap ? std::optional(request.expected) : std::nullopt;
  const auto previous =
      grant ? grant->apply_atomic(request.offset, request.operand, expected) : std::unexpected(status::access_denied);
  frame::result response{previous ? frame::result_code::ok : frame::result_code::denied, previous.value_or(0)};
  if (previous == std::unexpected(status::invalid_argument)) response.outcome = frame::result_code::misaligned;
  context_.packets.write_response(response);
}

void target::on_rail_attached(const rail_state& new_rail) {
  if (!is_bulk(new_rail.id) || !new_rail.transport.get_capabilities().completes_writes_early) return;
  // A dedicated page that holds no data, because some providers expose whole pages.
  alignas(4096) static std::array<std::byte, 4096> page;
  const segment byte = std::span(page).first(1);
  frame::flush_key notification{new_rail.id, frame::result_code::no_memory};
  if (auto memory = new_rail.transport.register_memory(byte, byte, rail::registration_purpose::flush)) {
    notification = {new_rail.id, frame::result_code::ok, memory->get_remote_address(byte.data())};
    flush_bytes_.resize(max_paths);
    flush_bytes_[get_path_index(new_rail.id)] = std::move(*memory);
  }
  context_.packets.write(notification);
}

void target::on_rail_lost(rail_id id) noexcept {
  if (is_bulk(id) && !flush_bytes_.empty()) flush_bytes_[get_path_index(id)] = {};
}

std::vector<rail_id> target::get_key_rails(grant_id grant) const {
  const auto issued = keys_.find(grant);
  std::vector<rail_id> open_rails = issued == keys_.end() ? std::vector<rail_id>() : issued->second.rails;
  std::erase_if(open_rails, [&](rail_id id) { return !context_.bulk.find(id); });
  return open_rails;
}

void target::remove_grant(grant_id grant) noexcept {
  keys_.erase(grant);
  revoking_.erase(grant);
  std::erase(context_.deferred_revocations, grant);
}

void target::revoke(grant_id grant) {
  revoking_.insert(grant);
  complete_if_unreferenced(grant);
  if (!revoking_.contains(grant)) return;
  reclaim_queue_.push_back({grant, context_.time.schedule_after(reclaim_delay)});
  unsent_revokes_.push_back(grant);
  send_revokes();
}

void target::complete_if_unreferenced(grant_id grant) {
  if (get_key_rails(grant).empty()) complete_revocation(grant);
}

void target::finish_released() {
  for (auto next = revoking_.begin(); next != revoking_.end();) complete_if_unreferenced(*next++);
}

void target::complete_revocation(grant_id grant) {
  keys_.erase(grant);
  if (revoking_.erase(grant) == 0) return;
  context_.closing_rails.empty() ? context_.host.on_revoked(grant) : context_.deferred_revocations.push_back(grant);
}

void target::collect_overdue_rails(time_point now, std::vector<rail_id>& rails) {
  while (!reclaim_queue_.empty() && context_.time.has_passed(reclaim_queue_.front().deadline, now)) {
    const std::vector<rail_id> open_rails = get_key_rails(reclaim_queue_.pop_front().grant);
    rails.insert(rails.end(), open_rails.begin(), open_rails.end());
  }
}

void target::send_revokes() {
  while (!unsent_revokes_.empty() && sent_revokes_.size() < max_pending_revocations) {
    const grant_id grant = unsent_revokes_.pop_front();
    if (!revoking_.contains(grant)) continue;
    sent_revokes_.push_back(grant);
    context_.packets.write(frame::revoke{grant});
  }
}

void target::on(const frame::revoked& response) {
  const auto sent = std::ranges::find(sent_revokes_, response.grant);
  if (sent == sent_revokes_.end())
    throw_malformed("the acknowledgement for grant {} matches no revoke frame", std::to_underlying(response.grant));
  sent_revokes_.erase(sent);
  complete_revocation(response.grant);
  send_revokes();
}

}  // namespace weft::detail::protocol
