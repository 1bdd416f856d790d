#pragma once

#include <weft/detail/core/object_core.hpp>
#include <weft/detail/handler_node.hpp>
#include <weft/error.hpp>

#include <boost/asio/associated_cancellation_slot.hpp>
#include <boost/asio/async_result.hpp>
#include <boost/asio/buffer.hpp>
#include <boost/asio/cancellation_type.hpp>
#include <boost/asio/deferred.hpp>

#include <concepts>
#include <iterator>
#include <memory>
#include <string>
#include <tuple>
#include <utility>

namespace weft::detail {

template <class T>
concept const_buffers = asio::is_const_buffer_sequence<T>::value;

template <class T>
concept mutable_buffers = asio::is_mutable_buffer_sequence<T>::value;

/// Distinguishes a completion token from the optional arguments that may precede it.
template <class T>
concept token = !std::convertible_to<T, asio::const_buffer> && !std::convertible_to<T, asio::any_io_executor>;

struct no_buffers {};

/// An operation that yields only an error code.
template <class Base>
struct status_op : Base {
  using signature = void(error_code);
  [[nodiscard]] std::tuple<error_code> make_arguments() const noexcept { return {to_error_code(this->result)}; }
};

using plain_op = status_op<operation>;

/// An operation that yields a number of bytes.
template <class Base = transfer>
struct sized_op : Base {
  using signature = void(error_code, std::size_t);
  static constexpr bool has_size_result = true;
  [[nodiscard]] std::tuple<error_code, std::size_t> make_arguments() const noexcept {
    return {to_error_code(this->result), this->transferred};
  }
};

template <>
inline constexpr bool needs_destructor<sized_op<>> = false;

struct send_starter {
  void operator()(auto& core, transfer& op) const { core.send(op); }
};

struct shutdown_starter {
  void operator()(auto& core, operation& op) const { core.shutdown(op); }
};

/// Stored in a cancellation slot. Holds an ID, not a pointer, because the signal may outlive the operation.
struct cancellation_handler {
  cancellation_handler(std::weak_ptr<cancellable> target, operation_id op) noexcept
      : owner(std::move(target)), id(op) {}

  void operator()(asio::cancellation_type type) const {
    if (type == asio::cancellation_type::none) return;
    const bool terminal = (type & asio::cancellation_type::terminal) != asio::cancellation_type::none;
    if (const auto core = owner.lock()) core->cancel(id, terminal ? cancel_mode::terminal : cancel_mode::non_terminal);
  }

  std::weak_ptr<cancellable> owner;
  operation_id id;
};

/// Only a receive or a get writes to a segment, and those take mutable buffers.
inline segment to_segment(asio::const_buffer bytes) noexcept {
  return {static_cast<std::byte*>(const_cast<void*>(bytes.data())), bytes.size()};
}

/// Gives all single buffers one type. It copies the members separately, because a copy of the whole would stall on the
/// caller's two stores.
template <class Buffers>
decltype(auto) normalize_buffers(const Buffers& buffers) noexcept {
  if constexpr (std::derived_from<Buffers, asio::const_buffer> || std::derived_from<Buffers, asio::mutable_buffer>) {
    return asio::const_buffer(buffers.data(), buffers.size());
  } else {
    return buffers;
  }
}

inline std::string to_string(asio::const_buffer bytes) {
  return bytes.size() == 0 ? std::string() : std::string(static_cast<const char*>(bytes.data()), bytes.size());
}

/// Whether the poll loop of `fabric` may invoke a handler with `executor` inline.
template <class Executor>
[[gnu::always_inline]] inline bool can_run_inline(const fabric_core& fabric, const Executor& executor) noexcept {
  if constexpr (guarding_executor<Executor>) {
    return asio_reactor::from_core(fabric).is_loop_executor(executor.get_inner());
  } else {
    return asio_reactor::from_core(fabric).is_loop_executor(executor);
  }
}

/// Allocates an operation's node and calls `start(core, op)`. If `core` is null, fails with `bad_descriptor`.
///
/// An operation that yields a new I/O object defines `prepare(fabric, executor)`, which is called in both cases.
template <class Op, class Handler, class Core, class Buffers, class Start>
void start_operation(Handler&& handler, const std::shared_ptr<fabric_core>& fabric,
                     const asio::any_io_executor& executor, const std::shared_ptr<Core>& core, const Buffers& buffers,
                     Start& start) {
  constexpr bool has_buffers = !std::is_same_v<Buffers, no_buffers>;
  std::size_t count = 0;
  if constexpr (has_buffers) {
    count = static_cast<std::size_t>(
        std::distance(asio::buffer_sequence_begin(buffers), asio::buffer_sequence_end(buffers)));
  }

  auto node = handler_node<Op, std::decay_t<Handler>>::make(std::forward<Handler>(handler), count);
  if constexpr (has_buffers) {
    auto next = asio::buffer_sequence_begin(buffers);
    const std::span segments(node->get_segment_storage(), count);
    std::size_t size = 0;
    for (segment& entry : segments) size += std::construct_at(&entry, to_segment(asio::const_buffer(*next++)))->size();
    node->buffers = segments;
    node->size = size;
  }

  if (!can_run_inline(*fabric, asio::get_associated_executor(node->get_handler(), executor))) [[unlikely]] {
    node->enable_dispatch(executor);
  }
  if constexpr (requires { node->prepare(fabric, executor); }) node->prepare(fabric, executor);

  operation_started = true;
  if (!core) return fabric->fail_operation(*node.release(), status::bad_descriptor);
  if (auto slot = asio::get_associated_cancellation_slot(node->get_handler()); slot.is_connected()) {
    node->id = allocate_operation_id();
    slot.template emplace<cancellation_handler>(core, node->id);
  }
  start(*core, static_cast<Op&>(*node.release()));
}

}  // namespace weft::detail
