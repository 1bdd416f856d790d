// Remote access, for connections and for `rdm_endpoint`. A starter fills in an operation and passes it to the core,
// together with the target `peer` if the core is an `rdm_core`.

#pragma once

#include <weft/detail/core/memory_core.hpp>
#include <weft/detail/io_handle.hpp>
#include <weft/grant.hpp>
#include <weft/put_notification.hpp>
#include <weft/ticket.hpp>

#include <concepts>
#include <cstdint>
#include <optional>
#include <span>
#include <tuple>
#include <type_traits>

namespace weft::detail {

/// Reports a failure in `ec` if that is not null, and otherwise throws `setup_error`.
template <class Core, class Buffer>
grant expose_memory(io_handle<Core>& handle, Buffer memory, remote_access rights, error_code* ec = nullptr) {
  const auto expose = [&] {
    if (std::same_as<Buffer, asio::const_buffer> && (rights & remote_access::write) != remote_access::none) {
      throw failure(status::invalid_argument, "cannot expose a const_buffer with remote_access::write");
    }
    void* const data = const_cast<void*>(memory.data());
    const segment bytes(static_cast<std::byte*>(data), memory.size());
    return handle.get_core_or_throw("cannot expose memory").expose(bytes, rights);
  };
  return access::make<grant>(handle.get_fabric(), handle.get_executor(),
                             ec ? invoke_or_set_error(*ec, expose) : invoke_or_throw(expose));
}

/// Distinguishes the completion token of a put from the notification that may precede it.
template <class T>
concept put_token = !std::same_as<std::remove_cvref_t<T>, put_notification>;

/// A put or a get.
using rma_op = sized_op<remote_transfer>;

struct atomic_op : atomic_transfer {
  using signature = void(error_code, std::uint64_t);
  [[nodiscard]] std::tuple<error_code, std::uint64_t> make_arguments() const noexcept {
    return {to_error_code(result), result == status::ok ? words[previous] : 0};
  }
};

/// `Position` is an offset in `target`, or a span of extents.
template <class Position>
struct access_starter {
  void operator()(auto& core, remote_transfer& op, const auto&... peer) const {
    op.kind = kind;
    op.target = target;
    op.notification = notification;
    if constexpr (std::integral<Position>) {
      op.offset = position;
    } else {
      plan_extents(op, position);
    }
    core.start_access(op, peer...);
  }

  transfer::opcode kind;
  remote_range target;
  Position position;
  std::optional<std::uint64_t> notification{};
};

struct atomic_starter {
  void operator()(auto& core, atomic_transfer& op, const auto&... peer) const {
    op.words = {operand, expected, 0};
    start(core, op, peer...);
  }

  access_starter<std::uint64_t> start;
  std::uint64_t operand;
  std::uint64_t expected;
};

template <class Position>
access_starter<Position> make_put(const ticket& target, Position position,
                                  std::optional<std::uint64_t> notification = {}) {
  return {transfer::opcode::put, access::value(target).range, position, notification};
}

template <class Position>
access_starter<Position> make_get(const ticket& source, Position position) {
  return {transfer::opcode::get, access::value(source).range, position};
}

inline access_starter<std::uint64_t> make_fence() { return {transfer::opcode::fence, {}, 0}; }

inline atomic_starter make_fetch_add(const ticket& target, std::uint64_t offset, std::uint64_t addend) {
  return {{transfer::opcode::fetch_add, access::value(target).range, offset}, addend, 0};
}

inline atomic_starter make_compare_swap(const ticket& target, std::uint64_t offset, std::uint64_t expected,
                                        std::uint64_t desired) {
  return {{transfer::opcode::compare_swap, access::value(target).range, offset}, desired, expected};
}

}  // namespace weft::detail
