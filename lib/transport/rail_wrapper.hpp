#pragma once

#include <memory>
#include <optional>

#include "memory/registrar.hpp"
#include "transport/rail.hpp"

namespace weft::detail {

/// A main rail that is layered on another. It forwards every call and event that a derived class does not override.
template <class Base>
class rail_wrapper : public Base, protected rail::observer {
 public:
  void start(rail::observer& rail_observer) override {
    outer_observer_ = &rail_observer;
    inner_->start(*this);
  }
  packet_ptr allocate(std::size_t size) override { return inner_->allocate(size); }
  void send(packet_ptr outgoing) override {
    inner_->send(std::move(outgoing));
    update_send_count();
  }
  bool defers_packets() override {
    const bool is_deferring = inner_->defers_packets();
    update_send_count();
    return is_deferring;
  }
  void configure_receives(std::size_t size, std::size_t count) override {
    inner_->configure_receives(size, count);
    update_receive_count();
  }
  void enable_overflow() override { inner_->enable_overflow(); }
  bool reserve_overflow(std::size_t size) override { return inner_->reserve_overflow(size); }
  [[nodiscard]] bool has_sends_in_flight() const noexcept override { return inner_->has_sends_in_flight(); }

  void close() noexcept override { inner_->close(); }
  [[nodiscard]] bool is_closed() const noexcept override { return inner_->is_closed(); }
  [[nodiscard]] std::optional<std::chrono::milliseconds> get_time_since_receive() const noexcept override {
    return inner_->get_time_since_receive();
  }
  [[nodiscard]] std::optional<std::chrono::milliseconds> get_idle_time() const noexcept override {
    return inner_->get_idle_time();
  }
  bool poll_disconnection() override { return inner_->poll_disconnection(); }
  bool probe_host(std::chrono::milliseconds timeout) override { return inner_->probe_host(timeout); }
  [[nodiscard]] std::optional<std::chrono::microseconds> get_min_round_trip() const noexcept override {
    return inner_->get_min_round_trip();
  }
  [[nodiscard]] traffic_stats& get_counters() noexcept override { return inner_->get_counters(); }

 protected:
  /// Takes ownership of `inner`.
  template <class... Arguments>
  explicit rail_wrapper(rail& inner, Arguments&&... base_arguments)
      : Base(std::forward<Arguments>(base_arguments)...), inner_(&inner) {
    this->capabilities_.max_sends = inner.get_capabilities().max_sends;
    this->capabilities_.initial_receives = inner.get_capabilities().initial_receives;
    update_receive_count();
  }

  void on_ready(rail& /*source*/) override {
    update_receive_count();
    update_send_count();
    outer_observer_->on_ready(*this);
  }
  void on_transferred(rail& /*source*/, transfer& /*op*/) override {}
  void on_lost(rail& /*source*/, status cause) override { outer_observer_->on_lost(*this, cause); }
  void on_closed(rail& /*source*/) override { outer_observer_->on_closed(*this); }

  void deliver_packet(packet& received, bool may_retain) {
    update_receive_count();
    outer_observer_->on_packet(*this, received, may_retain);
  }
  /// Makes `can_send` false, whatever the state of `inner_`. The caller must report `on_ready` after it has unblocked.
  void set_blocked(bool is_blocked) noexcept {
    is_blocked_ = is_blocked;
    update_send_count();
  }

  std::unique_ptr<rail> inner_;
  rail::observer* outer_observer_ = nullptr;

 private:
  void update_send_count() noexcept {
    this->sends_in_flight_ = !is_blocked_ && inner_->can_send() ? std::uint32_t{inner_->has_sends_in_flight()}
                                                                : this->capabilities_.max_sends;
  }
  void update_receive_count() noexcept { this->receives_posted_ = inner_->get_receives_posted(); }

  bool is_blocked_ = false;
};

/// A wrapper that registers no memory, and ends at the first invalid packet.
class packet_only_rail : public rail_wrapper<rail> {
 public:
  std::optional<registered_memory> register_memory(segment /*chunk*/, segment /*buffer*/,
                                                   registration_purpose /*purpose*/) final {
    return std::nullopt;
  }
  /// The key only identifies the grant to a copied access with a raw ticket.
  rma_address expose(const persistent_memory& grant) final { return {0, std::to_underlying(grant.grant)}; }
  [[nodiscard]] const connection_info& get_connection_info() const noexcept final {
    return failure_info_ ? *failure_info_ : inner_->get_connection_info();
  }

 protected:
  explicit packet_only_rail(rail& inner) : rail_wrapper(inner) {
    capabilities_ = inner.get_capabilities();
    capabilities_.opens_bulk_rail = false;
  }

  void on_ready(rail& source) override {
    if (!has_failed()) rail_wrapper::on_ready(source);
  }
  void on_lost(rail& source, status cause) override {
    if (!has_failed()) rail_wrapper::on_lost(source, cause);
  }

  [[nodiscard]] bool has_failed() const noexcept { return failure_info_ != nullptr; }
  /// Reports the loss of the rail. No further event follows but `on_closed`.
  void fail(status cause, const char* error_text) {
    ++get_counters().errors;
    failure_info_ = std::make_unique<connection_info>(inner_->get_connection_info());
    failure_info_->error_text = error_text;
    outer_observer_->on_lost(*this, cause);
  }

 private:
  std::unique_ptr<connection_info> failure_info_;
};

}  // namespace weft::detail
