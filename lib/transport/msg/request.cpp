#include "transport/msg/request.hpp"

#include <rdma/fi_cm.h>

#include "base/format.hpp"
#include "base/text.hpp"
#include "ofi/quirks/close_on_exec.hpp"
#include "ofi/quirks/provider_sockets.hpp"

namespace weft::detail {

void request_registry::close() noexcept {
  const std::lock_guard lock(mutex);
  for (request& pending : pending_requests) pending.send_rejection({});
  listener = nullptr;
}

request::request(std::shared_ptr<request_registry> registry, ofi::info entry, std::string_view data,
                 const location& listen_address)
    : registry_(std::move(registry)), entry_(std::move(entry)) {
  private_data = data;
  remote = ofi::to_location_or_empty(entry_->dest_addr, entry_->dest_addrlen);
  local = get_provider().get_traits().domain_per_port ? ofi::to_location_or_empty(entry_->src_addr, entry_->src_addrlen)
                                                      : listen_address;
  const std::lock_guard lock(registry_->mutex);
  registry_->pending_requests.push_back(*this);
}

request::~request() {
  const std::lock_guard lock(registry_->mutex);
  send_rejection({});
}

void request::check_reply(std::string_view reply) const {
  check_private_data(reply, registry_->max_private_data, get_provider());
}

void request::reject(std::string_view reply) {
  check_reply(reply);
  const std::lock_guard lock(registry_->mutex);
  send_rejection(reply);
}

void request::send_rejection(std::string_view reply) noexcept {
  if (!is_linked()) return;
  unlink();
  if (!entry_->handle || fi_reject(registry_->listener, entry_->handle, reply.data(), reply.size()) == 0) return;
  // A retry is unsafe, since the provider may have freed the request. Shutting down the socket notifies the client.
  const auto local_address = ofi::socket_address::from_numeric(local);
  const auto client = ofi::socket_address::from_native(entry_->dest_addr, entry_->dest_addrlen);
  if (!get_provider().get_traits().has_inheritable_sockets || !local_address || !client) return;
  if (const int socket = ofi::set_close_on_exec(*local_address, client); socket >= 0) ofi::shut_down_socket(socket);
}

std::size_t query_max_private_data(fid& endpoint) noexcept {
  std::size_t limit = 0;
  std::size_t size = sizeof limit;
  return fi_getopt(&endpoint, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &limit, &size) == 0 ? limit : 0;
}

void check_private_data(std::string_view data, std::size_t limit, const ofi::provider& provider) {
  if (data.size() <= limit) return;
  throw failure(status::message_size,
                format_text("private data of {} is too long: the limit of provider {} is {}",
                            format_byte_count(data.size()), provider.get_name(), format_byte_count(limit)));
}

}  // namespace weft::detail
