// Invokes a method's handler, and converts its result or exception into the reply.

#pragma once

#include <weft/detail/rpc/coroutine_worker.hpp>
#include <weft/detail/rpc/decoder.hpp>
#include <weft/detail/rpc/encoder.hpp>
#include <weft/detail/rpc/method_checks.hpp>
#include <weft/rpc/call.hpp>
#include <weft/rpc/call_record.hpp>
#include <weft/rpc/method.hpp>
#include <weft/rpc/reader.hpp>
#include <weft/rpc/writer.hpp>

#include <boost/asio/post.hpp>
#include <boost/asio/this_coro.hpp>

#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace weft::detail::calls {

struct reply_sender {
  void operator()(served_call* call) const noexcept { call->host->reply(*call); }
};
/// Sends a call's reply from its destructor, when the handler's objects have been destroyed, because the last reply
/// lets `server::async_run` complete.
using reply_guard = std::unique_ptr<served_call, reply_sender>;

template <class Reply>
void set_reply_value(served_call& call, const Reply& reply) {
  call.reply_bytes = encoded_bytes::make_preallocated();
  encoder reply_encoder(call.reply_bytes);
  call.reply_status = reply_encoder.encode(reply) == status::ok ? status::ok : status::bad_reply;
  if (call.reply_status != status::ok) call.reply_bytes = reply_encoder.take_error_text();
}

/// Sets the reply from the current exception. Call it only inside a `catch` block.
[[gnu::noinline]] inline void set_reply_exception(served_call& call) noexcept try {
  call.reply_status = status::handler_failed;
  call.reply_bytes = {};
  try {
    throw;
  } catch (const rpc::failure& exception) {
    call.reply_status = status::call_failure;
    call.reply_failure_code = exception.code();
    call.reply_bytes.append(exception.what());
  } catch (const std::exception& exception) {
    call.reply_bytes.append(exception.what());
  } catch (...) {
    call.reply_bytes.append("exception not derived from std::exception");
  }
} catch (const std::bad_alloc&) {
  // The reply has no text.
}

template <class T>
struct awaitable_traits {
  using value_type = T;
  static constexpr bool is_awaitable = false;
};
template <class T, class Executor>
struct awaitable_traits<asio::awaitable<T, Executor>> {
  using value_type = T;
  static constexpr bool is_awaitable = true;
};

/// The result type of a handler that cannot take its method's arguments.
struct invalid_handler {};

/// The executor type of a handler that is not a blocking one.
struct no_executor {};

template <class... Streams>
struct stream_list {};

/// The `reader` and the `writer` that follow the request in a handler's arguments.
template <class Traits, class Reader = rpc::reader<typename Traits::input>,
          class Writer = rpc::writer<typename Traits::output>>
using handler_streams =
    std::conditional_t<Traits::has_client_stream,
                       std::conditional_t<Traits::has_server_stream, stream_list<Reader, Writer>, stream_list<Reader>>,
                       std::conditional_t<Traits::has_server_stream, stream_list<Writer>, stream_list<>>>;

template <class Handler, class Request, class... Streams>
decltype(auto) invoke_handler(Handler& handler, rpc::call& call, [[maybe_unused]] Request& request,
                              Streams&&... streams) {
  if constexpr (std::is_same_v<Request, no_request>) {
    if constexpr (std::is_invocable_v<Handler&, rpc::call&, Streams...>) {
      return handler(call, std::forward<Streams>(streams)...);
    } else {
      return invalid_handler();
    }
  } else if constexpr (std::is_invocable_v<Handler&, rpc::call&, Request, Streams...>) {
    return handler(call, std::move(request), std::forward<Streams>(streams)...);
  } else {
    return invalid_handler();
  }
}

template <class Traits, class Handler, class Streams = handler_streams<Traits>>
struct handler_traits;

template <class Traits, class Handler, class... Streams>
struct handler_traits<Traits, Handler, stream_list<Streams...>> {
  using result = decltype(calls::invoke_handler(std::declval<Handler&>(), std::declval<rpc::call&>(),
                                                std::declval<typename Traits::request&>(), std::declval<Streams>()...));
  using value = awaitable_traits<result>::value_type;

  static constexpr bool is_coroutine = awaitable_traits<result>::is_awaitable;
  static constexpr bool is_valid =
      !std::is_same_v<result, invalid_handler> &&
      (std::is_void_v<typename Traits::reply> || std::is_convertible_v<value, typename Traits::reply>) &&
      (is_coroutine ? std::is_same_v<result, asio::awaitable<value>> : sizeof...(Streams) == 0);
};

/// `BlockingExecutor` is the executor of a blocking handler, or `no_executor`.
template <class Traits, class Handler, class BlockingExecutor, class Streams = handler_streams<Traits>>
class method_handler;

template <class Traits, class Handler, class BlockingExecutor, class... Streams>
class method_handler<Traits, Handler, BlockingExecutor, stream_list<Streams...>> final : public method_core {
  using request_type = Traits::request;
  using reply_type = Traits::reply;
  // Dependent, so that only a translation unit that has a handler instantiates the strand.
  using executor = std::conditional_t<true, asio::any_io_executor, Handler>;
  using worker = coroutine_worker<executor>;

 public:
  method_handler(std::string_view name, Handler handler, BlockingExecutor blocking_executor)
      : method_core(std::string(name), Traits::kind),
        handler_(std::move(handler)),
        blocking_executor_(std::move(blocking_executor)) {}

  void invoke(served_call& call) override {
    reply_guard reply(&call);
    const fabric_core& fabric = *call.host->fabric();
    if constexpr (handler_traits<Traits, Handler>::is_coroutine) {
      auto new_worker = std::allocate_shared<worker>(node_allocator<>(), fabric);
      worker& call_worker = *new_worker;
      call_worker.spawn(serve_calls(call_worker));
      call.host->set_worker(call, std::move(new_worker));
      call_worker.start(*reply.release());
    } else if (asio_reactor::from_core(fabric).uses_loop_executor()) {
      start_function(reply);
    } else {
      // The connection's backlog may grow while the function waits for the fabric's executor.
      const auto strand = handler_strand<executor>::make(fabric);
      strand->set_call(&call);
      strand->release_to([this, reply = std::move(reply)]() mutable { start_function(reply); });
    }
  }

 private:
  static bool intercept(served_call& served, rpc::call& call) {
    return !served.needs_interception || served.host->intercept(served, call);
  }

  static bool decode(served_call& call, request_type& request) {
    if (decoder(call.id.serial, call.attachments).decode(call.request, request)) return true;
    call.reply_status = status::bad_message;
    return false;
  }

  void start_function(reply_guard& reply) {
    served_call& served = *reply;
    auto call = access::make<rpc::call>(served);
    try {
      if (!intercept(served, call)) return;
      if constexpr (std::is_same_v<BlockingExecutor, no_executor>) return run_function(served, call);
    } catch (...) {
      return set_reply_exception(served);
    }
    if constexpr (!std::is_same_v<BlockingExecutor, no_executor>) {
      served.host->enqueue_blocking_call(served);
      asio::post(blocking_executor_, [this, reply = std::move(reply)]() mutable { run_blocking(*reply.release()); });
    }
  }

  void run_blocking(served_call& served) {
    if (!served.host->try_begin_blocking_call(served)) return;
    const reply_guard reply(&served);
    try {
      auto call = access::make<rpc::call>(served);
      run_function(served, call);
    } catch (...) {
      set_reply_exception(served);
    }
  }

  void run_function(served_call& served, rpc::call& call) {
    request_type request{};
    if (!decode(served, request)) return;
    if constexpr (std::is_void_v<reply_type>) {
      calls::invoke_handler(handler_, call, request);
      served.reply_status = status::ok;
    } else {
      set_reply_value<reply_type>(served, calls::invoke_handler(handler_, call, request));
    }
  }

  asio::awaitable<void> serve_calls(worker& owner) {
    for (typename worker::call_guard guard;;) {
      co_await asio::this_coro::throw_if_cancelled(false);
      co_await owner.async_wait_for_call(guard);
      served_call& served = owner.get_call();
      try {
        // The previous handler may have changed either setting.
        if (!owner.has_filter()) [[unlikely]] {
          co_await asio::this_coro::reset_cancellation_state(typename worker::cancellation_filter(owner));
          owner.on_filter_installed();
        }
        co_await asio::this_coro::throw_if_cancelled(true);
        auto call = access::make<rpc::call>(served);
        request_type request{};
        if (!intercept(served, call) || !decode(served, request)) continue;
        if constexpr (sizeof...(Streams) > 0) served.host->open_stream(served);
        if constexpr (std::is_void_v<reply_type>) {
          co_await calls::invoke_handler(handler_, call, request, access::make<Streams>(served)...);
          served.reply_status = status::ok;
        } else {
          const reply_type value =
              co_await calls::invoke_handler(handler_, call, request, access::make<Streams>(served)...);
          set_reply_value(served, value);
        }
      } catch (...) {
        set_reply_exception(served);
      }
    }
  }

  Handler handler_;
  [[no_unique_address]] BlockingExecutor blocking_executor_;
};

/// Returns null for a method or a handler that gives a compile error.
template <class Signature, class Handler, class BlockingExecutor>
std::unique_ptr<method_core> make_method_handler([[maybe_unused]] std::string_view name,
                                                 [[maybe_unused]] Handler handler,
                                                 [[maybe_unused]] BlockingExecutor blocking_executor) {
  check_method_types<Signature>();
  if constexpr (encodable_method<Signature>) {
    using traits = method_traits<Signature>;
    constexpr bool is_valid = handler_traits<traits, Handler>::is_valid;
    constexpr bool is_blocking = !std::is_same_v<BlockingExecutor, no_executor>;
    constexpr bool is_plain_function =
        traits::kind == method_kind::unary && !handler_traits<traits, Handler>::is_coroutine;
    if constexpr (is_blocking && !is_plain_function) {
      static_assert(is_plain_function, "a blocking handler is a plain function, and its method has no stream");
    } else if constexpr (is_valid) {
      return std::make_unique<method_handler<traits, Handler, BlockingExecutor>>(name, std::move(handler),
                                                                                 std::move(blocking_executor));
    } else if constexpr (traits::kind == method_kind::unary) {
      static_assert(is_valid, "a handler takes (rpc::call&, Request) and returns the reply, or an awaitable of it");
    } else if constexpr (traits::kind == method_kind::server_stream) {
      static_assert(is_valid, "the handler takes (rpc::call&, Request, rpc::writer<Out>) and returns awaitable<void>");
    } else if constexpr (traits::kind == method_kind::client_stream) {
      static_assert(is_valid, "the handler takes (rpc::call&, Request, rpc::reader<In>) and returns awaitable<Reply>");
    } else {
      static_assert(is_valid,
                    "the handler takes (rpc::call&, Request, rpc::reader<In>, rpc::writer<Out>) and returns "
                    "awaitable<void>");
    }
  }
  return nullptr;
}

inline rpc::call_record make_call_record(const completed_call& call) {
  const bool is_failure = call.result == status::call_failure;
  return {std::string(call.method_name.get_view()), access::make<address>(*call.remote_address),
          is_failure ? error_code(call.failure_code, failure_category::get_instance(call.failure_text_index))
                     : to_call_error(call.result),
          call.call_duration, decode_metadata(call.metadata.get_view())};
}

}  // namespace weft::detail::calls
