#include "channel/device/device_target.hpp"

#include "memory/device_staging.hpp"
#include "memory/ticket.hpp"

namespace weft::detail::device {
namespace {

// How long a revoke waits for a peer that reads through a handle. Its get then fails, but its copy may still run.
constexpr std::chrono::seconds borrow_timeout{1};

bool is_write(message_type type) noexcept {
  return type == message_type::write_from_window || type == message_type::write_from_handle ||
         type == message_type::flush || type == message_type::clear;
}

reply_code to_reply_code(status error) noexcept {
  if (error == status::not_supported) return reply_code::ipc_unavailable;
  return error == status::no_memory ? reply_code::no_memory : reply_code::failed;
}

}  // namespace

device_target::device_target(link_context& context, window_exposer expose_window)
    : context_(context),
      expose_window_(std::move(expose_window)),
      revocation_timer_(context.owner_engine, [this] { release_revoked_grants(); }) {}

void device_target::on_request(const message_header& request, byte_reader entries) {
  const auto existing = requests_.find(request.id);
  const bool is_borrowed = existing != requests_.end() && existing->second.type == message_type::borrow;
  switch (request.type) {
    case message_type::open_window:
      return on_open_window(request.id);
    case message_type::close_windows:
      is_window_open_ = false;
      if (!requests_.empty()) protocol::throw_malformed("close_windows interrupts {} requests", requests_.size());
      context_.close_export(device_window_);
      return context_.schedule_progress();
    case message_type::release:
      if (!is_borrowed) protocol::throw_malformed("device request {} has borrowed no grant", request.id);
      return finish_request(existing, existing->second.is_revoked ? reply_code::denied : reply_code::ok);
    case message_type::cancel:
      if (existing == requests_.end() || is_borrowed) return;
      return stop_request(existing);
    default:
      if (existing != requests_.end() || requests_.size() >= max_open_requests) {
        protocol::throw_malformed("device request {} is repeated, or the open requests exceed limit {}", request.id,
                                  max_open_requests);
      }
      return start_request(request, entries);
  }
}

void device_target::on_open_window(std::uint64_t id) {
  if (window_request_id_) protocol::throw_malformed("open_window {} precedes the reply to {}", id, *window_request_id_);
  if (!context_.devices.is_enabled()) return send_reply(id, reply_code::denied);
  window_request_id_ = id;
  // A closed window is freed first, so that its permit goes to a connection that has waited longer.
  if (is_window_open_ || !window_grant_) try_open_window();
}

void device_target::try_open_window() {
  try {
    if (!window_grant_) {
      host_window_ = allocator_.try_allocate();
      if (!host_window_) return;
      const segment bytes = host_window_->get_bytes();
      if (host_window_->may_pin()) {
        std::tie(window_grant_, window_has_key_) = expose_window_(bytes);
      } else {
        window_grant_ =
            std::make_shared<grant_record>(context_.owner_engine, bytes, remote_access::read_write, location(),
                                           incarnation::unknown, [](const auto&) { return rma_address(); });
        window_has_key_ = false;
      }
    }
  } catch (const failure& cause) {
    return send_reply(*std::exchange(window_request_id_, std::nullopt), reply_code::no_memory, cause.what());
  }
  is_window_open_ = true;
  context_.defer_message({message_type::reply, window_has_key_ ? reply_code::ok : reply_code::unregistered,
                          *std::exchange(window_request_id_, std::nullopt), window_grant_->get_id(),
                          host_window_->get_bytes().size()});
}

void device_target::start_request(const message_header& request, byte_reader entries) {
  grant_record* const grant = context_.owner_engine.use_service<grant_table>().find(request.grant);
  const remote_access required = is_write(request.type) ? remote_access::write : remote_access::read;
  if (!grant || !grant->get_memory().device) return send_reply(request.id, reply_code::denied);
  const persistent_memory& granted = grant->get_memory();
  granted_message whole_grant{{&granted.bytes, 1}, granted.bytes.size(), {granted.device, true}, {}};
  granted_message& memory = grant->message ? *grant->message : whole_grant;
  const auto is_allowed = [&](std::uint64_t offset, std::uint64_t size) {
    return is_access_allowed(grant->ticket.range.rights, memory.size, required, offset, size);
  };
  if (!is_allowed(0, request.offset)) return send_reply(request.id, reply_code::denied);
  const bool uses_ipc = request.type == message_type::borrow || request.type == message_type::write_from_handle ||
                        request.type == message_type::read_to_handle || request.type == message_type::clear;
  if (uses_ipc && !context_.is_same_host)
    return send_reply(request.id, reply_code::ipc_unavailable, "the channel is not on shared memory");
  if (request.type == message_type::borrow) return lend_handle(request, *grant);

  const auto direction = is_write(request.type) ? copy_direction::to_user : copy_direction::from_user;
  cuda::copy_request copy = request.type == message_type::clear
                                ? make_clear_request(memory.usage)
                                : make_copy_request(memory.usage, direction, select_buffer(request));
  const std::size_t entry_count = entries.get_remaining().size() / range_entry::encoded_size;
  copy.ranges.reserve(entry_count);
  while (!entries.get_remaining().empty()) {
    const auto entry = protocol::frame::read<range_entry>(entries);
    if (!is_allowed(entry.grant_offset, entry.size)) return send_reply(request.id, reply_code::denied);
    if (entry.size == 0) protocol::throw_malformed("device request {} has an empty range", request.id);
    position start = memory.cursor.seek(memory.buffers, entry.grant_offset);
    std::uint64_t offset = entry.buffer_offset;
    for_each_segment(memory.buffers, start, entry.size, [&](segment bytes) {
      copy.ranges.push_back({bytes.data(), std::exchange(offset, offset + bytes.size()), bytes.size()});
    });
    if (copy.ranges.size() >= entry_count + memory.buffers.size())
      protocol::throw_malformed("device request {} has overlapping ranges", request.id);
  }
  if (copy.ranges.empty() != (request.type == message_type::flush))
    protocol::throw_malformed("device request {} has {} ranges", request.id, copy.ranges.size());
  unstarted_ids_.push_back(request.id);
  add_request(request, *grant).unstarted_copy = std::move(copy);
  context_.schedule_progress();
}

std::shared_ptr<cuda::copy_buffer> device_target::select_buffer(const message_header& request) {
  if (request.type == message_type::flush) return nullptr;
  if (request.type == message_type::write_from_handle) return context_.import_handle(request.handle);
  if (request.type == message_type::read_to_handle) {
    if (!device_window_) device_window_ = std::make_shared<cuda::exported_buffer>(device_window_size);
    return device_window_;
  }
  if (!is_window_open_) protocol::throw_malformed("device request {} needs a window, but none is open", request.id);
  return host_window_;
}

void device_target::lend_handle(const message_header& request, grant_record& grant) {
  const persistent_memory& granted = grant.get_memory();
  if (grant.message && grant.message->size != granted.bytes.size())
    return send_reply(request.id, reply_code::not_exported, "the message has several buffers");
  const auto region = context_.devices.find_memory(granted.bytes);
  if (!region || !region->handle)
    return send_reply(request.id, reply_code::not_exported, (region ? region : granted.device)->export_error);
  add_request(request, grant);
  context_.defer_message({.type = message_type::reply,
                          .id = request.id,
                          .offset = static_cast<std::uint64_t>(granted.bytes.data() - region->bytes.data()),
                          .handle = context_.export_handle(*region->handle)});
  expect_device_copy(context_.owner_engine);
}

device_target::open_request& device_target::add_request(const message_header& request, grant_record& grant) {
  open_request& added = requests_[request.id];
  added.type = request.type;
  grant.add_user(*this);
  ++use_counts_[&grant];
  added.grant = &grant;
  return added;
}

void device_target::start_copies() {
  if (!is_window_open_) free_host_window();
  if (window_request_id_) try_open_window();
  for (const std::uint64_t id : std::exchange(unstarted_ids_, {})) {
    const auto request = requests_.find(id);
    if (request == requests_.end() || !request->second.unstarted_copy) continue;
    request->second.copy = std::make_unique<device_copy>(
        context_.owner_engine, *std::exchange(request->second.unstarted_copy, {}), [this, id] { on_copied(id); });
  }
}

void device_target::on_copied(std::uint64_t id) {
  const auto request = requests_.find(id);
  if (request->second.is_revoked) return finish_request(request, reply_code::denied);
  const std::optional<failure> error = request->second.copy->get_error();
  if (!error) return finish_request(request, reply_code::ok);
  if (error->get_code() != status::not_supported) {
    context_.log_once(log_level::warning, std::string("have failed: ") + error->what());
    if (const granted_message* message = request->second.grant->message) message->on_copy_error(*error);
  }
  // That may have ended the session.
  if (requests_.contains(id)) finish_request(request, to_reply_code(error->get_code()), error->what());
}

void device_target::stop_request(request_map::iterator request) noexcept {
  request->second.is_revoked = true;
  if (!request->second.copy || request->second.copy->try_cancel()) finish_request(request, reply_code::denied);
}

void device_target::finish_request(request_map::iterator request, reply_code code, std::string text) noexcept {
  message_header reply{message_type::reply, code, request->first};
  if (code == reply_code::ok && request->second.type == message_type::read_to_handle && device_window_->has_handle())
    reply.handle = context_.export_handle(device_window_->get_handle());
  open_request finished = std::move(requests_.extract(request).mapped());
  if (finished.copy && finished.copy->has_started()) reply.offset = 1;
  finished.copy.reset();
  context_.defer_message(reply, std::move(text));
  context_.schedule_progress();  // A session that is ending may wait for this.
  release_grant(finished);
}

void device_target::release_grant(open_request& request) noexcept {
  grant_record* const grant = std::exchange(request.grant, nullptr);
  if (!grant || --use_counts_[grant] > 0) return;
  use_counts_.erase(grant);
  grant->release(*this);
}

void device_target::send_reply(std::uint64_t id, reply_code code, std::string text) {
  context_.defer_message({message_type::reply, code, id}, std::move(text));
}

void device_target::begin_revoke(grant_record& grant) {
  for (auto next = requests_.begin(); next != requests_.end();) {
    const auto current = next++;
    open_request& request = current->second;
    if (request.grant != &grant) continue;
    if (request.type == message_type::borrow) {
      request.is_revoked = true;
      if (!revocation_timer_.is_set()) revocation_timer_.expire_after(borrow_timeout);
    } else {
      stop_request(current);
    }
  }
}

void device_target::defer_for_copies(grant_record& grant, operation& op) noexcept {
  handler_deferral deferral;
  for (auto& [id, request] : requests_) {
    if (request.grant != &grant || !request.copy || request.copy->try_cancel()) continue;
    if (!deferral) deferral = defer_handler(context_.owner_engine, op);
    request.deferral = deferral;
  }
}

void device_target::force_revoke(grant_record& grant) noexcept {
  use_counts_.erase(&grant);
  std::vector<request_map::iterator> copying;
  for (auto next = requests_.begin(); next != requests_.end(); ++next) {
    open_request& request = next->second;
    if (request.grant != &grant) continue;
    request.grant = nullptr;
    request.is_revoked = true;
    // All are cancelled first, so that none starts while another is waited for.
    const bool is_running = request.copy && !request.copy->try_cancel();
    if (request.type != message_type::borrow && !(is_running && request.deferral)) copying.push_back(next);
  }
  for (const auto request : copying) finish_request(request, reply_code::denied);
}

void device_target::release_revoked_grants() noexcept {
  for (auto& [id, request] : requests_) {
    if (request.is_revoked && request.type == message_type::borrow) release_grant(request);
  }
}

void device_target::stop_copies() noexcept {
  revocation_timer_.cancel();
  window_request_id_.reset();
  allocator_.cancel_wait();
  for (auto next = requests_.begin(); next != requests_.end();) stop_request(next++);
  device_window_.reset();
}

void device_target::free_host_window() noexcept {
  if (window_grant_) std::exchange(window_grant_, nullptr)->close_locked();
  host_window_.reset();
}

}  // namespace weft::detail::device
