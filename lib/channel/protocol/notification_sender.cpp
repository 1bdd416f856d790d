#include "channel/protocol/notification_sender.hpp"

namespace weft::detail::protocol {

void notification_sender::prepare(grant_id grant) {
  if (!state_) state_ = std::make_unique<state>();
  grant_credit& credit = state_->credits[grant];
  if (credit.is_requested || credit.count >= low_notification_credit) return;
  state_->unsent_requests.push_back(grant);
  credit.is_requested = true;
  send_requests();
}

void notification_sender::send_requests() {
  constexpr std::size_t max_pending_requests = 64;  // Bounds the responses that the peer must queue.
  for (; !state_->unsent_requests.empty() && state_->pending_request_count < max_pending_requests;
       ++state_->pending_request_count)
    context_.packets.write(frame::notification_request{state_->unsent_requests.pop_front()});
}

void notification_sender::send(remote_transfer& op) {
  WEFT_ASSERT(state_);
  const grant_id grant = op.target.grant;
  // First, so that `cancel_all` completes `op` if a later allocation fails.
  op.is_in_progress = false;
  state_->current.push_back(op);
  if (grant_credit& credit = state_->credits[grant]; credit.count > 0) return notify(op, credit);
  state_->waiting[grant].push_back(op);
  prepare(grant);
}

void notification_sender::notify(remote_transfer& op, grant_credit& credit) {
  context_.packets.write(frame::notification{op.target.grant, *op.notification});
  last_packet_ = context_.packets.get_written_sequence();
  --credit.count;
  op.transferred = op.size;
  context_.complete(op, status::ok);
}

void notification_sender::cancel_all(status error) {
  if (!state_) return;
  context_.complete_all(state_->current, error);
  for (auto& [grant, puts] : state_->waiting) context_.complete_all(puts, error);
  state_->waiting.clear();
}

void notification_sender::on(const frame::notification_reply& response) {
  if (!state_ || state_->pending_request_count == 0)
    throw_malformed("the notification credit of grant {} matches no request", std::to_underlying(response.grant));
  --state_->pending_request_count;
  on(static_cast<const frame::notification_credit&>(response));
  send_requests();
}

void notification_sender::on(const frame::notification_credit& credit) {
  const status outcome = to_status(credit.outcome);
  if (!state_) return;
  const auto entry = state_->credits.find(credit.grant);
  if (entry == state_->credits.end() || (outcome == status::ok && credit.count == 0)) return;
  list<operation>& puts = state_->waiting[credit.grant];
  if (outcome == status::ok) {
    entry->second = {entry->second.count + credit.count};
    while (!puts.empty() && entry->second.count > 0) notify(static_cast<remote_transfer&>(puts.first()), entry->second);
    if (!puts.empty()) return prepare(credit.grant);
  } else {
    state_->credits.erase(entry);
    if (!puts.empty()) context_.host.set_error_text(unknown_grant_text);
    context_.complete_all(puts, outcome);
  }
  state_->waiting.erase(credit.grant);
}

}  // namespace weft::detail::protocol
