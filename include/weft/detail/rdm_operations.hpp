#pragma once

#include <weft/detail/core/rdm_core.hpp>
#include <weft/detail/remote_operations.hpp>
#include <weft/error.hpp>
#include <weft/match.hpp>
#include <weft/message.hpp>
#include <weft/peer.hpp>

#include <tuple>
#include <utility>

namespace weft::detail {

struct envelope_op : tagged_transfer {
  using signature = void(error_code, envelope);
  [[nodiscard]] std::tuple<error_code, envelope> make_arguments() noexcept {
    if (result != status::ok && result != status::message_size) return {to_error_code(result), envelope()};
    return {to_error_code(result), take_value()};
  }
  [[nodiscard]] envelope take_value() noexcept { return {transferred, tag, access::make<weft::peer>(std::move(peer))}; }
};

template <>
inline constexpr bool needs_destructor<envelope_op> = false;

struct owned_envelope_op : envelope_op {
  using signature = void(error_code, envelope, message);
  owned_envelope_op() noexcept { is_allocating = true; }
  [[nodiscard]] std::tuple<error_code, envelope, message> make_arguments() noexcept {
    auto [ec, received] = envelope_op::make_arguments();
    return {ec, std::move(received), access::make<message>(std::move(bytes))};
  }
};

struct event_op : event_operation {
  using signature = void(error_code, peer_event);
  [[nodiscard]] std::tuple<error_code, peer_event> make_arguments() noexcept {
    return {to_error_code(result), peer_event{access::make<weft::peer>(std::move(peer)), change}};
  }
};

/// Starts a send, a flush or a receive.
template <transfer::opcode Kind>
struct tagged_starter {
  void operator()(rdm_core& core, tagged_transfer& op) {
    op.kind = Kind;
    op.tag = tag;
    op.ignored_bits = ignored_bits;
    op.peer = std::move(peer);
    Kind == transfer::opcode::receive ? core.receive(op) : core.send(op);
  }

  std::uint64_t tag;
  std::uint64_t ignored_bits;
  peer_handle peer;
};

inline tagged_starter<transfer::opcode::receive> make_receive(const match& filter) {
  const auto& fields = access::value(filter);
  return {fields.tag, fields.ignored_bits, fields.sender};
}

/// Directs an `access_starter` or an `atomic_starter` at `owner`.
template <class Starter>
auto bind_peer(const peer& owner, const Starter& start) {
  return [target = access::value(owner), start](rdm_core& core, auto& op) { start(core, op, target); };
}

}  // namespace weft::detail
