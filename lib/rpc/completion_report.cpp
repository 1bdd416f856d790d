#include "rpc/completion_report.hpp"

#include <optional>

#include "base/text.hpp"
#include "rpc/server_link.hpp"

namespace weft::detail::calls {
namespace {

status convert_to_status(outcome result) noexcept {
  switch (result) {
    case outcome::ok:
      return status::ok;
    case outcome::failure:
      return status::call_failure;
    case outcome::unavailable:
      return status::unavailable;
    case outcome::unknown_method:
      return status::unknown_method;
    case outcome::bad_message:
      return status::bad_message;
    case outcome::overloaded:
      return status::overloaded;
    case outcome::handler_failed:
      return status::handler_failed;
    case outcome::too_long:
    case outcome::bad_reply:
      return status::bad_reply;
    case outcome::cancelled:
      return status::aborted;
    case outcome::expired:
    case outcome::late:
      return status::timed_out;
    case outcome::interrupted:
      break;
  }
  return status::connection_lost;
}

server_link& get_owner(const server_call& call) noexcept { return static_cast<server_link&>(*call.host); }

// The link, and so `async_run`, waits until the call has been destroyed.
struct reported_call_deleter {
  void operator()(server_call* call) const noexcept {
    server_link& owner = get_owner(*call);
    delete call;
    const engine::guard lock(owner.get_engine());
    owner.on_call_reported();
  }
};
using reported_call = std::unique_ptr<server_call, reported_call_deleter>;

std::optional<completed_call> try_describe_call(const server_call& call) noexcept try {
  return completed_call{
      .method_name = encoded_bytes(call.method ? call.method->method->name : call.unknown_name.get_view()),
      .metadata = encoded_bytes(call.metadata),
      .remote_address = &call.host->remote_address(),
      .call_duration = call.call_duration,
      .result = convert_to_status(call.get_final_outcome()),
      .failure_code = call.reply_failure_code,
      .failure_text_index = call.failure_text_index};
} catch (const std::bad_alloc&) {
  return std::nullopt;
}

// Returns false if the observer has not been called, for lack of memory.
bool try_notify_observer(completion_observer& observer, const completed_call& call, engine& owner_engine) {
  const auto log_exception = [&](std::string_view text) {
    const engine::guard lock(owner_engine);
    owner_engine.log(log_level::warning, "a completion observer has failed: " + quoted(text));
  };
  try {
    return observer.notify(call);
  } catch (const std::exception& exception) {
    log_exception(exception.what());
  } catch (...) {
    log_exception("exception not derived from std::exception");
  }
  return true;
}

// If an allocation fails, the remaining observers get the call after the other ready handlers have run.
void notify_observers(reported_call call) {
  server_link& owner = get_owner(*call);
  const std::optional<completed_call> description = try_describe_call(*call);
  std::uint32_t index = 0;
  const auto notify_once = [&](completion_observer& observer) {
    if (index++ < call->notified_observer_count) return true;
    if (!try_notify_observer(observer, *description, owner.get_engine())) return false;
    ++call->notified_observer_count;
    return true;
  };
  if (description && owner.get_server().observers.visit_while(notify_once)) return;
  const engine::guard lock(owner.get_engine());
  if (!owner.get_engine().is_stopped()) owner.get_engine().start_completed(*call.release());
}

void dispatch_report(operation& op, operation::completion_action action) {
  reported_call call(static_cast<server_call*>(&op));
  if (action == operation::completion_action::destroy) return;
  const server_link& owner = get_owner(*call);
  const auto dispatch_function = owner.get_server().observers.front().dispatch;
  dispatch_function(*owner.fabric(), [call = std::move(call)]() mutable { notify_observers(std::move(call)); });
}

}  // namespace

// The call itself is the operation, so this allocates nothing.
void report_completion(server_link& owner, std::unique_ptr<server_call> call) noexcept {
  if (!call->has_metadata) call->incoming.take();  // Frees the request.
  call->host = &owner;
  call->finish = &dispatch_report;
  owner.get_engine().start_completed(*call.release());
}

void keep_failure_text(server_call& call) {
  const std::string_view text = call.reply_bytes.get_view().substr(0, max_failure_text_size);
  call.failure_text_index = store_failure_text(call.reply_failure_code, text);
}

}  // namespace weft::detail::calls
