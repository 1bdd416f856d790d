#include "transport/shm/pool_exchange.hpp"

#include <sys/socket.h>

#include "engine/engine.hpp"
#include "transport/shm/descriptor_passing.hpp"

namespace weft::detail::shm {

pool_exchange::pool_exchange(engine& io_engine, const descriptor& socket, const location& peer_address)
    : engine_(io_engine),
      local_pools_(io_engine.use_service<pool_table>()),
      socket_(socket),
      peer_address_(peer_address) {}

pool_lookup pool_exchange::export_range(const_segment bytes) {
  pool_memory* const memory = local_pools_.find_shared(bytes);
  pool_offer* const offer = memory ? find_or_add_offer(*memory) : nullptr;
  if (!offer) return {};
  if (offer->state == offer_state::declined && std::chrono::steady_clock::now() >= offer->next_offer_time)
    send_offer(*offer);
  if (offer->state != offer_state::accepted) return {.is_pending = offer->state == offer_state::pending};
  return {.reference = pool_reference{static_cast<std::uint8_t>(offer->slot),
                                      static_cast<std::uint64_t>(bytes.data() - memory->get_bytes().data())}};
}

pool_exchange::pool_offer* pool_exchange::find_or_add_offer(pool_memory& memory) {
  for (const auto& offer : offers_) {
    if (offer && offer->memory == &memory) return offer.get();
  }
  for (std::size_t slot = 0; slot < slot_count; ++slot) {
    if (!offers_[slot]) return (offers_[slot] = std::make_unique<pool_offer>(*this, slot, memory)).get();
  }
  if (!has_logged_fallback_) log_fallback(format_text("the channel's pool count exceeds limit {}", slot_count));
  return nullptr;
}

void pool_exchange::send_offer(pool_offer& offer) {
  offer.next_offer_time = std::chrono::steady_clock::now() + retry_interval;
  try {
    const std::byte encoded = encode_command(command::offer, offer.slot);
    send_with_descriptor(socket_, {&encoded, 1}, offer.memory->get_file());
    offer.state = offer_state::pending;
  } catch (const failure& cause) {
    log_fallback(cause.what());
  }
}

void pool_exchange::send_attachment(const descriptor& file) {
  const std::byte encoded = encode_command(command::attachment, 0);
  send_with_descriptor(socket_, {&encoded, 1}, file);
}

// The slot of a pending offer stays in use until the response, which must not be taken for that of a later offer.
void pool_exchange::withdraw_offer(pool_offer& offer) noexcept {
  if (offer.state != offer_state::declined) send_command(command::release, offer.slot);
  offer.memory = nullptr;
  if (offer.state != offer_state::pending) offers_[offer.slot].reset();
}

void pool_exchange::on_received(const_segment bytes, descriptor file) {
  for (const std::byte encoded : bytes) {
    const std::size_t slot = std::to_integer<std::size_t>(encoded) % slot_count;
    switch (static_cast<command>(std::to_integer<std::size_t>(encoded) / slot_count)) {
      case command::wake:
        break;
      case command::offer:
        on_offer(slot, std::exchange(file, {}));
        break;
      case command::accept:
        on_response(slot, offer_state::accepted);
        break;
      case command::decline:
        on_response(slot, offer_state::declined);
        break;
      case command::release:
        mappings_[slot].reset();
        break;
      case command::attachment:
        if (on_attachment_) on_attachment_(std::exchange(file, {}));
        break;
      default:
        throw failure(status::malformed_frame,
                      format_text("command {:#x} on the Unix socket is unknown", std::to_integer<unsigned>(encoded)));
    }
  }
}

void pool_exchange::on_offer(std::size_t slot, const descriptor& file) {
  if (mappings_[slot])
    throw failure(status::malformed_frame, format_text("the peer offers a pool in slot {}, which is in use", slot));
  std::size_t unallocated_size = 0;
  for (const auto& mapping : mappings_) unallocated_size += mapping ? mapping->get_unallocated_size() : 0;
  try {
    if (!file) throw failure(status{EMFILE}, "no file descriptor is free (ulimit -n)");
    mappings_[slot] = std::make_shared<pool_mapping>(file, max_unallocated_size - unallocated_size);
  } catch (const failure& cause) {
    if (cause.get_code() == status::malformed_frame) throw;
    log_fallback(cause.what());
  }
  send_command(mappings_[slot] ? command::accept : command::decline, slot);
}

void pool_exchange::on_response(std::size_t slot, offer_state state) {
  std::unique_ptr<pool_offer>& offer = offers_[slot];
  if (!offer || offer->state != offer_state::pending)
    throw failure(status::malformed_frame, format_text("the response for pool slot {} matches no offer", slot));
  offer->state = state;
  if (!offer->memory) return offer.reset();
  offer->next_offer_time = std::chrono::steady_clock::now() + retry_interval;
  if (state == offer_state::declined) log_fallback("the peer cannot map the pool; see its log");
}

// Only a few commands for each slot can be unread, so the socket is full only if the peer breaks the protocol. A lost
// command would make the peer wait indefinitely, so both sides get an end of file instead.
void pool_exchange::send_command(command type, std::size_t slot) noexcept {
  if (!try_send_command(type, slot)) ::shutdown(socket_.get(), SHUT_RDWR);
}

bool pool_exchange::try_send_command(command type, std::size_t slot) const noexcept {
  const std::byte encoded = encode_command(type, slot);
  return ::send(socket_.get(), &encoded, 1, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
}

const_segment pool_exchange::get_peer_pool(std::size_t slot) const noexcept {
  return slot < slot_count && mappings_[slot] ? mappings_[slot]->get_bytes() : const_segment();
}

void pool_exchange::clear() noexcept {
  offers_ = {};
  mappings_ = {};
  on_attachment_ = nullptr;
}

void pool_exchange::log_fallback(std::string_view reason) {
  if (std::exchange(has_logged_fallback_, true)) return;
  engine_.log(log_level::info,
              format_text("the channel with {} copies a pool's data twice: {}", peer_address_.to_string(), reason));
}

}  // namespace weft::detail::shm
