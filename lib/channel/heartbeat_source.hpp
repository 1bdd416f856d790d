#pragma once

#include "channel/protocol/packetiser.hpp"
#include "transport/multiplexed_rail.hpp"

namespace weft::detail {

/// Gives a `multiplexed_rail` the heartbeats of one of a session's main rails.
class heartbeat_source final : public multiplexed_rail::header_source {
 public:
  heartbeat_source(protocol::packetiser& packets, protocol::rail_id id) noexcept : packets_(packets), id_(id) {}

  [[nodiscard]] std::size_t get_header_size() const noexcept override { return protocol::header_size; }

  [[nodiscard]] bool has_credit() const noexcept override {
    const protocol::rail_state* const state = packets_.find(id_);
    return state != nullptr && state->credit_counter.may_send(state->transport.get_receives_posted());
  }

  // The acknowledgement and the window credit stay zero, which the peer ignores: the session reports those itself.
  void write_header(std::byte* destination, std::size_t backlog) noexcept override {
    protocol::rail_state& state = *packets_.find(id_);
    protocol::receive_credit credit{state.transport.get_receives_posted(), static_cast<std::uint16_t>(backlog)};
    state.credit_counter.on_sent(credit.posted);
    byte_writer out(destination);
    protocol::packet_header().fields(out);
    credit.fields(out);
  }

 private:
  protocol::packetiser& packets_;
  protocol::rail_id id_;
};

}  // namespace weft::detail
