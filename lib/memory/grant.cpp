#include "memory/grant.hpp"

#include <weft/put_notification.hpp>

#include <algorithm>

#include "base/format.hpp"
#include "base/random.hpp"

namespace weft::detail {

grant_record::grant_record(engine& owner, segment memory, remote_access rights, location issuer,
                           incarnation issuer_incarnation, const address_resolver& resolve_address)
    : engine_(owner.get_shared()), memory_{memory, to_purpose(rights)}, cpu_rights_(rights) {
  if (memory_.purpose == ofi::access_flags{} || rights > remote_access::read_write) {
    throw failure(status::invalid_argument,
                  format_text("cannot expose memory: rights value {} is not read, write or read_write",
                              std::to_underlying(rights)));
  }

  device_table& devices = owner.use_service<memory_table>().get_devices();
  memory_.grant = grant_id{std::max<std::uint64_t>(generate_secret() & ~device_grant_bit, 1)};
  bool is_new_device_memory = false;
  if (devices.is_enabled()) {
    const auto region = devices.find_memory(memory);
    memory_.device = region ? std::make_shared<device_memory>(memory, region->context, region->ordinal)
                            : device_memory::identify(memory);
    if (memory_.device) {
      memory_.grant = grant_id{std::to_underlying(memory_.grant) | device_grant_bit};
      cpu_rights_ = remote_access::none;
      is_new_device_memory = !region;
    }
  }
  ticket = {std::move(issuer),
            {.issuer = issuer_incarnation,
             .grant = memory_.grant,
             .base = resolve_address(memory_),
             .size = memory.size(),
             .rights = rights,
             .misalignment = static_cast<std::uint8_t>(reinterpret_cast<std::uintptr_t>(memory.data()) % 8)}};
  if (is_new_device_memory) devices.add_memory(memory_.device);
  owner.use_service<grant_table>().grants_.emplace(get_id(), this);
}

void grant_record::add_user(grant_user& user) {
  if (!std::ranges::contains(users_, &user)) users_.push_back(&user);
}

void grant_record::release(grant_user& user) noexcept {
  std::erase(blocked_users_, &user);
  if (std::erase(users_, &user) > 0 && users_.empty() && !revokes_.empty()) finish(status::ok);
}

void grant_record::revoke(operation& op) {
  const engine::guard lock(*engine_);
  engine_->start(op);
  revokes_.push_back(op);
  if (state_ == state::active) {
    state_ = state::revoking;
    engine_->use_service<grant_table>().grants_.erase(get_id());
    end_notifications();
    for (grant_user* user : std::vector(users_)) user->begin_revoke(*this);
  }
  if (users_.empty()) finish(status::ok);
}

notification_queue& grant_record::get_notifications() {
  if (!notifications_) notifications_ = std::make_unique<notification_queue>(*engine_);
  return *notifications_;
}

std::size_t grant_record::request_notification_space(grant_user& user, std::size_t credit) {
  const std::size_t used_count = get_notifications().size() + credit;
  if (used_count < max_unread_notifications) return max_unread_notifications - used_count;
  blocked_users_.push_back(&user);
  return 0;
}

void grant_record::wait_notification(notification_operation& op) {
  const engine::guard lock(*engine_);
  engine_->start(op);
  op.grant = shared_from_this();
  get_notifications().wait(op);
  if (state_ != state::active) end_notifications();
}

void grant_record::take_notification(notification_operation& op) {
  const engine::guard lock(*engine_);
  notifications_->take(op);
  if (notifications_->size() >= max_unread_notifications) return;
  for (grant_user* user : std::exchange(blocked_users_, {})) user->on_notification_space(*this);
}

void grant_record::abandon(notification_operation& op) noexcept {
  const engine::guard lock(*engine_);
  if (notifications_) notifications_->abandon(op);
}

void grant_record::end_notifications() {
  blocked_users_.clear();
  if (notifications_) notifications_->end();
}

void grant_record::cancel(operation_id id, cancel_mode mode) {
  const engine::guard lock(*engine_);
  for (const operation& op : revokes_) {
    if (op.id == id) return mode == cancel_mode::terminal ? finish(status::aborted) : void();
  }
  if (notifications_) notifications_->cancel(id);
}

void grant_record::close() noexcept {
  const engine::guard lock(*engine_);
  if (notifications_) notifications_->force_close();
  finish(status::aborted);
}

void grant_record::finish(status result) noexcept {
  WEFT_ASSERT(state_ != state::active || revokes_.empty());
  state_ = state::closed;
  engine_->use_service<grant_table>().grants_.erase(get_id());
  engine_->complete_all(revokes_, result);
  end_notifications();
  while (!users_.empty()) {
    grant_user* user = users_.back();
    users_.pop_back();
    user->force_revoke(*this);
  }
  engine_->use_service<memory_table>().deregister(memory_);
}

}  // namespace weft::detail
