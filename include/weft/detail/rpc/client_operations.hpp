#pragma once

#include <weft/detail/io_handle.hpp>
#include <weft/detail/rpc/decoder.hpp>
#include <weft/detail/rpc/encoder.hpp>
#include <weft/rpc/call_options.hpp>
#include <weft/rpc/error.hpp>

#include <algorithm>
#include <tuple>
#include <type_traits>

namespace weft::detail::calls {

inline error_code to_call_error(status result) noexcept {
  const int value = static_cast<int>(result);
  return value > first_call_status ? error_code(value - first_call_status, rpc::error_category())
                                   : to_error_code(result);
}

inline error_code get_call_error(const client_op& op) {
  if (op.result == status::ok) return {};
  if (op.result == status::call_failure) return make_failure_code(op.failure_code, op.reply.bytes);
  return to_call_error(op.result);
}

/// Distinguishes a completion token from the options that may precede it.
template <class T>
concept call_token = !std::is_same_v<std::remove_cvref_t<T>, rpc::call_options>;

/// A call or a stream read. Decodes the reply on the completion handler's executor.
template <class Value, class Base>
struct decoding_op : Base {
  using signature = void(error_code, Value);

  std::tuple<error_code, Value> make_arguments() {
    std::tuple<error_code, Value> completion{};
    if (this->result != status::ok) {
      std::get<0>(completion) = get_call_error(*this);
    } else if constexpr (supported<Value>) {
      if (!decoder().decode(this->reply.bytes, std::get<1>(completion)))
        completion = {to_call_error(this->decode_error), Value{}};
    }
    return completion;
  }
};

template <class Base>
struct decoding_op<void, Base> : Base {
  using signature = void(error_code);
  std::tuple<error_code> make_arguments() { return {get_call_error(*this)}; }
};

/// `options` may be null.
template <class Request>
outgoing_request encode_request(std::string_view method, method_kind kind, const Request& request,
                                const rpc::call_options* options) {
  outgoing_request result{.bytes = encoded_bytes::make_preallocated(), .name_size = method.size(), .kind = kind};
  result.bytes.append(method);
  if (method.empty() || method.size() > max_method_name_size) {
    result.set_error(status::invalid_argument, encoded_bytes("a method's name must have 1 to 255 bytes"));
  } else if (options && !options->metadata.empty()) {
    append_metadata(result, options->metadata);
  }
  if constexpr (supported<Request>) {
    encoder request_encoder(result.bytes, &result.attachments);
    const status encode_status = result.encode_status == status::ok ? request_encoder.encode(request) : status::ok;
    if (encode_status != status::ok) result.set_error(encode_status, request_encoder.take_error_text());
  }
  return result;
}

/// Initiation object for a call. It takes over the timeout of `with_timeout` and sends it as the call's deadline.
template <class Op>
struct call_initiation {
  using executor_type = asio::any_io_executor;
  [[nodiscard]] executor_type get_executor() const noexcept { return client->get_executor(); }

  void set_timeout(duration timeout) noexcept { call_timeout = std::min(call_timeout, timeout); }

  template <class Handler>
  void operator()(Handler&& handler, outgoing_request&& request) const {
    duration timeout = call_timeout;
    // If another token adapter is in between, `with_timeout` runs its own timer, and the handler's executor has the
    // expiry.
    if constexpr (requires { asio::get_associated_executor(handler).expiry(); }) {
      const time_point expiry = asio::get_associated_executor(handler).expiry();
      timeout = std::min(timeout, expiry - std::chrono::steady_clock::now());
    }
    const std::shared_ptr<client_core>& core = client->core();
    auto start = [&](client_core& target_client, call_op& op) {
      if (request.opens_stream()) op.stream.get_deleter().client = core;
      target_client.start(op, std::move(request), timeout);
    };
    start_operation<Op>(std::forward<Handler>(handler), access::core(client->get_fabric()), client->get_executor(),
                        core, no_buffers(), start);
  }

  io_handle<client_core>* client;
  duration call_timeout = duration::max();
};

template <class Op, class Token>
auto launch_call(io_handle<client_core>& client, outgoing_request&& request, Token&& token) {
  return asio::async_initiate<Token, typename Op::signature>(call_initiation<Op>{&client}, token, std::move(request));
}

}  // namespace weft::detail::calls
