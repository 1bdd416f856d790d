#include "channel/protocol/notification_receiver.hpp"

#include <algorithm>

namespace weft::detail::protocol {

void notification_receiver::on(const frame::notification_request& request) {
  const auto grant = context_.host.find_grant(request.grant);
  if (!grant || (grant->rights & remote_access::write) == remote_access::none)
    return void(context_.packets.write_response(frame::notification_reply{{request.grant}}));
  if (!credits_) credits_ = std::make_unique<std::map<grant_id, issued_credit>>();
  issued_credit& credit = (*credits_)[request.grant];
  if (credit.is_requested || credit.count >= low_notification_credit) {
    throw_malformed("the peer requests notification credit for grant {}, but has {} and {} pending request",
                    std::to_underlying(request.grant), credit.count, credit.is_requested ? "a" : "no");
  }
  context_.packets.write_response(frame::notification_reply{issue_credit(request.grant, credit)});
}

notification_receiver::issued_credit* notification_receiver::find_credit(grant_id grant) const noexcept {
  if (!credits_) return nullptr;
  const auto entry = credits_->find(grant);
  return entry == credits_->end() ? nullptr : &entry->second;
}

frame::notification_credit notification_receiver::issue_credit(grant_id grant, issued_credit& credit) {
  const std::size_t count =
      std::min(context_.host.request_notification_space(grant, credit.count), max_notification_credit);
  credit = {credit.count + count, count == 0};
  return {grant, frame::result_code::ok, static_cast<std::uint16_t>(count)};
}

void notification_receiver::on_space_available(grant_id grant) {
  issued_credit* const issued = find_credit(grant);
  if (!issued || !issued->is_requested) return;
  if (const auto credit = issue_credit(grant, *issued); credit.count > 0) context_.packets.write(credit);
}

void notification_receiver::on(const frame::notification& incoming) {
  last_packet_ = context_.packets.get_received_sequence();
  context_.packets.report_soon();
  if (!context_.host.find_grant(incoming.grant)) return;  // The frame has crossed the end of its grant.
  issued_credit* const issued = find_credit(incoming.grant);
  if (!issued || issued->count == 0) {
    throw failure(status::credit_overrun, format_text("the peer sent a notification for grant {} without credit",
                                                      std::to_underlying(incoming.grant)));
  }
  --issued->count;
  context_.host.push_notification(incoming.grant, incoming.value);
}

bool notification_receiver::remove_grant(grant_id grant) {
  if (!credits_ || credits_->erase(grant) == 0) return false;
  context_.packets.write(frame::notification_credit{grant});
  return true;
}

}  // namespace weft::detail::protocol
