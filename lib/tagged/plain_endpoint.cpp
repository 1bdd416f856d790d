// An endpoint without introductions: each operation is the libfabric call of the same name.

#include <unordered_map>

#include <rdma/fi_tagged.h>
#include "base/format.hpp"
#include "base/text.hpp"
#include "diagnosis/warnings.hpp"
#include "ofi/quirks/claim.hpp"
#include "tagged/plain_peer.hpp"

namespace weft::detail::tagged {
namespace {

using namespace std::chrono_literals;

constexpr clock::duration initial_retry_delay = 100us;
constexpr clock::duration max_lookup_delay = 20ms;
constexpr clock::duration region_mutex_timeout = 1s;

class plain_endpoint final : public endpoint, private rdm::rdm_ep::owner, private completion_handler {
 public:
  plain_endpoint(std::shared_ptr<engine> io_engine, const rdm_options& options)
      : endpoint(std::move(io_engine), options),
        retry_(*engine_, [this] { process_queues(); }),
        withdrawal_(*engine_, [this] {
          if (const transfer* blocking = try_to_withdraw()) close_to_cancel(blocking->id);
        }) {}

  void open(const std::optional<location>& address) {
    auto candidate = ofi::select_rdm_candidate(engine_->get_options(), address, engine_->get_allowed_ports());
    const std::string fallback_reason = candidate.fallback_reason;
    const engine::guard lock(*engine_);
    engine_->register_closable(*this);
    try {
      ep_ = std::make_unique<rdm::rdm_ep>(*engine_, static_cast<owner&>(*this), std::move(candidate),
                                          rdm::rdm_ep::usage::plain);
      is_open_ = true;
      meter_ = &ep_->get_counters();
      describe_endpoint();
    } catch (...) {
      closable::unlink();
      force_close();
      throw;
    }
    if (const auto warning = address ? ofi::explain_loopback_name(*address, info_.local) : std::nullopt)
      engine_->log(log_level::warning, *warning);
    if (fallback_reason.empty()) return;
    ++meter_->fallbacks;
    engine_->log(log_level::warning, format_text("the endpoint at {} uses provider {}, as its peers must: {}",
                                                 info_.local.to_string(), info_.provider, fallback_reason));
  }

  void await_event(event_operation& op) override { engine_->fail_operation(op, status::not_supported); }

  void cancel(operation_id id, cancel_mode mode) override {
    const engine::guard lock(*engine_);
    if (id == operation_id::none) cancel_staged_sends();
    if (operation* op = engine_->find(id); op && try_cancel_staged(static_cast<transfer&>(*op))) return;
    if (!is_open_ || try_cancel(id, mode)) return;
    // The transfer may have completed without a poll, and then the endpoint need not close.
    ep_->try_run_exclusive([&] { ep_->get_completion_queue().drain(); });
    if (!try_cancel(id, mode)) close_to_cancel(id);
  }
  void cancel_all() override { cancel(operation_id::none, cancel_mode::terminal); }

  traffic_stats stats() override {
    const engine::guard lock(*engine_);
    return *meter_;
  }

  fid_ep* native_handle() override {
    const engine::guard lock(*engine_);
    return ep_ ? &ep_->native_handle() : nullptr;
  }

 private:
  /// What the next completion of a receive reports.
  enum step : std::uint8_t { message, claim, miss, miss_then_failure };

  void describe_endpoint() {
    const ofi::rdm_traits& traits = ep_->get_rdm_traits();
    info_ = {ep_->local_address(), ep_->get_provider_name(), ep_->get_nic(), {}, {}};
    info_.limits = {
        .max_message_size = ep_->get_overflow() ? ep_->get_overflow()->get_bytes().size() : ep_->get_limits().size,
        .atomics = ep_->has_atomics(),
        .enforces_access = ep_->get_registrar().enforces_access() && !traits.maps_peers,
        .needs_registration = ep_->get_traits().needs_local_registration};
    if (traits.crashes_on_orphaned_messages) {
      info_.limits.max_message_size = traits.eager_size;
      size_limit_reason_ =
          " without introductions, since a larger message crashes its receiver if the sender goes first; use "
          "introductions, put or get, provider tcp of libfabric 1.22 or later, or a larger FI_OFI_RXM_BUFFER_SIZE on "
          "both sides";
    }
    // Such a provider may report an unknown sender as the first address, so that one must be no other peer's.
    if (traits.maps_peers) self_.emplace(ep_->get_address_vector(), ep_->local_address()).get_fabric_address();
  }

  location resolve_peer(const location& address) override {
    return rdm::rdm_ep::canonicalize_address(address, local_address());
  }
  std::unique_ptr<peer_entry> make_peer(peer_handle handle) override {
    return std::make_unique<plain_peer>(*this, *ep_, std::move(handle));
  }
  [[nodiscard]] plain_peer* find_plain_peer(const peer_handle& peer) const {
    return static_cast<plain_peer*>(find_peer(peer));
  }
  rma_address register_grant(const persistent_memory& memory) override { return ep_->get_registrar().expose(memory); }

  // Such a provider cannot refuse a stale key: a read with one crashes this process, and a write is lost.
  void on_grant_ended() noexcept override {
    if (!is_open_ || ep_->get_traits().checks_remote_access) return;
    report("a grant has ended, which closes the endpoint, because provider " + ep_->get_provider_name() +
           " cannot refuse its key; keep the grant until the endpoint closes, or use introductions");
    force_close();
  }

  void complete(transfer& op, status result) override {
    // It may end during the close, and a success would hide that the endpoint has closed.
    if (op.id == closing_operation_) result = status::aborted;
    endpoint::complete(op, result == status::aborted && is_deadlocked_ ? status::connection_aborted : result);
  }

  void on_added(peer_entry& peer) override {
    if (!try_register_sender(static_cast<plain_peer&>(peer))) absent_.push_back(peer.identity);
    process_queues();
  }

  // The provider names a sender, and matches a directed receive, only if it has the address.
  bool try_register_sender(plain_peer& peer) {
    const fi_addr_t number = peer.get_fabric_address();
    if (number != FI_ADDR_NOTAVAIL) senders_[number] = peer.identity;
    return number != FI_ADDR_NOTAVAIL;
  }

  void register_absent_peers() {
    std::erase_if(absent_, [&](const peer_handle& handle) {
      plain_peer* const peer = find_plain_peer(handle);
      try {
        return !peer || try_register_sender(*peer);
      } catch (const failure& cause) {
        report(cause.what());
        return true;
      }
    });
  }

  void start_receive(tagged_transfer& op) override {
    if (op.is_allocating) return reject(op, status::not_supported, "a receive without a buffer needs introductions");
    waiting_.push_back(op);
    process_queues();
  }

  void process_queues() {
    if (!absent_.empty()) register_absent_peers();
    for (operation& each : waiting_) {
      auto& op = static_cast<tagged_transfer&>(each);
      try {
        if (!post(op)) break;
      } catch (const failure& cause) {
        report(cause.what());
        complete(op, cause.get_code());
      }
    }
    if (waiting_.empty() && absent_.empty()) {
      delay_ = {};
    } else if (!retry_.is_set()) {
      retry_.expire_after(delay_ = std::clamp(2 * delay_, initial_retry_delay, max_lookup_delay));
    }
  }

  // False if the provider takes no more. A receive from a peer that has not started is passed over.
  bool post(tagged_transfer& op) {
    if (op.ignored_bits != 0 && !ep_->get_rdm_traits().masks_unexpected_messages) {
      throw failure(status::not_supported, "in this libfabric, provider " + ep_->get_provider_name() +
                                               " misses messages unless a receive names their whole tag; use "
                                               "match::tag, introductions, or libfabric 1.22 or later");
    }
    ep_->check_tag(op.tag & ~op.ignored_bits);
    fi_addr_t sender = FI_ADDR_UNSPEC;
    if (op.peer) {
      plain_peer* const from = find_plain_peer(op.peer);
      if (!from) throw failure(status::not_connected, "the peer " + op.peer->address.to_string() + " has been removed");
      sender = from->get_fabric_address();
      if (sender == FI_ADDR_NOTAVAIL) return true;
    }
    if (posted_count_ == ep_->get_max_receives()) return false;
    const ofi::region_mutex::guard admitted(ep_->get_region_mutex());
    if (!admitted) return false;
    auto created = std::make_unique<work_request>(static_cast<completion_handler&>(*this), op);
    post_limits limits = ep_->get_limits();
    if (ep_->get_overflow()) --limits.iov;
    created->staged = std::make_unique<staging>(ep_->get_packet_pool(), op, limits,
                                                options_.zero_copy ? buffer_mode::borrowed : buffer_mode::copied);
    const long result = post_receive(*created, sender, op);
    ep_->get_completion_queue().wake();
    // shm has one store for receives and for the messages that wait.
    if (result == -FI_EAGAIN || (result == -FI_ENOMEM && posted_count_ > 0)) return false;
    ofi::check_result(result, "post a receive");
    op.unlink();
    op.is_in_progress = true;
    created->staged->commit(op, ep_->get_counters());
    posted_.push_back(*created.release());
    ++posted_count_;
    return true;
  }

  long post_receive(work_request& request, fi_addr_t peer, const tagged_transfer& op) {
    request.staged->step = step::message;
    if (!ep_->get_rdm_traits().crashes_on_orphaned_messages || !ofi::is_claim_detectable())
      return post_request(request, peer, op.tag, op.ignored_bits, 0);
    request.provider_context = {};
    if (const long result = post_request(request, peer, op.tag, op.ignored_bits, FI_PEEK | FI_CLAIM); result != 0)
      return result;
    if (ofi::has_claimed(request.provider_context.data())) {
      request.staged->step = step::claim;
    } else {
      request.staged->step =
          post_request(request, peer, op.tag, op.ignored_bits, 0) == 0 ? step::miss : step::miss_then_failure;
    }
    return 0;
  }

  long post_request(work_request& request, fi_addr_t peer, std::uint64_t tag, std::uint64_t ignored_bits,
                    std::uint64_t flags) {
    staging& stage = *request.staged;
    std::array<iovec, staging::max_iovs + 1> pieces{};
    std::size_t count = stage.get_iov_count();
    std::copy_n(stage.get_iovs(), count, pieces.begin());
    const rdm::overflow_buffer* spare = ep_->get_overflow();
    if (spare) pieces[count++] = {spare->get_bytes().data(), spare->get_bytes().size()};
    // Under FI_ASYNC_IOV the list must last. The providers that need the overflow do not ask for that.
    const fi_msg_tagged descriptor{spare ? pieces.data() : stage.get_iovs(),
                                   stage.get_descriptors(),
                                   count,
                                   peer,
                                   tag & ep_->get_max_tag(),
                                   ignored_bits & ep_->get_max_tag(),
                                   static_cast<completion_context*>(&request),
                                   0};
    return fi_trecvmsg(&ep_->native_handle(), &descriptor, FI_COMPLETION | flags);
  }

  void on_completion(completion_context& context, const completion& entry) override {
    auto& request = static_cast<work_request&>(context);
    switch (std::exchange(request.staged->step, step::message)) {
      case step::miss:
        return;
      case step::miss_then_failure:
        return finish(request, {.result = status::io_error});
      case step::claim:
        // One that is too large stays claimed, since FI_DISCARD frees the buffers of some sizes twice.
        if (entry.size > ep_->get_rdm_traits().eager_size)
          return finish(request, {status::not_supported, entry.size, entry.tag});
        if (post_request(request, FI_ADDR_UNSPEC, entry.tag, 0, FI_CLAIM) != 0)
          finish(request, {.result = status::io_error});
        return;
      default:
        if (!ep_->get_overflow() || entry.size <= request.staged->size()) return finish(request, entry);
        ep_->get_overflow()->clear();
        finish(request, {status::message_size, entry.size, entry.tag, entry.sender});
    }
  }

  void finish(work_request& request, const completion& entry) {
    auto* const op = static_cast<tagged_transfer*>(request.op);
    if (op && entry.result == status::ok) request.staged->deliver(*op, entry.size, ep_->get_counters());
    delete &request;
    ++ep_->get_registrar().release_count;
    if (op) on_received(*op, entry);
  }

  void on_received(tagged_transfer& op, const completion& entry) {
    --posted_count_;
    if (entry.result == status::message_size || entry.result == status::not_supported) op.transferred = entry.size;
    op.tag = entry.tag;
    // shm may give a directed receive an unknown sender's message. rxm does not, but forgets the sender of one that
    // waits.
    if (!op.peer || ep_->get_rdm_traits().maps_peers) op.peer = find_sender(entry.sender);
    if (plain_peer* const from = op.peer ? find_plain_peer(op.peer) : nullptr) from->on_receive();
    if (entry.result == status::not_supported) {
      reject(op, status::message_size,
             "a message of " + format_byte_count(entry.size) + " came before its receive, and was dropped: provider " +
                 ep_->get_provider_name() + " can keep at most " + format_byte_count(ep_->get_rdm_traits().eager_size) +
                 size_limit_reason_);
    } else if (entry.result == status::eof || entry.result == status::access_denied) {
      complete(op, op.result == status::aborted ? status::aborted : status::connection_reset);
    } else {
      complete(op, entry.result);
    }
    if (!waiting_.empty()) process_queues();
  }

  peer_handle find_sender(fi_addr_t number) const {
    const auto known = senders_.find(number);
    return known == senders_.end() || known->second->is_removed ? nullptr : known->second;
  }

  // Cancels everything if `id` is `none`. Returns false if the provider still holds a cancelled operation's buffers.
  bool try_cancel(operation_id id, cancel_mode mode) {
    if (id == operation_id::none) {
      bool is_complete = try_cancel_receives(nullptr, nullptr, mode);
      for (const auto& [address, peer] : by_address_) is_complete &= static_cast<plain_peer*>(peer)->try_cancel_all();
      return is_complete;
    }
    auto* const op = static_cast<transfer*>(engine_->find_for_cancellation(id, mode));
    if (!op) return true;
    if (op->kind != transfer::opcode::receive)
      return static_cast<plain_peer&>(*slots_[op->peer_slot]).try_cancel(*op, mode);
    if (op->is_in_progress) return try_cancel_receives(op, nullptr, mode);
    complete(*op, status::aborted);
    return true;
  }

  void cancel_receives(const peer_handle& sender) override {
    try_cancel_receives(nullptr, sender, cancel_mode::terminal);
  }

  // Cancels the posted receive `target`, or else the receives that name `sender`, or else all.
  bool try_cancel_receives(const transfer* target, const peer_handle& sender, cancel_mode mode) {
    const auto is_selected = [&](const operation& op) {
      return target ? &op == target : !sender || is_same_peer(sender, static_cast<const tagged_transfer&>(op).peer);
    };
    for (auto next = waiting_.begin(); !target && next != waiting_.end(); ++next) {
      if (is_selected(*next)) complete(static_cast<transfer&>(*next), status::aborted);
    }
    for (work_request& request : posted_) {
      if (!is_selected(*request.op)) continue;
      request.op->result = status::aborted;
      withdrawing_.push_back(request);
    }
    for (work_request& request : withdrawing_) {
      // The removal of a peer is no reason to close the endpoint.
      if (mode == cancel_mode::terminal && is_selected(*request.op) && (!sender || request.staged->is_copy()))
        request.staged->is_abandoned = true;
    }
    if (withdrawing_.empty()) return true;
    if (!withdrawal_.is_set()) withdraw_by_ = clock::now() + region_mutex_timeout;
    const transfer* blocking = try_to_withdraw();
    return !blocking || mode != cancel_mode::terminal || !is_selected(*blocking);
  }

  void close_to_cancel(operation_id id) noexcept {
    info_.error_text = "a zero-copy transfer was cancelled while in progress, which closes the endpoint";
    if (id != operation_id::none) closing_operation_ = id;
    force_close();
  }

  void on_queue_deadlocked() noexcept override { engine_->defer(deadlock_task_); }

  void close_deadlocked() {
    is_deadlocked_ = true;
    force_close();
    report("a peer was killed while it wrote to this endpoint's queue, from which provider " + info_.provider +
           " cannot recover in libfabric 1.17 to 2.6; open another endpoint, or use introductions or provider "
           "tcp;ofi_rxm");
  }

  // Takes the cancelled receives back from the provider. Gives one for which the endpoint has to close, if any.
  const transfer* try_to_withdraw() {
    withdrawal_.cancel();
    const bool has_cancelled = ep_->try_run_exclusive([&] {
      for (work_request& each : withdrawing_)
        fi_cancel(&ep_->native_handle().fid, static_cast<completion_context*>(&each));
      ep_->get_completion_queue().drain();
    });
    // The peer that is holding the region mutex may have lost its core, or may have been stopped.
    if (!has_cancelled && clock::now() < withdraw_by_) {
      withdrawal_.expire_after(1ms);
      return nullptr;
    }
    // Those that are left have begun to fill, or cannot be reached.
    const transfer* blocking = nullptr;
    for (work_request& each : withdrawing_) {
      if (!each.staged->is_abandoned) {
        posted_.push_back(each);
      } else if (each.staged->is_copy()) {
        abandon(each);
      } else {
        blocking = each.op;
      }
    }
    if (blocking) withdrawal_.expire_after({});  // In case the caller is about another receive.
    return blocking;
  }

  void abandon(work_request& which) noexcept {
    transfer& op = *std::exchange(which.op, nullptr);
    abandoned_.push_back(which);
    --posted_count_;
    complete(op, status::aborted);
  }

  void on_close() noexcept override {
    // A socket that is closed with unread input discards its unsent output.
    ep_->get_completion_queue().drain();
    while (work_request* each = withdrawing_.front()) abandon(*each);
    while (work_request* each = posted_.front()) abandon(*each);
    while (work_request* each = abandoned_.front()) ep_->orphan(*each);
    retry_.cancel();
    withdrawal_.cancel();
    deadlock_task_.cancel();
    self_.reset();
    counters_ = *std::exchange(meter_, &counters_);
    rdm::rdm_ep::close(std::move(ep_));
  }

  std::unique_ptr<rdm::rdm_ep> ep_;
  std::optional<operation_id> closing_operation_;  // The one whose cancellation has closed the endpoint.
  bool is_deadlocked_ = false;
  task deadlock_task_{[this] { close_deadlocked(); }};
  std::optional<rdm::address_vector::route> self_;
  std::unordered_map<fi_addr_t, peer_handle> senders_;  // The provider uses its numbers again, which bounds this.
  std::vector<peer_handle> absent_;
  list<operation> waiting_;
  list<work_request, work_request> posted_;
  list<work_request, work_request> withdrawing_;
  list<work_request, work_request> abandoned_;
  std::size_t posted_count_ = 0;
  clock::duration delay_{};
  timer retry_;
  clock::time_point withdraw_by_;
  timer withdrawal_;
};

}  // namespace

std::shared_ptr<endpoint> make_plain_endpoint(std::shared_ptr<engine> io_engine, const std::optional<location>& address,
                                              const rdm_options& options) {
  auto created = std::make_shared<plain_endpoint>(std::move(io_engine), options);
  created->open(address);
  return created;
}

}  // namespace weft::detail::tagged
