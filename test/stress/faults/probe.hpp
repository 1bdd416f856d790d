#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>

#include "stress/faults/matrix_rows.hpp"
#include "stress/faults/peer.hpp"
#include "support/loop.hpp"

namespace weft::test::faults {

/// An operation's buffer, on dedicated pages.
class guarded_memory {
 public:
  explicit guarded_memory(std::size_t size);
  guarded_memory(const guarded_memory&) = delete;
  guarded_memory& operator=(const guarded_memory&) = delete;
  ~guarded_memory();

  [[nodiscard]] std::span<std::byte> get_bytes() const { return bytes_; }
  [[nodiscard]] asio::mutable_buffer get_buffer() const { return {bytes_.data(), bytes_.size()}; }

  /// If `was_written_to`, poisons the memory so that `is_untouched` detects later writes. Otherwise any later access
  /// crashes.
  void seal(bool was_written_to);
  [[nodiscard]] bool is_untouched() const;

 private:
  std::span<std::byte> bytes_;
  bool poisoned_ = false;
};

/// Runs one matrix row: an object, its counterpart in the peer, and an operation that can be restarted.
///
/// Checks that each operation completes exactly once, not inside its initiating call, and with its buffer released.
class probe {
 public:
  struct environment {
    remote_peer& peer;
    loop& events;
    fabric owner_fabric;
    std::chrono::milliseconds peer_timeout;
  };

  /// Connects, and performs any other setup that the operation needs.
  probe(const matrix_row& row, const environment& env);
  probe(const probe&) = delete;
  probe& operator=(const probe&) = delete;

  /// Makes the peer start its operation. Idempotent.
  void trigger_peer();

  /// Starts the operation unless it is pending or has failed, and restarts it after each of `repeat_count` successes.
  void start(int repeat_count);

  /// Stops restarting, and seals the buffer as soon as it is released.
  void stop();

  /// Applies to operations that start after this call.
  void set_timeout(std::chrono::microseconds timeout) { timeout_ = timeout; }

  void cancel() { signal_.emit(asio::cancellation_type::terminal); }
  [[nodiscard]] object_adapter& get_object() const { return *object_; }
  void destroy_object() { object_.reset(); }

  /// Call after the context has been destroyed.
  void expect_abandoned();

  /// Returns once the peer's event loop has run, or the peer has exited.
  void sync_with_peer() const;
  void release_peer() { control_.reset(); }

  [[nodiscard]] bool is_pending() const { return pending_; }
  [[nodiscard]] int get_success_count() const { return success_count_; }

  /// The result of the latest operation. An initiating call that threw counts as an operation.
  [[nodiscard]] error_code get_result() const { return result_; }
  [[nodiscard]] const guarded_memory& get_memory() const { return memory_; }

  const matrix_row row;

 private:
  void connect();
  void run_to_completion(operation_type operation);
  [[nodiscard]] std::string receive_line() const;
  void launch();
  void invoke_operation(completion done);
  void on_completion(error_code ec);
  void seal();

  environment environment_;
  guarded_memory memory_;
  std::unique_ptr<control_connection> control_;
  std::string trigger_line_;
  asio::cancellation_signal signal_;
  std::optional<std::chrono::microseconds> timeout_;
  std::weak_ptr<void> handler_;
  error_code result_;
  int success_count_ = 0;
  int remaining_repeats_ = 0;
  bool starting_ = false;
  bool pending_ = false;
  bool stopped_ = false;
  std::unique_ptr<object_adapter> object_;
};

}  // namespace weft::test::faults
