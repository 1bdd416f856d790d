#include "transport/tls_rail.hpp"

namespace weft::detail {

std::size_t tls_rail::send_with_payload(packet_ptr outgoing, const_segment payload) {
  const std::size_t capacity = outgoing->size + tls::session::get_overhead(outgoing->size);
  packet_ptr encrypted = inner_->allocate(capacity);
  const const_segment head = outgoing->get_bytes().first(outgoing->size - payload.size());
  encrypted->size = static_cast<std::uint32_t>(records_->encrypt(head, payload, {encrypted->data, capacity}));
  packet_only_rail::send(std::move(encrypted));
  return 0;
}

void tls_rail::on_packet(rail& source, packet& received, bool may_retain) {
  if (has_failed()) return;
  packet_ptr plaintext;
  try {
    // A provider may let peers read a registered slot, as ofi_rxm does for its rendezvous.
    plaintext = received.owner_class ? packet_ptr::allocate_on_heap(received.size) : packet_ptr::share(received);
    if (received.owner_class) std::ranges::copy(received.get_bytes(), plaintext->data);
    plaintext->size = static_cast<std::uint32_t>(records_->decrypt({plaintext->data, received.size}));
  } catch (const failure& cause) {
    return fail(status::malformed_frame, cause.what());
  } catch (const std::bad_alloc&) {
    return on_lost(source, status::no_memory);
  }
  deliver_packet(*plaintext, may_retain || received.owner_class != nullptr);
}

}  // namespace weft::detail
