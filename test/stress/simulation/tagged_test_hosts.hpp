// The protocol of `rdm_endpoint` on in-memory channels, for the simulation, the fuzzer and the format test.

#pragma once

#include <deque>
#include <list>
#include <stdexcept>
#include <string>

#include "tagged/protocol/peer_session.hpp"

namespace weft::detail::tagged {

/// A send, a receive or a flush. It frees its buffer on completion, so that a sanitizer finds any later access.
struct test_operation : tagged_transfer {
  std::vector<std::byte> storage;
  segment view;
  std::string text;  ///< What was sent or received.
  bool is_done = false;
};

/// An endpoint with one peer.
class test_endpoint final : private completer {
 public:
  struct test_peer final : peer_session {
    using peer_session::peer_session;
    void on_waiting() override {}
    void on_opened() override {}
    void on_disconnected() override {}
    void on_change(peer_change change) override { events.push_back(change); }
    std::vector<peer_change> events;
  };

  /// A channel that makes progress only in `finish_write` and `deliver`.
  class test_link final : public link_session {
   public:
    explicit test_link(test_endpoint& parent) : link_session(parent.context), parent_(parent) {}

    void finish_write() {
      if (!pending_write_) return;
      const std::string bytes = *std::exchange(pending_write_, std::nullopt);
      const bool is_delivered = end_status == status::ok;
      if (is_delivered) (remote ? remote->inbox : outbox).push_back(bytes);
      on_written(is_delivered ? status::ok : status::broken_pipe);
    }

    /// Handles one event of the channel. Returns false if there is none.
    bool deliver() {
      send_queued();
      try {
        return payload_ ? deliver_payload() : !is_closed() && deliver_frame();
      } catch (const failure& cause) {
        error = cause.get_code();
        on_lost(error);
        return true;
      }
    }

    bool try_write(const_segment frame) {
      if (delays_writes || end_status != status::ok) return false;
      (remote ? remote->inbox : outbox).emplace_back(to_text(frame));
      return true;
    }

    [[nodiscard]] bool has_pending_write() const noexcept { return pending_write_.has_value(); }

    test_link* remote = nullptr;
    std::deque<std::string> inbox;
    std::deque<std::string> outbox;  ///< Used if `remote` is null.
    status end_status = status::ok;  ///< Reported when `inbox` is empty.
    status error = status::ok;       ///< The protocol error that has ended the link.
    bool delays_writes = false;

   private:
    bool deliver_frame() {
      if (inbox.empty()) {
        if (end_status != status::ok) on_lost(end_status);
        return end_status != status::ok;
      }
      if (tagged_transfer* const op = delays_writes ? nullptr : try_deliver(to_bytes(inbox.front()))) {
        parent_.context.owner.complete(*op, status::ok);
        inbox.pop_front();
        send_queued();
        return true;
      }
      std::array<std::byte, message_header_size> header{};
      if (inbox.front().size() >= header.size()) std::memcpy(header.data(), inbox.front().data(), header.size());
      on_frame(header, inbox.front().size());
      return true;
    }

    bool deliver_payload() {
      const bool is_aborted = std::exchange(is_payload_cancelled_, false) || is_closed();
      if (!is_aborted && inbox.empty() && end_status == status::ok) return false;
      const auto [buffers, capacity] = *std::exchange(payload_, std::nullopt);
      const std::size_t size = inbox.empty() ? 0 : inbox.front().size();
      status result = size > capacity ? status::message_size : status::ok;
      if (is_aborted || inbox.empty()) result = is_aborted ? status::aborted : end_status;
      if (result == status::ok) try_read(buffers, size);
      on_payload(result, result == status::ok ? size : 0);
      return true;
    }

    void write(std::span<const segment> buffers, std::size_t size, bool /*has_application_data*/) override {
      position start;
      gather(buffers, start, std::as_writable_bytes(std::span(pending_write_.emplace(size, '\0'))));
      if (!delays_writes || is_introducing()) finish_write();
    }
    void cancel_write() override {
      if (std::exchange(pending_write_, std::nullopt)) on_written(status::aborted);
    }
    bool try_read(std::span<const segment> buffers, std::size_t /*size*/) override {
      position start;
      scatter(to_bytes(inbox.front()), buffers, start);
      inbox.pop_front();
      return true;
    }
    void read_payload(std::span<const segment> buffers, std::size_t size) override { payload_.emplace(buffers, size); }
    void cancel_payload() override { is_payload_cancelled_ = true; }
    void start_access(remote_transfer& /*op*/) override { throw std::logic_error("the test starts no remote access"); }
    void cancel_access(transfer* /*op*/) override {}
    void close_channel() override {
      cancel_write();
      if (remote && remote->end_status == status::ok) remote->end_status = status::eof;
    }
    bool has_undelivered_writes() override { return end_status != status::eof; }
    peer_session* find_peer(incarnation /*client*/, std::string_view /*address*/) override { return &parent_.peer; }

    test_endpoint& parent_;
    std::optional<std::string> pending_write_;
    std::optional<std::pair<std::span<const segment>, std::size_t>> payload_;
    bool is_payload_cancelled_ = false;
  };

  explicit test_endpoint(std::uint64_t incarnation_id, std::size_t window = min_window)
      : context{*this, incarnation{incarnation_id}, window, counters} {}
  ~test_endpoint() { close(); }

  void close() {
    context.matcher.cancel_all(nullptr);
    peer.leave();
    for (test_link& link : links) {
      link.close(status::aborted);
      link.deliver();
    }
  }

  test_operation& send(const std::string& text, std::uint64_t tag = 0) {
    test_operation& op = make_operation(transfer::opcode::send, text.size(), tag);
    std::ranges::copy(to_bytes(op.text = text), op.storage.begin());
    const auto try_write = [&](const_segment frame) {
      return static_cast<test_link*>(peer.get_link())->try_write(frame);
    };
    if (peer.try_send_short(op, try_write)) {
      op.transferred = op.size;
      context.owner.complete(op, status::ok);
    } else {
      peer.start(op);
    }
    return op;
  }

  test_operation& flush() {
    test_operation& op = make_operation(transfer::opcode::fence, 0, 0);
    peer.start(op);
    return op;
  }

  /// A receive without a `tag` matches any.
  test_operation& receive(std::size_t capacity, std::optional<std::uint64_t> tag = {}, bool is_allocating = false) {
    test_operation& op = make_operation(transfer::opcode::receive, is_allocating ? 0 : capacity, tag.value_or(0));
    op.size = capacity;
    op.ignored_bits = tag ? 0 : ~std::uint64_t{0};
    op.is_allocating = is_allocating;
    if (is_allocating) op.buffers = {};
    context.matcher.receive(op);
    return op;
  }

  void cancel(test_operation& op) {
    if (!op.is_done) op.kind == transfer::opcode::receive ? context.matcher.cancel(op) : peer.cancel(op);
  }

  std::deque<test_operation> operations;
  traffic_stats counters;
  std::list<test_link> links;
  session_context context;
  test_peer peer{context, std::make_shared<peer_identity>(location{"127.0.0.1", 7000})};

 private:
  test_operation& make_operation(transfer::opcode kind, std::size_t size, std::uint64_t tag) {
    test_operation& op = operations.emplace_back();
    op.kind = kind;
    op.tag = tag;
    op.storage.resize(op.size = size);
    op.view = op.storage;
    op.buffers = {&op.view, 1};
    return op;
  }

  void complete(transfer& completed, status result) override {
    auto& op = static_cast<test_operation&>(completed);
    if (std::exchange(op.is_done, true)) throw std::logic_error("an operation has completed twice");
    op.unlink();
    op.result = result;
    if (op.kind == transfer::opcode::receive && result == status::ok)
      op.text = to_text({op.is_allocating ? op.bytes.get() : op.storage.data(), op.transferred});
    op.storage = std::vector<std::byte>();
  }

  status copy_message(const_segment bytes, transfer& op) override {
    position start;
    scatter(bytes, op.buffers, start);
    return status::ok;
  }
};

}  // namespace weft::detail::tagged
