#include "channel/rdm_upgrade.hpp"

#include "transport/silent_client_monitor.hpp"

namespace weft::detail {
namespace {

/// Owns itself until the handshake has ended.
class rdm_server_handshake final : private closable {
 public:
  rdm_server_handshake(engine& io_engine, protocol::rail_id id, rail_callback on_complete)
      : engine_(io_engine.get_shared()), id_(id), on_complete_(std::move(on_complete)), deadline_(io_engine, [this] {
          fail(format_text("the client did not connect over provider {} in time ({} s)",
                           engine_->get_rail_provider()->get_name(), handshake_timeout / std::chrono::seconds(1)));
        }) {}

  /// Throws `failure`.
  void start(std::shared_ptr<rdm_server_handshake> self, msg_ep_ptr bootstrap_connection) {
    engine_->register_closable(*this);
    rail_ = make_owned<rdm::rdm_rail>(*engine_, std::move(bootstrap_connection), rdm::rdm_rail::side::server,
                                      get_path_index(id_),
                                      [this](const failure* error) { error ? fail(error->what()) : succeed(); });
    deadline_.expire_after(handshake_timeout);
    self_ = std::move(self);
  }

 private:
  void force_close() noexcept override { fail(describe(status::aborted)); }

  void succeed() { finish(as_rail(id_, std::move(rail_)), {}); }
  void fail(const std::string& error_text) { finish(std::nullopt, error_text); }

  void finish(std::optional<connected_rail> new_rail, const std::string& error_text) {
    deadline_.cancel();
    closable::unlink();
    engine_->destroy_unlocked(std::move(self_));
    rail_.reset();
    on_complete_(std::move(new_rail), error_text);
  }

  std::shared_ptr<engine> engine_;
  std::shared_ptr<rdm_server_handshake> self_;
  protocol::rail_id id_;
  rail_callback on_complete_;
  owned<rdm::rdm_rail> rail_;
  timer deadline_;
};

}  // namespace

void add_rdm_requirement(const engine& io_engine, protocol::hello& local_hello) {
  if (!io_engine.get_rail_provider()) return;
  local_hello.upgrade = protocol::hello::transport_upgrade::rdm;
  local_hello.rdm_provider = io_engine.get_rail_provider()->get_name();
}

connected_rail as_rail(protocol::rail_id id, owned<rdm::rdm_rail> opened) noexcept {
  rdm::rdm_rail* const link = opened.release();
  return {.id = id, .transport = {link, rail_deleter{&link->get_engine()}}, .rdm_link = link};
}

void accept_rdm_rail(protocol::rail_id id, msg_ep_ptr bootstrap_connection, const rail_callback& on_complete) {
  try {
    const auto handshake = std::make_shared<rdm_server_handshake>(bootstrap_connection->get_engine(), id, on_complete);
    handshake->start(handshake, std::move(bootstrap_connection));
  } catch (const failure& cause) {
    on_complete(std::nullopt, cause.what());
  }
}

}  // namespace weft::detail
