#pragma once

#include "engine/traffic_meter.hpp"
#include "memory/grant.hpp"
#include "transport/copy_access.hpp"

namespace weft::detail {

/// The base of a link's main rail, which carries the `copy_access` messages of its bulk rails. It exposes the fabric's
/// grants, and the large messages that are being sent. Addresses are virtual.
class copying_link : public rail, protected copy_access::owner {
 public:
  void set_bulk_handler(bulk_handler handler) noexcept { on_bulk_ = std::move(handler); }

  /// Refuses every request of the peer from now on. Requests are outside the packets, and so not encrypted.
  void refuse_accesses() noexcept { serves_accesses_ = false; }

  void configure_receives(std::size_t /*size*/, std::size_t /*count*/) override {}
  std::optional<registered_memory> register_memory(segment required, segment buffer,
                                                   registration_purpose purpose) final;
  rma_address expose(const persistent_memory& grant) final;
  [[nodiscard]] const connection_info& get_connection_info() const noexcept final { return info_; }
  [[nodiscard]] traffic_stats& get_counters() noexcept override { return meter_; }

 protected:
  class copying_rail;

  copying_link(engine& io_engine, connection_info info)
      : engine_(io_engine),
        info_(std::move(info)),
        grants_(io_engine.use_service<grant_table>()),
        addresses_(io_engine.use_service<memory_table>().get_address_space()) {
    capabilities_.copies_accesses = true;
  }

  engine& engine_;
  rail::observer* observer_ = nullptr;
  connection_info info_;
  traffic_meter meter_;
  bulk_handler on_bulk_;
  copying_rail* copying_bulk_ = nullptr;  // The open bulk rail, if it is of this kind.

 private:
  struct exposed_message : list_hook<exposed_message> {
    explicit exposed_message(segment bytes) noexcept : bytes(bytes) {}
    segment bytes;
  };

  virtual void queue_access(rail_number number, rma_transfer& op) = 0;
  virtual void on_bulk_closed(const copying_rail& bulk) noexcept = 0;

  [[nodiscard]] bool is_rail_open(rail_number number) const noexcept final;
  std::optional<grant_view> find_region(rail_number number, rma_address first, std::size_t size,
                                        remote_access required) final;
  bool is_truncated(std::span<const segment> buffers, position start, std::size_t size) final {
    return addresses_.find_truncation(buffers, start, size).has_value();
  }
  void on_access_complete(rail_number number, transfer& op) final;

  const grant_table& grants_;
  const address_space& addresses_;
  list<exposed_message, exposed_message> messages_;
  bool serves_accesses_ = true;
};

/// A bulk rail that is only a number, which each access carries over the link. Opening or closing one needs no
/// descriptor and no action by the peer.
class copying_link::copying_rail final : public access_only_rail {
 public:
  copying_rail(copying_link& link, rail_number number) noexcept : link_(link), number_(number) {
    capabilities_.copies_accesses = true;
  }
  ~copying_rail() override { close(); }

  [[nodiscard]] rail_number get_number() const noexcept { return number_; }

  void report_loss(status cause) { observer_->on_lost(*this, cause); }

  void start_access(rma_transfer& op) override { link_.queue_access(number_, op); }
  std::optional<registered_memory> register_memory(segment chunk, segment buffer,
                                                   registration_purpose purpose) override {
    return link_.register_memory(chunk, buffer, purpose);
  }
  rma_address expose(const persistent_memory& grant) override { return link_.expose(grant); }

  void close() noexcept override {
    if (!std::exchange(is_closed_, true)) link_.on_bulk_closed(*this);
  }
  [[nodiscard]] bool is_closed() const noexcept override { return is_closed_; }
  [[nodiscard]] const connection_info& get_connection_info() const noexcept override {
    return link_.get_connection_info();
  }
  /// Always zero, since the link counts the traffic of all its rails.
  [[nodiscard]] traffic_stats& get_counters() noexcept override { return counters_; }

 private:
  copying_link& link_;  // The link closes this rail before it is destroyed itself.
  rail_number number_;
  traffic_stats counters_;
  bool is_closed_ = false;
};

}  // namespace weft::detail
