#pragma once

#include <weft/detail/rpc/call_operations.hpp>
#include <weft/detail/rpc/client_operations.hpp>
#include <weft/detail/rpc/strand_operation.hpp>

#include <memory>
#include <optional>
#include <tuple>
#include <utility>

namespace weft::detail::calls {

/// The state of an open stream in a client, or of a handler's `reader`. The destructor closes it.
class stream_handle {
 public:
  stream_handle() = default;
  stream_handle(std::shared_ptr<fabric_core> fabric, asio::any_io_executor executor, stream_ptr stream) noexcept
      : fabric_(std::move(fabric)),
        executor_(std::move(executor)),
        owner_(stream ? stream.get_deleter().client : nullptr),
        client_stream_(std::move(stream)) {}
  explicit stream_handle(const served_call& call)
      : fabric_(call.host->fabric()),
        executor_(get_host_executor(*call.host)),
        owner_(call.host->get_value_source()),
        served_call_(call.id) {}

  // As with a socket, `other` is left closed, and keeps its executor.
  stream_handle(stream_handle&& other) noexcept { *this = std::move(other); }
  stream_handle& operator=(stream_handle&& other) noexcept {
    if (this == &other) return *this;
    close();
    fabric_ = other.fabric_;
    executor_ = other.executor_;
    owner_ = std::move(other.owner_);
    client_stream_ = std::move(other.client_stream_);
    served_call_ = other.served_call_;
    has_undecodable_value_ = other.has_undecodable_value_;
    return *this;
  }
  ~stream_handle() { close(); }

  [[nodiscard]] const asio::any_io_executor& get_executor() const noexcept { return executor_; }

  void close() noexcept {
    if (owner_ && !client_stream_) static_cast<value_source&>(*owner_).cancel_reads(served_call_);
    client_stream_.reset();
    owner_.reset();
  }

  template <class T, class Token>
  auto async_read(Token&& token) {
    return launch<decoding_op<T, client_op>>(std::forward<Token>(token), read_starter());
  }

  template <class T>
  std::optional<T> try_read() {
    std::optional<T> value;
    if (received_message message; try_take_message(message)) {
      if constexpr (supported<T>) has_undecodable_value_ = !decoder().decode(message.bytes, value.emplace());
      if (has_undecodable_value_) value.reset();
    }
    return value;
  }

  // These are for a client.
  template <class T>
  bool try_write(const T& value) {
    if (!client_stream_) return false;
    auto bytes = encoded_bytes::make_preallocated();
    if constexpr (supported<T>) {
      if (encoder(bytes).encode(value) != status::ok) return false;
    }
    return static_cast<client_core&>(*owner_).try_write(*client_stream_, bytes);
  }
  template <class T, class Token>
  auto async_write(const T& value, Token&& token) {
    write_starter start{stream_write::opcode::value, encoded_bytes::make_preallocated()};
    if constexpr (supported<T>) start.encode_status = encoder(start.value).encode(value);
    return launch<decoding_op<void, stream_write>>(std::forward<Token>(token), std::move(start));
  }
  template <class Reply, class Token>
  auto async_end_values(stream_write::opcode kind, Token&& token) {
    return launch<decoding_op<Reply, stream_write>>(std::forward<Token>(token), write_starter{kind});
  }

 private:
  bool try_take_message(received_message& message) {
    if (!owner_ || has_undecodable_value_) return false;
    return client_stream_ ? static_cast<client_core&>(*owner_).try_read(*client_stream_, message)
                          : static_cast<value_source&>(*owner_).try_read(served_call_, message);
  }

  struct read_starter {
    void operator()(stream_handle& self, client_op& op) const {
      if (!self.client_stream_) op.decode_error = status::bad_message;
      if (std::exchange(self.has_undecodable_value_, false)) return self.fabric_->fail_operation(op, op.decode_error);
      if (self.client_stream_) return static_cast<client_core&>(*self.owner_).read(*self.client_stream_, op);
      static_cast<value_source&>(*self.owner_).read(self.served_call_, op);
    }
  };

  struct write_starter {
    void operator()(const stream_handle& self, stream_write& op) {
      op.kind = kind;
      op.value = std::move(value);
      op.encode_status = encode_status;
      static_cast<client_core&>(*self.owner_).write(*self.client_stream_, op);
    }

    stream_write::opcode kind;
    encoded_bytes value{};
    status encode_status = status::ok;
  };

  // It reads the handle only on initiation, because the stream may be closed before a deferred operation starts.
  template <class Op>
  struct initiation {
    using executor_type = asio::any_io_executor;
    [[nodiscard]] executor_type get_executor() const noexcept { return self->executor_; }

    template <class Handler, class Starter>
    void operator()(Handler&& handler, Starter starter) const {
      auto start = [&](cancellable& /*owner*/, Op& op) { starter(*self, op); };
      start_stream_operation<Op>(std::forward<Handler>(handler), self->fabric_, self->executor_, self->owner_, start,
                                 !self->client_stream_);
    }

    stream_handle* self;
  };

  template <class Op, class Token, class Starter>
  auto launch(Token&& token, Starter starter) {
    if (!fabric_) throw setup_error(asio::error::bad_descriptor, "cannot use a default-constructed stream");
    return asio::async_initiate<Token, typename Op::signature>(initiation<Op>{this}, token, std::move(starter));
  }

  std::shared_ptr<fabric_core> fabric_;
  asio::any_io_executor executor_;
  // A `client_core` if `client_stream_` is set, and otherwise a `value_source`. Null once the stream is closed.
  std::shared_ptr<cancellable> owner_;
  stream_ptr client_stream_;
  call_id served_call_;
  // Set if `try_read` has taken a value that it cannot decode, which the next `async_read` reports.
  bool has_undecodable_value_ = false;
};

/// The opening of a stream, which yields the client's end of it.
template <class Stream>
struct open_op : call_op {
  using signature = void(error_code, Stream);

  void prepare(const std::shared_ptr<fabric_core>& fabric, const asio::any_io_executor& executor) {
    fabric_ = fabric;
    executor_ = executor;
  }

  std::tuple<error_code, Stream> make_arguments() {
    return {get_call_error(*this),
            access::make<Stream>(stream_handle(std::move(fabric_), std::move(executor_), std::move(stream)))};
  }

  std::shared_ptr<fabric_core> fabric_;
  asio::any_io_executor executor_;
};

}  // namespace weft::detail::calls
