#pragma once

#include <weft/detail/core/channel_core.hpp>
#include <weft/detail/core/encoded_bytes.hpp>
#include <weft/detail/node_allocator.hpp>
#include <weft/rpc/options.hpp>
#include <weft/rpc/stats.hpp>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace weft::rpc {
class call;
}  // namespace weft::rpc

namespace weft::detail::calls {

using time_point = std::chrono::steady_clock::time_point;
using duration = time_point::duration;

template <class T>
using node_vector = std::vector<T, node_allocator<T>>;

inline constexpr std::size_t max_method_name_size = 255;
inline constexpr std::size_t max_attachment_count = 1024;

/// Which sides send a stream of values. The numbers are the bits in a call frame's flags.
enum class method_kind : std::uint8_t { unary = 0, server_stream = 1, client_stream = 8, bidirectional_stream = 9 };

constexpr method_kind make_method_kind(bool has_client_stream, bool has_server_stream) noexcept {
  if (has_client_stream) return has_server_stream ? method_kind::bidirectional_stream : method_kind::client_stream;
  return has_server_stream ? method_kind::server_stream : method_kind::unary;
}
constexpr bool has_client_stream(method_kind kind) noexcept {
  return kind == method_kind::client_stream || kind == method_kind::bidirectional_stream;
}
constexpr bool has_server_stream(method_kind kind) noexcept {
  return kind == method_kind::server_stream || kind == method_kind::bidirectional_stream;
}

/// The memory of a `readable` or a `writable` in a request. On the server `data` is null.
struct attachment {
  std::byte* data = nullptr;
  std::uint64_t size = 0;
  remote_access rights = remote_access::none;
  bool is_on_device = false;  ///< If so, it has a grant whatever its size, and no frame carries its data.
};

struct received_message {
  message_bytes storage;
  std::string_view bytes;
};

// The client.

class client_call;
class client_core;

struct stream_deleter {
  void operator()(client_call* stream) const noexcept;
  std::shared_ptr<client_core> client;
};
/// The library-side state of a client's open stream.
using stream_ptr = std::unique_ptr<client_call, stream_deleter>;

/// A call, the opening of a stream, or an operation on one. A handler's read is one too.
struct client_op : operation {
  client_call* call = nullptr;          ///< Set for a call or an opening.
  client_call* write_target = nullptr;  ///< Set for a write.
  received_message reply;               ///< Holds the failure text if the result is `status::call_failure`.
  int failure_code = 0;
  status decode_error = status::bad_reply;  ///< What a `reply` that cannot be decoded is reported as.
};

/// An operation on the values that a client sends.
struct stream_write : client_op {
  /// `finish` is a `shutdown` followed by a read of the reply.
  enum class opcode : std::uint8_t { value, shutdown, finish };

  opcode kind = opcode::value;
  status encode_status = status::ok;
  encoded_bytes value;
};

struct outgoing_request {
  [[nodiscard]] bool opens_stream() const noexcept { return kind != method_kind::unary; }
  void set_error(status error, encoded_bytes text) noexcept {
    encode_status = error;
    bytes = std::move(text);
  }

  encoded_bytes bytes;  ///< The method name, any metadata and the encoded request. After `set_error`, its text.
  std::size_t name_size = 0;
  node_vector<attachment> attachments{};
  method_kind kind = method_kind::unary;
  bool has_metadata = false;
  status encode_status = status::ok;
};

/// Appends `metadata` to the bytes of `request`, or sets its error.
void append_metadata(outgoing_request& request, const std::map<std::string, std::string>& metadata);
/// These read the validated entries of a received call.
std::optional<std::string_view> find_metadata(std::string_view entries, std::string_view key) noexcept;
std::map<std::string, std::string> decode_metadata(std::string_view entries);

struct call_op : client_op {
  stream_ptr stream;  ///< The caller sets the deleter's `client`; the library sets the pointer when the stream opens.
};

/// The library-side implementation of `rpc::client`.
class client_core : public cancellable {
 public:
  /// A `timeout` of `duration::max()` means no deadline.
  virtual void start(call_op& op, outgoing_request&& request, duration timeout) = 0;
  virtual void read(client_call& stream, client_op& op) = 0;
  virtual void write(client_call& stream, stream_write& op) = 0;
  /// These return false, with no effect, unless `read` or `write` would succeed at once.
  virtual bool try_read(client_call& stream, received_message& value) = 0;
  virtual bool try_write(client_call& stream, encoded_bytes& value) = 0;
  virtual void release(client_call& stream) noexcept = 0;

  virtual void cancel_all() = 0;
  virtual void close() noexcept = 0;
  virtual connection_info get_connection_info() = 0;
  virtual traffic_stats stats() = 0;
};

inline void stream_deleter::operator()(client_call* stream) const noexcept { client->release(*stream); }

/// Throws `failure`.
std::shared_ptr<client_core> make_client_core(const std::shared_ptr<fabric_core>& fabric,
                                              std::span<const location> servers, const rpc::client_options& options);

/// Stores a failure's `text` in a process-wide cache, and returns an index that never identifies another text for the
/// same `code`. Returns 0, which identifies no text, if `code` has no unused index left.
std::uint32_t store_failure_text(int code, std::string_view text);
/// Returns the escaped text, or an empty string if the cache does not hold it.
std::string get_failure_text(int code, std::uint32_t index);

// The server.

/// Identifies a call on its connection. `serial` distinguishes it from later calls in the same `slot`.
struct call_id {
  std::uint32_t slot = 0;
  std::uint64_t serial = 0;
};

/// A put, get or stream write that a handler has started.
struct call_transfer : remote_transfer, list_hook<call_transfer> {
  call_id call;
  std::uint64_t attachment_call_serial = 0;  ///< Serial number of the call that owns the attachment.
  std::size_t attachment_index = 0;
  std::optional<std::span<const extent>> extents;
  encoded_bytes value;  ///< The encoded value of a stream write.
  status encode_status = status::ok;
  bool is_in_channel = false;
};

class call_host;
class method_core;

/// A completely received call. Valid until `call_host::reply`.
struct served_call : operation {
  call_host* host = nullptr;
  call_id id;
  std::string_view method_name;
  std::string_view metadata;  ///< The encoded entries.
  std::string_view request;
  node_vector<attachment> attachments;
  std::optional<time_point> deadline;
  bool needs_interception = false;

  // The handler's result, which the library reads only in `call_host::reply`.
  status reply_status = status::aborted;
  int reply_failure_code = 0;
  /// The reply, the failure text (`status::call_failure`) or a log message (`status::handler_failed`,
  /// `status::bad_reply`).
  encoded_bytes reply_bytes;
};

/// Runs a coroutine handler, for one call at a time. The library keeps idle workers for later calls of the same method
/// on the same fabric. It never reuses a worker whose call has been cancelled.
class handler_worker {
 public:
  virtual ~handler_worker() = default;

  /// Called under the fabric's lock. Returns false if the previous call's children may still use the worker.
  virtual bool try_reserve() noexcept = 0;
  // These are called from the event loop, without the fabric's lock.
  /// Requires a new or reserved worker. Ensures that `call` gets a reply.
  virtual void start(served_call& call) = 0;
  virtual void cancel() = 0;
};

/// The values that a connection's client streams to its handlers. Each function acquires the fabric's lock.
class value_source : public cancellable {
 public:
  virtual void read(call_id call, client_op& op) = 0;
  /// Returns false, with no effect, unless `read` would succeed at once.
  virtual bool try_read(call_id call, received_message& value) = 0;
  virtual void cancel_reads(call_id call) noexcept = 0;
};

/// The connection on which a call arrived. Each function acquires the fabric's lock.
class call_host : public cancellable {
 public:
  /// Ends the call with its `reply_status`.
  virtual void reply(served_call& call) noexcept = 0;
  virtual void open_stream(served_call& call) = 0;
  /// Transfers the ownership of a new worker, before it starts `call`.
  virtual void set_worker(served_call& call, std::shared_ptr<handler_worker> worker) = 0;
  /// Returns whether the handler of `call` must not continue until the event loop finishes `resumption`.
  virtual bool try_pause_handler(call_id call, operation& resumption) = 0;
  virtual void start(call_transfer& op) = 0;
  /// Returns false, with no effect, unless a stream write of `value` would succeed at once.
  virtual bool try_write(call_id call, encoded_bytes& value) = 0;
  virtual std::stop_token get_stop_token(call_id call) = 0;
  virtual std::string get_peer_identity() = 0;
  virtual void close_connection() = 0;

  /// Keeps the event loop running while `call` is on another executor.
  virtual void enqueue_blocking_call(served_call& call) = 0;
  /// Returns false if the handler must not start now. The library has then replied, or will invoke the method again.
  virtual bool try_begin_blocking_call(served_call& call) = 0;

  /// Runs the server's interceptors, which may throw. Returns whether to start the handler. Takes no lock.
  virtual bool intercept(served_call& call, rpc::call& view) = 0;
  /// If false, `try_pause_handler` need not be called. Takes no lock.
  [[nodiscard]] bool may_pause_handlers() const noexcept { return may_pause_handlers_.load(std::memory_order_relaxed); }

  virtual std::shared_ptr<call_host> get_shared_ptr() = 0;
  virtual std::shared_ptr<value_source> get_value_source() = 0;
  [[nodiscard]] virtual const location& remote_address() const noexcept = 0;
  [[nodiscard]] virtual const std::shared_ptr<fabric_core>& fabric() const noexcept = 0;

 protected:
  std::atomic<bool> may_pause_handlers_ = false;
};

/// A method and its handler.
class method_core {
 public:
  method_core(std::string name, method_kind kind) : name(std::move(name)), kind(kind) {}
  virtual ~method_core() = default;

  /// Called from the event loop, without the fabric's lock, unless an idle worker takes the call. Must ensure that
  /// `call` gets a reply, even if it throws.
  virtual void invoke(served_call& call) = 0;

  const std::string name;
  const method_kind kind;
};

using interceptor = std::move_only_function<void(rpc::call&)>;

/// The source of an `rpc::call_record`.
struct completed_call {
  encoded_bytes method_name;
  encoded_bytes metadata;
  const location* remote_address = nullptr;
  duration call_duration{};
  status result = status::ok;
  int failure_code = 0;
  std::uint32_t failure_text_index = 0;  ///< From `store_failure_text`.
};

struct completion_observer {
  /// Returns false, without calling the observer, if it cannot allocate the record.
  std::move_only_function<bool(const completed_call&)> notify;
  /// Runs `function` on the executor of `fabric`. Called from its event loop.
  void (*dispatch)(const fabric_core& fabric, std::move_only_function<void()> function);
};

/// The library-side implementation of `rpc::server`.
class server_core : public cancellable {
 public:
  /// Throws `failure`.
  virtual void add_method(std::unique_ptr<method_core> method) = 0;
  virtual void add_interceptor(interceptor function) = 0;
  virtual void add_observer(completion_observer observer) = 0;
  virtual void run(operation& op) = 0;
  virtual void shutdown(operation& op) = 0;
  virtual void close() noexcept = 0;

  virtual void spread_over(std::vector<std::shared_ptr<fabric_core>> fabrics) = 0;
  virtual location local_address() = 0;
  virtual rpc::server_stats stats() = 0;
};

/// Throws `failure`.
std::shared_ptr<server_core> make_server_core(const std::shared_ptr<fabric_core>& fabric, const location& bind_address,
                                              const rpc::server_options& options);

}  // namespace weft::detail::calls
