#include "pubsub/mapped_leases.hpp"

#include <sys/socket.h>

#include <algorithm>

#include "base/memory_file.hpp"
#include "transport/shm/descriptor_passing.hpp"

namespace weft::detail::pubsub {

lease_socket::lease_socket(engine& owner_engine, descriptor socket, location peer_address)
    : engine_(owner_engine.get_shared()),
      socket_(std::move(socket)),
      peer_address_(std::move(peer_address)),
      pools_(owner_engine, socket_, peer_address_) {}

void lease_socket::start_watching() {
  engine_->use_service<shm::poller>().watch(socket_, *this);
  is_watching_ = true;
}

void lease_socket::stop_watching() noexcept {
  pools_.cancel_retries();
  if (!std::exchange(is_watching_, false)) return;
  shm::poller& sockets = engine_->use_service<shm::poller>();
  stamp_.is_inherited() ? sockets.remove_observer(socket_) : sockets.unwatch(socket_);
}

// A message of one byte is a command of the pool exchange, and an `id_range` is a release.
void lease_socket::on_readable() {
  if (stamp_.is_inherited()) return stop_watching();
  std::array<std::byte, sizeof(id_range)> message{};
  descriptor file;
  const ssize_t size = shm::receive_with_descriptor(socket_, message, file);
  if (size < 0 && is_transient_socket_error(errno)) return;
  bool is_disconnected = size <= 0;
  if (size == std::ssize(message)) {
    on_release(std::bit_cast<id_range>(message));
  } else if (size > 0) {
    try {
      pools_.on_received(std::span(message).first(1), std::move(file));
    } catch (const std::exception& cause) {
      is_disconnected = !try_recover(message.front());
      log_first_error(cause);
    }
  }
  on_socket_event(is_disconnected);
}

// End of file releases every lease, so the socket is shut down only if none can have been claimed.
bool lease_socket::try_recover(std::byte failed_command) noexcept {
  using exchange = shm::pool_exchange;
  if (!counter_page_) {
    ::shutdown(socket_.get(), SHUT_RDWR);
    return false;
  }
  const std::size_t slot = std::to_integer<std::size_t>(failed_command) % exchange::slot_count;
  if (failed_command == exchange::encode_command(exchange::command::offer, slot))
    pools_.send_command(exchange::command::decline, slot);
  return true;
}

void lease_socket::log_first_error(const std::exception& cause) noexcept {
  if (std::exchange(has_logged_error_, true)) return;
  try {
    engine_->log(log_level::warning,
                 format_text("leases cannot be shared with {}: {}", peer_address_.to_string(), cause.what()));
  } catch (const std::bad_alloc&) {
    // `cause` may be an allocation failure too.
  }
}

std::shared_ptr<lease_exporter> lease_exporter::create(engine& owner_engine, shm::pool_exchange& rail_pools,
                                                       const location& peer_address, std::function<void()> on_ready) {
  std::array<int, 2> sockets{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets.data()) != 0)
    throw make_system_failure("cannot create a socket pair");
  descriptor local_socket(sockets[0]);
  const descriptor remote_socket(sockets[1]);
  const descriptor counter_file = create_memory_file("weft-lease-claims", sizeof(std::uint64_t));
  seal_memory_file(counter_file);

  auto exporter = std::make_shared<lease_exporter>(owner_engine, std::move(local_socket), peer_address);
  exporter->counter_page_.emplace(counter_file, sizeof(std::uint64_t));
  exporter->on_ready_ = std::move(on_ready);
  exporter->pools_.send_attachment(counter_file);
  rail_pools.send_attachment(remote_socket);
  owner_engine.register_closable(*exporter);
  exporter->start_watching();
  exporter->self_reference_ = exporter;
  return exporter;
}

pool_lookup lease_exporter::export_lease(const shared_bytes& block, const_segment bytes) {
  const bool can_export = is_watching() && !is_subscriber_closed_ && !pools_.has_unsent_commands();
  const pool_lookup lookup = can_export ? pools_.export_range(bytes) : pool_lookup();
  if (lookup.reference) held_blocks_.emplace_hint(held_blocks_.end(), ++last_id_, block);
  return lookup;
}

// The block may have been returned already, because the socket can overtake the channel.
void lease_exporter::release(std::uint64_t id) {
  if (id == 0 || id > last_id_) throw_malformed("released lease {} is outside the range from 1 to {}", id, last_id_);
  held_blocks_.erase(id);
}

void lease_exporter::on_release(id_range ids) noexcept {
  is_subscriber_closed_ |= ids.last == UINT64_MAX;
  if (ids.first <= ids.last)
    held_blocks_.erase(held_blocks_.lower_bound(ids.first), held_blocks_.upper_bound(ids.last));
}

void lease_exporter::detach(bool revokes_unclaimed) noexcept {
  on_ready_ = nullptr;
  if (revokes_unclaimed && !stamp_.is_inherited()) {
    const std::uint64_t claimed_count = get_claim_counter().fetch_or(revoked_bit);
    held_blocks_.erase(held_blocks_.upper_bound(claimed_count), held_blocks_.end());
  }
  on_socket_event(false);
}

void lease_exporter::on_socket_event(bool is_disconnected) noexcept {
  if (on_ready_) on_ready_();
  if (is_disconnected || (!on_ready_ && held_blocks_.empty())) force_close();
}

void lease_exporter::force_close() noexcept {
  stop_watching();
  closable::unlink();
  pools_.clear();
  socket_ = {};
  held_blocks_.clear();
  if (self_reference_) engine_->destroy_unlocked(std::move(self_reference_));
}

class lease_importer::lease_owner {
 public:
  lease_owner(std::shared_ptr<lease_importer> importer, std::uint64_t id, std::shared_ptr<const void> mapping)
      : importer_(std::move(importer)),
        held_(importer_->held_ids_.insert(importer_->held_ids_.end(), id)),
        mapping_(std::move(mapping)) {
    importer_->last_taken_id_ = id;
  }
  lease_owner(const lease_owner&) = delete;
  lease_owner& operator=(const lease_owner&) = delete;
  ~lease_owner() { importer_->release(held_); }

 private:
  std::shared_ptr<lease_importer> importer_;
  id_list::iterator held_;
  std::shared_ptr<const void> mapping_;
};

lease_importer::lease_importer(engine& owner_engine, descriptor socket, const location& peer_address,
                               std::function<void(std::uint64_t id)> send_release)
    : lease_socket(owner_engine, std::move(socket), peer_address),
      send_release_(std::move(send_release)),
      retry_timer_(owner_engine, [this] { send_pending_releases(); }) {
  pools_.set_attachment_handler([this](descriptor file) { map_counter(file); });
  start_watching();
}

void lease_importer::map_counter(const descriptor& file) {
  const auto file_status = query_sealed_file(file);
  if (counter_page_ || !file_status || file_status->size < sizeof(std::uint64_t))
    throw failure(status::malformed_frame, "the claim counter is repeated or invalid, or no file descriptor is free");
  counter_page_.emplace(file, sizeof(std::uint64_t));
}

std::shared_ptr<lease_source> lease_importer::make_source() {
  return {this, [self = shared_from_this()](lease_source* /*source*/) noexcept {
            self->last_taken_id_ = UINT64_MAX;
            self->send_release_range(self->held_ids_.end());
          }};
}

// The publisher may not have read the channel to its end, so every earlier release is repeated on the socket.
void lease_importer::detach() noexcept {
  stop_watching();
  pools_.clear();
  send_release_ = nullptr;
  send_pending_releases();
}

// The pools stay mapped, because frames that reference them may be unread.
void lease_importer::on_socket_event(bool is_disconnected) noexcept {
  if (is_disconnected) stop_watching();
}

lease_source::mapped_pool lease_importer::find_pool(std::uint64_t slot) noexcept {
  const auto mapping = counter_page_ ? pools_.share_peer_pool(slot) : nullptr;
  return {mapping, mapping ? mapping->get_bytes() : const_segment()};
}

std::optional<std::uint64_t> lease_importer::claim_lease() noexcept {
  const std::uint64_t previous = stamp_.is_inherited() ? revoked_bit : get_claim_counter().fetch_add(1);
  return previous >= revoked_bit ? std::nullopt : std::optional(previous + 1);
}

std::shared_ptr<const void> lease_importer::make_lease_owner(std::uint64_t id,
                                                             const std::shared_ptr<const void>& mapping) {
  return std::allocate_shared<lease_owner>(node_allocator<lease_owner>(), shared_from_this(), id, mapping);
}

void lease_importer::release(id_list::iterator held) noexcept {
  if (stamp_.is_inherited()) return;
  const engine::guard lock(*engine_);
  if (send_release_) send_release_(*held);
  send_release_range(held_ids_.erase(held));
}

bool lease_importer::send_release_range(id_list::iterator next_held) noexcept {
  if (send_release_ || stamp_.is_inherited()) return false;
  if (held_ids_.empty() && last_taken_id_ == UINT64_MAX) {
    // The destructor follows, possibly without the lock, and its end of file releases every lease.
    retry_timer_.cancel();
    return false;
  }
  const id_range ids{next_held == held_ids_.begin() ? 1 : *std::prev(next_held) + 1,
                     next_held == held_ids_.end() ? last_taken_id_ : *next_held - 1};
  if (ids.first > ids.last || ::send(socket_.get(), &ids, sizeof ids, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0) return true;
  if (is_transient_socket_error(errno) && !retry_timer_.is_set()) retry_timer_.expire_after(socket_retry_interval);
  first_pending_id_ = std::min(first_pending_id_, ids.first);
  return false;
}

void lease_importer::send_pending_releases() noexcept {
  auto next_held = std::ranges::upper_bound(held_ids_, std::exchange(first_pending_id_, UINT64_MAX));
  while (send_release_range(next_held) && next_held != held_ids_.end()) ++next_held;
}

}  // namespace weft::detail::pubsub
