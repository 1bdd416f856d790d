#pragma once

#include "channel/rails.hpp"
#include "transport/msg/background_accept.hpp"

namespace weft::detail {

/// A client's request for a rail, and the way to answer it: in private data, or inside TLS.
class rail_request {
 public:
  using accept_handler = std::function<void(msg_ep_ptr, status)>;

  [[nodiscard]] virtual const location& get_remote_address() const noexcept = 0;
  /// The traits of the rail's provider.
  [[nodiscard]] virtual const ofi::traits& get_traits() const noexcept = 0;
  [[nodiscard]] virtual rail_security get_security() const noexcept = 0;
  /// Null, or where `accept` stores the rail's overflow connection. Its handler must take that out.
  [[nodiscard]] virtual std::shared_ptr<owned<msg_rail>> get_overflow_slot() const noexcept { return nullptr; }

  virtual void reject(std::string_view reply) = 0;
  /// Either calls `on_accepted`, inline or from the event loop, or throws `failure`.
  virtual void accept(const protocol::hello& reply, accept_handler on_accepted) = 0;

 protected:
  ~rail_request() = default;
};

/// A request whose hello is its private data.
class clear_rail_request final : public rail_request {
 public:
  clear_rail_request(engine& io_engine, request& incoming) noexcept : engine_(io_engine), incoming_(incoming) {}

  [[nodiscard]] const location& get_remote_address() const noexcept override { return incoming_.remote; }
  [[nodiscard]] const ofi::traits& get_traits() const noexcept override {
    return incoming_.get_provider().get_traits();
  }
  [[nodiscard]] rail_security get_security() const noexcept override { return {}; }

  void reject(std::string_view reply) override { incoming_.reject(reply); }
  void accept(const protocol::hello& reply, accept_handler on_accepted) override {
    accept_in_background(engine_, incoming_, make_msg_rail_factory(engine_, reply), std::move(on_accepted));
  }

 private:
  engine& engine_;
  request& incoming_;
};

}  // namespace weft::detail
