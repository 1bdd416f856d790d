#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "engine/engine.hpp"
#include "engine/event_queue.hpp"
#include "transport/msg/request.hpp"
#include "transport/silent_client_monitor.hpp"

namespace weft::detail {

/// Whether the fabric's connections may use provider `name`. Throws `failure`.
inline bool has_connected_provider(const engine& io_engine, const std::string& name) {
  return std::ranges::contains(io_engine.get_connected_providers(), name, &ofi::provider::get_name);
}

/// One provider's listening endpoint. It has a dedicated EQ, which closes with it: on tcp, reading the EQ of a closed
/// listener is a use after free.
class passive_endpoint final : private event_sink {
 public:
  /// An owner must not destroy the endpoint inside these callbacks.
  class owner {
   public:
    virtual void on_request(std::shared_ptr<request> incoming) = 0;
    virtual void on_request_failed(status cause) = 0;
    virtual void on_silent_clients(std::size_t count, const std::string& text) = 0;
    virtual void on_lost(passive_endpoint& lost) = 0;

   protected:
    ~owner() = default;
  };

  /// Opens an endpoint on each provider that has `local_address`, and on the authentication provider, all on the same
  /// port. Throws `failure`.
  static std::vector<std::unique_ptr<passive_endpoint>> open_all(engine& parent_engine,
                                                                 const ofi::socket_address& local_address,
                                                                 owner& listener);

  passive_endpoint(engine& parent_engine, std::shared_ptr<const ofi::provider> provider,
                   const ofi::socket_address& local_address, owner& listener);
  ~passive_endpoint();

  [[nodiscard]] const ofi::socket_address& get_address() const noexcept { return address_; }
  [[nodiscard]] const std::string& get_provider_name() const noexcept { return registry_->provider->get_name(); }

 private:
  void on_event(connection_event& event) override;
  void start_port_rescan(engine& parent_engine);

  owner* owner_;
  ofi::socket_address address_;
  std::shared_ptr<request_registry> registry_;
  ofi::info entry_;
  ofi::handle<fid_fabric> fabric_;
  event_queue events_;
  ofi::handle<fid_pep> handle_;
  std::optional<silent_client_monitor> silent_client_monitor_;
  std::shared_ptr<timer> rescan_timer_;  // Shared, so that a running lookup can detect its destruction.
};

}  // namespace weft::detail
