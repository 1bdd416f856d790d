#include "transport/copying_link.hpp"

#include <weft/detail/node_allocator.hpp>

namespace weft::detail {
namespace {

constexpr std::uint64_t message_key = std::to_underlying(grant_id::none);

std::uint64_t get_virtual_address(segment bytes) noexcept { return reinterpret_cast<std::uintptr_t>(bytes.data()); }

}  // namespace

rma_address copying_link::expose(const persistent_memory& grant) {
  return {get_virtual_address(grant.bytes), std::to_underlying(grant.grant)};
}

// The peer can read the message for as long as the result is held.
std::optional<registered_memory> copying_link::register_memory(segment /*required*/, segment buffer,
                                                               registration_purpose purpose) {
  using enum registration_purpose;
  if (purpose == local_source || purpose == local_sink) return std::nullopt;
  auto message = std::allocate_shared<exposed_message>(node_allocator<>(), buffer);
  messages_.append(*message);
  return registered_memory{buffer, {get_virtual_address(buffer), message_key}, nullptr, std::move(message)};
}

bool copying_link::is_rail_open(rail_number number) const noexcept {
  return number == rail_number::main ? serves_accesses_ : (copying_bulk_ && copying_bulk_->get_number() == number);
}

std::optional<grant_view> copying_link::find_region(rail_number /*number*/, rma_address first, std::size_t size,
                                                    remote_access required) {
  if (const grant_record* grant = grants_.find(grant_id{first.key})) {
    return grant->get_view(get_virtual_address(grant->get_memory().bytes));
  }
  if (first.key == message_key) {
    for (const exposed_message& message : messages_) {
      const grant_view view{message.bytes, remote_access::read, get_virtual_address(message.bytes)};
      if (view.get_range(first.address, size, required)) return view;
    }
  }
  return std::nullopt;
}

void copying_link::on_access_complete(rail_number /*number*/, transfer& op) {
  // As on a socket, the loss of the rail makes each side check its buffer, and the sender withdraw a bad message.
  if (op.result == status::bad_address && static_cast<rma_transfer&>(op).remote.key == message_key)
    return copying_bulk_->report_loss(op.result);
  if (op.result != status::ok) info_.error_text = "the peer has no such grant, or the grant lacks the required rights";
  copying_bulk_->report_transfer(op);
}

}  // namespace weft::detail
