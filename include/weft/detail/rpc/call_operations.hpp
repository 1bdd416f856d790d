// The operations that a server's handler starts: put, get and stream write.

#pragma once

#include <weft/detail/launch.hpp>
#include <weft/detail/rpc/strand_operation.hpp>
#include <weft/rpc/error.hpp>
#include <weft/rpc/memory.hpp>

#include <optional>
#include <span>
#include <tuple>
#include <type_traits>

namespace weft::detail::calls {

struct write_op : call_transfer {
  using signature = void(error_code);
  [[nodiscard]] std::tuple<error_code> make_arguments() const noexcept {
    return {result == status::bad_message ? error_code(rpc::error::bad_message) : to_error_code(result)};
  }
};

struct call_access_starter {
  void operator()(call_host& host, call_transfer& op) const {
    op.kind = kind;
    op.call = call;
    op.attachment_call_serial = memory.call;
    op.attachment_index = memory.index;
    op.offset = offset;
    op.extents = extents;
    host.start(op);
  }

  transfer::opcode kind;
  call_id call;
  memory_reference memory;
  std::uint64_t offset = 0;
  std::optional<std::span<const extent>> extents{};
};

inline asio::any_io_executor get_host_executor(const call_host& host) {
  return asio_reactor::from_core(*host.fabric()).get_executor();
}

/// Initiation object for a handler's put, get or stream write.
template <class Op>
struct transfer_initiation {
  using executor_type = asio::any_io_executor;
  [[nodiscard]] executor_type get_executor() const noexcept { return get_host_executor(*host); }

  template <class Handler, class Start, class Buffers>
  void operator()(Handler&& handler, Start start, [[maybe_unused]] const Buffers& buffers) const {
    if constexpr (std::is_same_v<Buffers, no_buffers>) {
      start_stream_operation<Op>(std::forward<Handler>(handler), host->fabric(), get_executor(), host, start, true);
    } else {
      start_operation<Op>(std::forward<Handler>(handler), host->fabric(), get_executor(), host, buffers, start);
    }
  }

  std::shared_ptr<call_host> host;
};

template <class Op, class Token, class Start, class Buffers>
auto launch_transfer(std::shared_ptr<call_host> host, Token&& token, Start start, const Buffers& buffers) {
  transfer_initiation<Op> initiation{std::move(host)};
  return asio::async_initiate<Token, typename Op::signature>(std::move(initiation), token, std::move(start), buffers);
}

}  // namespace weft::detail::calls
