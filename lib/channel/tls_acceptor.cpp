#include "channel/tls_acceptor.hpp"

#include "channel/tls_link.hpp"
#include "ofi/resources.hpp"
#include "tls/credentials.hpp"
#include "transport/handshake_scheduler.hpp"
#include "transport/msg/listener.hpp"

namespace weft::detail {
namespace {

// Below the listener's limit, so that a new client never waits for stalled ones.
constexpr std::size_t max_tls_handshakes = listener::max_backlog - 96;
// A shortage of descriptors ends handshakes only while there are more than this many.
constexpr std::size_t min_tls_handshakes = 16;
constexpr std::size_t reserved_descriptor_count = 64;
constexpr unsigned recent_tag_index_bits = 12;
// With this many first attempts that are not authenticated yet, further clients must connect again.
constexpr long max_pending_first_attempts = 40;

}  // namespace

/// A fabric's handshakes whose clients are not authenticated: those that have failed, and then the oldest.
struct tls_acceptor::eviction_queue {
  explicit eviction_queue(engine& /*owner*/) noexcept {}

  list<handshake, handshake> handshakes;
};

/// Owns itself until the link's connection has become the rail or its overflow connection, the client has closed it, or
/// `handshake_timeout` has expired. Closing it sooner could discard the last message to the client.
class tls_acceptor::handshake final : public list_hook<handshake>,
                                      private rail_request,
                                      private tls_link::owner,
                                      private msg_ep::observer,
                                      private closable {
 public:
  handshake(std::shared_ptr<tls_acceptor> parent, engine& io_engine, request_handler on_request,
            failure_handler on_failure)
      : parent_(std::move(parent)),
        engine_(io_engine.get_shared()),
        queue_(io_engine.use_service<eviction_queue>()),
        on_request_(std::move(on_request)),
        on_failure_(std::move(on_failure)),
        deadline_(io_engine, [this] {
          end(format_text("the client did not finish the TLS handshake within {} s", handshake_timeout.count()));
        }) {}

  static bool may_keep_connection(const engine& io_engine) {
    return io_engine.get_rail_provider() ||
           has_connected_provider(io_engine, io_engine.get_authentication_provider()->get_name());
  }

  /// Throws `failure`.
  void start(std::shared_ptr<handshake> self, msg_ep_ptr connection, handshake_priority priority,
             std::shared_ptr<void> first_attempt_reference) {
    engine_->register_closable(*this);
    link_ = make_owned<tls_link>(*engine_, std::move(connection), static_cast<tls_link::owner&>(*this), std::nullopt,
                                 priority);
    self_ = std::move(self);
    first_attempt_reference_ = std::move(first_attempt_reference);
    ++parent_->handshake_count_;
    queue_.handshakes.push_back(*this);
    deadline_.expire_after(handshake_timeout);
  }

  /// The source matters only if the connection gives access to registered memory. Throws `failure`.
  [[nodiscard]] bool is_token_valid(const request& incoming, const protocol::hello& token_hello) const {
    const std::string binding = engine_->get_options().tls.encrypt_data
                                    ? std::string()
                                    : make_source_binding(incoming.get_provider(), incoming.remote.host);
    return token_hello.secret == make_token_hello({}, *security_.records, tls::session::side::client, binding).secret;
  }

  /// Throws `failure`.
  void accept_rail_connection(request& incoming) {
    revoke_token();
    const auto reply = make_token_hello(parent_->acceptance_, *security_.records, tls::session::side::server);
    accept_in_background(*engine_, incoming, make_token_rail_factory(*engine_, reply),
                         [weak_self = std::weak_ptr(self_)](msg_ep_ptr connection, status cause) {
                           const auto self = weak_self.lock();
                           if (self && self->self_) self->on_rail_connected(std::move(connection), cause);
                         });
  }

  /// `error_text` is reported unless the request has been passed on, or has already failed.
  void end(const std::string& error_text) {
    if (!self_) return;
    deadline_.cancel();
    closable::unlink();
    list_hook<handshake>::unlink();
    --parent_->handshake_count_;
    link_.reset();
    rail_connection_.reset();
    security_ = {};
    engine_->destroy_unlocked(std::move(self_));
    report_failure(error_text);
  }

 private:
  void on_authenticated() override {
    first_attempt_reference_.reset();
    list_hook<handshake>::unlink();
    security_.records = link_->get_records();
    const auto token = make_token_hello({}, *security_.records, tls::session::side::client);
    token_id_ = token.channel;
    {
      const std::lock_guard lock(parent_->mutex_);
      parent_->tokens_.emplace(token.channel, token_entry{engine_, self_});
    }
    link_->send_message(
        tls_parameters{engine_->get_options().tls.encrypt_data, may_keep_connection(*engine_)}.encode() +
        describe_addresses(link_->get_connection(), tls::session::side::server));
  }

  void on_message(std::string_view message) override {
    const tls_parameters client = tls_parameters::decode(message);
    if (hello_ || (client.keeps_connection && (rail_connection_ || !may_keep_connection(*engine_))))
      protocol::throw_malformed("the client's hello is repeated, or is for a connection that cannot be the rail");
    security_.is_encrypted = client.encrypts_data || engine_->get_options().tls.encrypt_data;
    hello_ = message.substr(tls_parameters::size);
    if (client.keeps_connection || rail_connection_) dispatch_request();
  }

  // The client's hello can overtake this event.
  void on_rail_connected(msg_ep_ptr connection, status cause) {
    if (!connection) return end(describe(cause));
    if (!on_failure_) return;
    rail_connection_ = std::move(connection);
    rail_connection_->set_observer(*this);
    if (hello_) dispatch_request();
  }

  void dispatch_request() {
    link_->stop_receiving();
    revoke_token();
    const failure_handler on_failure = std::exchange(on_failure_, nullptr);
    try {
      if (needs_overflow_connection(security_, rail_connection_)) overflow_slot_ = std::make_shared<owned<msg_rail>>();
      on_request_(*this, *hello_);
    } catch (const failure& cause) {
      on_failure(cause.what());
    } catch (const std::bad_alloc&) {
      on_failure("no memory is available for the channel");
    }
  }

  void on_failure(const failure& cause) override {
    queue_.handshakes.push_front(*this);
    report_failure(cause.what());
  }

  void report_failure(const std::string& error_text) {
    revoke_token();
    if (on_failure_) std::exchange(on_failure_, nullptr)(error_text);
  }

  void revoke_token() {
    const std::lock_guard lock(parent_->mutex_);
    if (token_id_) parent_->tokens_.erase(*std::exchange(token_id_, std::nullopt));
  }

  void on_link_lost() override { end("the client disconnected during the TLS handshake"); }
  void on_disconnected(msg_ep& /*endpoint*/, status /*cause*/) override { on_link_lost(); }
  void force_close() noexcept override { end(describe(status::aborted)); }

  [[nodiscard]] const msg_ep& get_connection() const noexcept {
    return rail_connection_ ? *rail_connection_ : link_->get_connection();
  }
  [[nodiscard]] const location& get_remote_address() const noexcept override {
    return get_connection().get_connection_info().remote;
  }
  [[nodiscard]] const ofi::traits& get_traits() const noexcept override { return get_connection().get_traits(); }
  [[nodiscard]] rail_security get_security() const noexcept override { return security_; }
  [[nodiscard]] std::shared_ptr<owned<msg_rail>> get_overflow_slot() const noexcept override { return overflow_slot_; }

  void reject(std::string_view reply) override { link_->send_message(reply); }

  void accept(const protocol::hello& reply, accept_handler on_accepted) override {
    link_->send_message(adapt_hello(reply, get_traits()).encode());
    const auto overflow_slot = std::move(overflow_slot_);  // This object is destroyed without the fabric's lock.
    if (overflow_slot) {
      *overflow_slot = link_->release_connection();
    } else if (rail_connection_) {
      return on_accepted(std::move(rail_connection_), status::ok);
    }
    msg_ep_ptr accepted = rail_connection_ ? std::move(rail_connection_) : msg_ep_ptr(link_->release_connection());
    end({});
    on_accepted(std::move(accepted), status::ok);
  }

  std::shared_ptr<tls_acceptor> parent_;
  std::shared_ptr<engine> engine_;
  eviction_queue& queue_;
  request_handler on_request_;
  failure_handler on_failure_;  // Empty once the request has been passed on, or has failed.
  std::shared_ptr<handshake> self_;
  std::shared_ptr<void> first_attempt_reference_;
  owned<tls_link> link_;
  msg_ep_ptr rail_connection_;
  rail_security security_;
  std::shared_ptr<owned<msg_rail>> overflow_slot_;
  std::optional<std::uint64_t> token_id_;
  std::optional<std::string> hello_;
  timer deadline_;
};

// The files are not read for this, so after a renewal a request may have a low priority until a handshake has read
// them.
std::optional<handshake_priority> tls_acceptor::classify_request(const engine& io_engine, request& incoming) {
  const auto client = protocol::hello::decode(incoming.private_data);
  const std::uint64_t tag = client.secret;
  if (!tls::is_request_tag_valid(*io_engine.get_credentials()->get_context(), get_request_nonce(client), tag))
    return handshake_priority::low;
  {
    const std::lock_guard lock(mutex_);
    recent_tags_.resize(std::size_t{1} << recent_tag_index_bits);
    std::uint64_t& recent_tag = recent_tags_[tag >> (64 - recent_tag_index_bits)];
    if (recent_tag == tag) return handshake_priority::low;
    const bool is_first_attempt = client.host_id != second_attempt_id;
    if (!is_first_attempt || first_attempt_counter_.use_count() <= max_pending_first_attempts) {
      if (is_first_attempt) incoming.first_attempt_reference = first_attempt_counter_;
      recent_tag = tag;
      return handshake_priority::high;
    }
  }
  protocol::hello reply = acceptance_;
  reply.type = protocol::hello::hello_type::address_in_use;
  incoming.reject(reply.encode());
  return std::nullopt;
}

void tls_acceptor::start_handshake(engine& io_engine, request& incoming, request_handler on_request,
                                   failure_handler on_failure) {
  if (incoming.get_provider().get_name() != io_engine.get_authentication_provider()->get_name()) {
    throw failure(status::connection_refused,
                  "a TLS handshake cannot use provider " + incoming.get_provider().get_name());
  }
  evict_handshakes(io_engine);
  protocol::hello reply = acceptance_;
  reply.upgrade = get_credentials_kind(io_engine);
  auto on_accepted = [self = shared_from_this(), &io_engine, priority = incoming.priority,
                      first_attempt_reference = std::move(incoming.first_attempt_reference),
                      on_request = std::move(on_request),
                      on_failure = std::move(on_failure)](msg_ep_ptr connection, status cause) mutable {
    if (!connection) return on_failure(describe(cause));
    try {
      const auto started = std::make_shared<handshake>(self, io_engine, on_request, on_failure);
      started->start(started, std::move(connection), priority, std::move(first_attempt_reference));
    } catch (const std::exception& error) {
      on_failure(error.what());
    }
  };
  accept_in_background(io_engine, incoming,
                       make_tls_link_factory(io_engine, reply, handshake::may_keep_connection(io_engine)),
                       std::move(on_accepted));
}

// Ends up to two for each new one, which restores the reserve of descriptors. Queued requests hold descriptors too. If
// they could take all, each handshake would be ended a few steps after its start.
void tls_acceptor::evict_handshakes(engine& io_engine) const {
  auto& handshakes = io_engine.use_service<eviction_queue>().handshakes;
  auto& scheduler = io_engine.use_service<handshake_scheduler>();
  for (int count = 0; count < 2 && !handshakes.empty() && handshake_count_ > min_tls_handshakes; ++count) {
    if (handshake_count_ >= max_tls_handshakes) {
      handshakes.first().end(format_text("its TLS handshake was the oldest of {}", max_tls_handshakes));
    } else if (ofi::has_spare_descriptors() || !ofi::are_descriptors_exhausted(reserved_descriptor_count)) {
      return;
    } else if (scheduler.get_request_count() > handshake_count_) {
      scheduler.evict_oldest_request();
    } else {
      handshakes.first().end("its TLS handshake was the oldest, and descriptors are nearly exhausted");
    }
  }
}

std::shared_ptr<engine> tls_acceptor::find_engine(const protocol::hello& token_hello) const {
  const std::lock_guard lock(mutex_);
  const auto found = tokens_.find(token_hello.channel);
  return found == tokens_.end() ? nullptr : found->second.owner_engine.lock();
}

bool tls_acceptor::accept_token(engine& io_engine, request& incoming, const protocol::hello& token_hello) {
  std::shared_ptr<handshake> owner;
  {
    const std::lock_guard lock(mutex_);
    const auto found = tokens_.find(token_hello.channel);
    if (found == tokens_.end()) return false;
    owner = found->second.owner.lock();
  }
  if (!owner->is_token_valid(incoming, token_hello)) return false;
  if (!has_connected_provider(io_engine, incoming.get_provider().get_name()))
    throw failure(status::connection_refused, "a rail cannot use provider " + incoming.get_provider().get_name());
  owner->accept_rail_connection(incoming);
  return true;
}

}  // namespace weft::detail
