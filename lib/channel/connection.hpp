#pragma once

#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "channel/bulk_acceptor.hpp"
#include "channel/bulk_dialer.hpp"
#include "channel/protocol/session.hpp"
#include "channel/rail_dialer.hpp"
#include "memory/grant.hpp"

namespace weft::detail {

namespace device {
class device_link;
}

/// Binds a session and its rails to the engine and the grant table. It owns itself until the session has ended, so it
/// can linger after its channel is destroyed. All members require the fabric's lock.
class connection : public std::enable_shared_from_this<connection>,
                   private protocol::session_host,
                   private grant_user,
                   private closable {
 public:
  /// `options.linger`, clamped so that adding it to a time point cannot overflow.
  static protocol::duration get_linger(const channel_options& options) noexcept;

  connection(engine& io_engine, const protocol::negotiated_parameters& parameters);
  ~connection() override;

  /// Adds a rail, replacing any older rail on its path. Throws `failure` if the engine has stopped.
  void attach(connected_rail new_rail);
  /// Like `attach`, for a client's first rail and the hellos of its handshake.
  void attach_as_client(connected_rail new_rail, const protocol::hello& request, const protocol::hello& reply);
  /// Client only: takes ownership of the dialer that opens further rails and reopens lost ones.
  void adopt_dialer(owned<rail_dialer> dialer) noexcept;

  /// Server only: `admit` makes the listener accept this channel's bulk rails, and returns whether the listener is
  /// still open. It keeps the listener's slot for the channel alive until the session ends. Without a listener,
  /// a `bulk_acceptor` uses `acceptance`.
  void set_bulk_admission(std::function<bool()> admit, protocol::hello acceptance) noexcept {
    admit_bulk_rails_ = std::move(admit);
    bulk_hello_ = std::move(acceptance);
  }

  /// Server only: returns the secret for the acceptance of a bulk rail, or nullopt if that of `request` is wrong. With
  /// credentials, a secret is valid only once, and only from the host for which it was derived. Throws `failure`.
  std::optional<std::uint64_t> authorize_bulk_rail(const protocol::hello& request, const location& client);

  [[nodiscard]] protocol::session& get_session() noexcept { return session_; }

  /// Throws `failure`.
  std::shared_ptr<grant_record> expose(segment memory, remote_access rights) { return expose(memory, rights, true); }
  /// Completes `op` with `error` without passing it to the session.
  void reject_operation(operation& op, status error, std::string text);
  /// Fails a shared-memory session that this process has inherited through `fork`.
  void fail_if_inherited();

  /// The first rail's info, with the channel's limits.
  [[nodiscard]] const connection_info& get_info() const noexcept { return info_; }
  [[nodiscard]] traffic_stats get_stats() const;
  [[nodiscard]] std::vector<rail_stats> get_rail_stats() const;

 protected:
  bool is_truncated(std::span<const segment> buffers, position start, std::size_t size) final;
  /// Like `expose`, for a grant whose ticket stays inside the library. Throws `failure`.
  std::shared_ptr<grant_record> expose_to_peer(segment memory, remote_access rights) {
    return expose(memory, rights, false);
  }
  /// For memory that cannot be registered. The grant has no key, so the peer must access it by copying.
  std::shared_ptr<grant_record> expose_unregistered(segment memory, remote_access rights);

  /// Called when the session has its first rail.
  virtual void on_established() {}
  void on_ended(status cause, const std::string& text) override;

 private:
  struct path {
    protocol::rail_id latest_main = protocol::rail_id::none;
    protocol::rail_id latest_bulk = protocol::rail_id::none;
    protocol::rail_id latest_authorized_bulk = protocol::rail_id::none;
    rail_stats stats;  // Its `traffic` covers only the rails that have closed.
  };

  [[nodiscard]] std::vector<connected_rail>::const_iterator find_rail(protocol::rail_id id) const noexcept {
    return std::ranges::find(rails_, id, &connected_rail::id);
  }
  void warn_if_subnet_shared(const connection_info& added);
  void multiplex_rail(connected_rail& new_rail);
  [[nodiscard]] bulk_secrets get_bulk_secrets(const connected_rail& main_rail, protocol::rail_id id,
                                              const location& client) const;
  void attach_bulk(connected_rail new_rail);
  std::optional<bool> open_linked_bulk(protocol::rail_id main_rail);
  void attach_linked_bulk(std::size_t path_index, rail_number number, std::unique_ptr<rail> new_rail);

  void log_rail(log_level level, const path& rail_path, const std::string& event);

  protocol::time_point now() override { return clock::now(); }
  void set_session_timer(protocol::time_point expiry_time) override;
  void complete(operation& op, status result) override { engine_->complete_unlinked(op, result); }
  void set_work_pending(bool is_pending) override { is_pending ? engine_->work_started() : engine_->work_finished(); }
  void set_error_text(const std::string& text) override { info_.error_text = text; }
  void on_rail_closed(protocol::rail_id id, status cause) override;
  std::optional<std::uint16_t> admit_bulk_rail(protocol::rail_id main_rail) override;
  bool dial_bulk_rail(protocol::rail_id main_rail, std::uint16_t port) override;
  bool check_destination(std::span<const segment> buffers, std::size_t size) override;
  void on_bulk_unavailable(const std::string& reason) override;
  bool has_memory_fault(std::span<const segment> buffers, bool is_write) override;
  bool may_map_file(std::span<const segment> buffers) override { return addresses_.may_map_file(buffers); }
  bool report_fault(const std::optional<address_space::fault>& fault);
  std::optional<grant_view> find_grant(grant_id id) override;
  std::optional<grant_view> find_raw_grant(rma_address start, std::size_t size, remote_access required) override;
  std::optional<rma_address> open_grant(grant_id grant, protocol::rail_id id) override;
  void on_revoked(grant_id id) override;
  std::size_t request_notification_space(grant_id id, std::size_t credit) override;
  void push_notification(grant_id id, std::uint64_t value) override { grants_.at(id)->push_notification(value); }
  void on_port(std::string_view address) override;
  protocol::device_transport* get_device_transport() override;

  void begin_revoke(grant_record& grant) override { session_.revoke(grant.get_id()); }
  void force_revoke(grant_record& grant) noexcept override;
  void on_notification_space(grant_record& grant) override { session_.on_notification_space(grant.get_id()); }
  void force_close() noexcept override;
  void track_grant(grant_record& grant);
  std::shared_ptr<grant_record> expose(segment memory, remote_access rights, bool is_public);

  std::shared_ptr<engine> engine_;
  address_space& addresses_;
  std::shared_ptr<connection> self_;
  protocol::session session_;
  std::vector<connected_rail> rails_;
  std::vector<path> paths_;
  shm::shm_rail* shm_link_ = nullptr;  // The only main rail, if the channel is on shared memory.
  owned<rail_dialer> dialer_;
  protocol::hello bulk_hello_;
  owned<bulk_dialer> bulk_dialer_;      // Created on first use.
  owned<bulk_acceptor> bulk_acceptor_;  // Likewise.
  std::uint32_t linked_bulk_serial_ = 0;
  std::function<bool()> admit_bulk_rails_;
  std::unordered_map<grant_id, grant_record*> grants_;
  grant_id cached_raw_grant_ = grant_id::none;
  connection_info info_;
  std::uint64_t rejection_count_ = 0;
  timer timer_;
  std::unique_ptr<device::device_link> device_link_;  // Created on first use.
};

/// Returns the core of a connected `channel` or `stream`.
std::shared_ptr<channel_core> make_accepted_channel(engine& io_engine, framing kind, const channel_options& options,
                                                    std::shared_ptr<connection> accepted);

}  // namespace weft::detail
