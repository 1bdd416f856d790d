#pragma once

#include "rpc/channel_link.hpp"
#include "rpc/client_values.hpp"
#include "rpc/protocol/server_session.hpp"
#include "rpc/server_state.hpp"

namespace weft::detail::calls {

/// A server's connection: connects its session to the channel, the engine and the handlers. It keeps itself alive until
/// the channel, all its handlers and their completion observers have ended.
class server_link final : public channel_link,
                          public call_host,
                          public list_hook<server_link>,
                          private server_session::host {
 public:
  server_link(engine& owner_engine, const protocol::negotiated_parameters& parameters,
              std::shared_ptr<server_state> server);

  /// Requires the fabric's lock.
  void apply_server_phase();
  [[nodiscard]] bool is_open() const noexcept { return call_session_.is_open(); }

  void reply(served_call& served) noexcept override;
  void open_stream(served_call& call) override;
  void set_worker(served_call& served, std::shared_ptr<handler_worker> worker) override;
  bool try_pause_handler(call_id call, operation& resumption) override;
  void start(call_transfer& op) override;
  bool try_write(call_id call, encoded_bytes& value) override;
  std::stop_token get_stop_token(call_id call) override;
  std::string get_peer_identity() override;
  void close_connection() override;
  void enqueue_blocking_call(served_call& call) override;
  bool try_begin_blocking_call(served_call& served) override;
  bool intercept(served_call& call, rpc::call& view) override;
  using channel_link::cancel;
  void cancel(operation_id id, cancel_mode mode) override;
  std::shared_ptr<call_host> get_shared_ptr() override { return {shared_from_this(), this}; }
  std::shared_ptr<value_source> get_value_source() override { return {shared_from_this(), &values_}; }
  [[nodiscard]] const location& remote_address() const noexcept override { return remote_; }
  [[nodiscard]] const std::shared_ptr<fabric_core>& fabric() const noexcept override { return fabric_; }

  // For the parts of a connection that are in other files. All but the first two require the fabric's lock.
  [[nodiscard]] engine& get_engine() const noexcept { return owner_engine_; }
  [[nodiscard]] server_state& get_server() const noexcept { return *server_; }
  [[nodiscard]] server_call* find_call(call_id call) const noexcept { return call_session_.find_call(call); }
  void on_progress() override;
  void on_call_reported();

 private:
  void access(remote_transfer& op) override;
  void on_established() override;
  void on_frames_begin() noexcept override { batch_time_ = never; }
  void on_frame(message_bytes&& frame) override { call_session_.on_frame(std::move(frame)); }
  void on_transferred(remote_transfer& op) override;
  void on_lost(status /*cause*/, const std::string& /*reason*/) override { call_session_.end(); }

  time_point now() override { return clock::now(); }
  time_point get_batch_time() override { return batch_time_ != never ? batch_time_ : batch_time_ = clock::now(); }
  void finish_operation(operation& op, status result) override { owner_engine_.complete(op, result); }
  void arm_call_timer(time_point expiry) override { timer_.expire_at(expiry); }
  method_record* find_method(std::string_view name) override;
  void on_call_ended(std::unique_ptr<server_call>& call) noexcept override;
  bool try_admit_call(std::size_t connection_call_count) override {
    return server_->try_admit_call(shard_, connection_call_count);
  }
  void release_call() noexcept override { server_->release_call(shard_); }
  void add_server_backlog(std::size_t delta) noexcept override {
    server_->backlog_bytes.fetch_add(delta, std::memory_order_relaxed);
  }
  [[nodiscard]] std::size_t get_server_backlog() const noexcept override {
    return server_->backlog_bytes.load(std::memory_order_relaxed);
  }
  void dispatch(server_call& call) override;
  void resume_handler(operation& resumption) override;
  void cancel_handler(server_call& call) override;

  handler_worker* assign_idle_worker(server_call& call);
  void release_worker(server_call& call);
  [[gnu::cold]] void record_failure(server_call& call) noexcept;
  [[gnu::noinline]] void check_for_stall();
  void check_access_progress();
  [[gnu::noinline]] void release_if_ended();
  static void run_handler(operation& op, operation::completion_action action);

  const std::shared_ptr<fabric_core> fabric_;
  const std::shared_ptr<server_state> server_;
  server_shard& shard_;
  location remote_;
  server_session call_session_;
  client_values values_{*this};
  std::size_t pending_report_count_ = 0;
  std::atomic<bool> is_closed_by_handler_ = false;
  method_record* cached_method_ = nullptr;
  timer timer_;
  timer stall_timer_{owner_engine_, [this] { check_for_stall(); }};  // Set while it is not writable.
  unsigned stall_count_ = 0;  // The number of consecutive checks that have found no progress.
  timer access_timer_{owner_engine_, [this] { check_access_progress(); }};  // Set while `pending_access_count_` > 0.
  std::size_t pending_access_count_ = 0;                                    // The puts and gets in the channel.
  std::uint64_t accessed_bytes_ = 0;                                        // As of the previous check.
  unsigned access_stall_count_ = 0;
  time_point batch_time_ = never;
  bool is_serving_ = false;  // Whether it counts in `server_state::serving_link_count`.
  std::shared_ptr<connection> idle_self_reference_;
};

}  // namespace weft::detail::calls
