// Completes a stream's operation directly on a handler's strand. Through `asio::dispatch`, the copies of the executor
// and its work guard would cost as much as the rest of a short value's path.

#pragma once

#include <weft/detail/launch.hpp>
#include <weft/detail/rpc/handler_strand.hpp>

#include <memory>
#include <type_traits>
#include <utility>

namespace weft::detail::calls {

template <class Op>
struct strand_op : Op {
  // Dependent, so that only a translation unit that has such an operation instantiates the strand.
  using strand_type = handler_strand<std::conditional_t<true, asio::any_io_executor, Op>>;

  /// The operation's handler keeps `target` alive.
  void bind_to_strand(strand_type& target) noexcept {
    strand = &target;
    this->needs_dispatch = true;
    original_finish = std::exchange(this->finish, [](operation& op, operation::completion_action action) {
      auto& self = static_cast<strand_op&>(op);
      op.finish = self.original_finish;
      dispatched_completion<node_allocator<>> completion{operation_ptr(&op), {}};
      if (action == operation::completion_action::invoke) self.strand->dispatch_from_loop(std::move(completion));
    });
  }

  strand_type* strand = nullptr;
  void (*original_finish)(operation&, operation::completion_action) = nullptr;
};

/// As `start_operation` without buffers. If `may_use_strand` is false, the handler is not tested for a strand.
template <class Op, class Handler, class Core, class Start>
void start_stream_operation(Handler&& handler, const std::shared_ptr<fabric_core>& fabric,
                            const asio::any_io_executor& executor, const std::shared_ptr<Core>& core, Start& start,
                            [[maybe_unused]] bool may_use_strand) {
  using op_type = strand_op<Op>;
  using handler_type = std::decay_t<Handler>;
  if constexpr (std::is_same_v<asio::associated_executor_t<handler_type, asio::any_io_executor>,
                               asio::any_io_executor>) {
    using strand_type = op_type::strand_type;
    const auto find_strand = [&]() -> strand_type* {
      const asio::any_io_executor associated = asio::get_associated_executor(handler, executor);
      const auto* const target = associated.target<handler_executor<strand_type>>();
      return target && target->get_strand()->runs_in_loop_of(*fabric) ? target->get_strand() : nullptr;
    };
    if (strand_type* const strand = may_use_strand && core ? find_strand() : nullptr) {
      auto slot = asio::get_associated_cancellation_slot(handler);
      auto node = handler_node<op_type, handler_type>::make(std::forward<Handler>(handler), 0);
      operation_started = true;
      if (slot.is_connected()) {
        node->id = allocate_operation_id();
        slot.template emplace<cancellation_handler>(core, node->id);
      }
      node->bind_to_strand(*strand);
      return start(*core, static_cast<Op&>(*node.release()));
    }
  }
  start_operation<op_type>(std::forward<Handler>(handler), fabric, executor, core, no_buffers(), start);
}

}  // namespace weft::detail::calls
