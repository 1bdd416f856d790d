#include "engine/event_queue.hpp"

#include <array>

namespace weft::detail {
namespace {

constexpr int events_per_read = 32;
constexpr std::chrono::milliseconds max_read_duration{2};
constexpr std::size_t max_private_data_size = 1024;

}  // namespace

event_queue::event_queue(engine& owner, fid_fabric& fabric, const ofi::traits& traits)
    : wait_source(owner, source_kind::events), traits_(traits) {
  fi_eq_attr attributes{.wait_obj = FI_WAIT_FD};
  handle_ = ofi::open_handle<fid_eq>("open an event queue",
                                     [&](auto out) { return fi_eq_open(&fabric, &attributes, out, nullptr); });
  if (traits.can_sleep) set_wait_object(fabric, native_handle());
}

bool event_queue::read() {
  bool found = false;
  const auto deadline = clock::now() + max_read_duration;
  for (int count = 0; count < events_per_read; ++count) {
    // Each read may make the provider service a hundred sockets.
    if (count > 0 && clock::now() > deadline) break;
    alignas(fi_eq_cm_entry) std::array<char, sizeof(fi_eq_cm_entry) + max_private_data_size> buffer;
    std::uint32_t type = 0;
    ofi::clear_errno();
    const long size = fi_eq_read(handle_.get(), &type, buffer.data(), buffer.size(), 0);
    if (size == -FI_EAVAIL && read_error()) continue;
    if (size < static_cast<long>(sizeof(fi_eq_cm_entry))) return found;

    found = true;
    const auto& entry = *reinterpret_cast<const fi_eq_cm_entry*>(buffer.data());
    const auto data = std::string_view(buffer.data(), static_cast<std::size_t>(size)).substr(sizeof entry);
    if (type == FI_CONNREQ) dispatch(entry.fid, {connection_event::type::request, data, ofi::info(entry.info)});
    if (type == FI_CONNECTED) dispatch(entry.fid, {connection_event::type::connected, data});
    if (type == FI_SHUTDOWN) dispatch(entry.fid, {connection_event::type::shutdown});
  }
  if (found) wake();
  return found;
}

bool event_queue::read_error() {
  std::array<char, max_private_data_size> data;
  fi_eq_err_entry entry{.err_data = data.data(), .err_data_size = data.size()};
  if (fi_eq_readerr(handle_.get(), &entry, 0) <= 0) return false;
  // Some providers leave `err_data_size` unchanged when there is no data.
  if (!entry.err_data || entry.err_data_size >= data.size()) entry.err_data_size = 0;
  dispatch(entry.fid, {.kind = connection_event::type::error,
                       .private_data = {static_cast<const char*>(entry.err_data), entry.err_data_size},
                       .error = entry.err == 0 ? status::io_error : ofi::to_status(entry.err),
                       .rejected = ofi::is_rejection(entry, traits_)});
  return true;
}

void event_queue::dispatch(const fid* endpoint, connection_event event) {
  if (const auto sink = sinks_.find(endpoint); sink != sinks_.end()) sink->second->on_event(event);
}

}  // namespace weft::detail
