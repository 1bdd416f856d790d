#pragma once

#include "base/list.hpp"
#include "base/node_allocated.hpp"
#include "tagged/protocol/frames.hpp"
#include "tagged/protocol/match_index.hpp"

namespace weft::detail::tagged {

/// Completes the application's operations. No member may call back into the protocol.
class completer {
 public:
  virtual void complete(transfer& op, status result) = 0;
  /// Copies a buffered message into the buffers of a receive, unless they are inaccessible.
  virtual status copy_message(const_segment bytes, transfer& op) = 0;

 protected:
  ~completer() = default;
};

/// Throws `std::bad_alloc`.
inline message_bytes allocate_message(std::size_t size) {
  return {static_cast<std::byte*>(allocate_node(size)), node_deleter{size}};
}

/// Matches the messages of all peers with receives, each in order of arrival.
///
/// A match is usually near the front of its queue, so a queue is indexed only when a search gets long.
class tag_matcher {
 public:
  class origin;

  /// A message that has arrived or been announced, and has not been received.
  struct message : list_hook<>, list_hook<origin>, node_allocated {
    message(origin& source, peer_handle sender, std::uint64_t tag, std::size_t size) noexcept
        : source(&source), sender(std::move(sender)), tag(tag), size(size) {}

    origin* source;  ///< Null once its link has closed.
    peer_handle sender;
    std::uint64_t tag;
    std::size_t size;
    std::size_t cost = message_overhead;  ///< The window space that it uses.
    message_bytes bytes;
    std::uint64_t announcement_id = 0;   ///< Nonzero until the data of an announced message has arrived.
    tagged_transfer* receive = nullptr;  ///< The receive that waits for that data.
    bool is_accepted = false;
    std::int64_t sequence = 0;  ///< Zero until it is indexed.
  };

  /// The link on which messages arrive.
  class origin {
   public:
    /// An announced message has a receive. `on_arrived` or `discard` must follow.
    virtual void request_data(message& announced) = 0;
    /// Returns false if the receive's buffers are still in use. `fail_receive` or `on_arrived` must then follow.
    virtual bool try_release_receive(message& announced) = 0;
    virtual void on_space_freed(std::size_t cost) = 0;

   protected:
    ~origin() = default;

   private:
    friend tag_matcher;
    list<message, origin> messages_;
    bool is_stalled_ = false;
  };

  explicit tag_matcher(completer& owner) noexcept : completer_(owner) {}
  ~tag_matcher() { discard_orphans(); }

  void receive(tagged_transfer& op) {
    if (!has_messages() || !try_match(op)) receives_.append(op);
  }
  /// A cancelled receive leaves its message queued.
  void cancel(tagged_transfer& op);
  /// Cancels the receives that name `sender`, or all if it is null.
  void cancel_all(const peer_handle& sender);

  /// The oldest waiting receive that matches, or null.
  [[nodiscard]] tagged_transfer* find_receive(const peer_handle& sender, std::uint64_t tag);
  void complete(tagged_transfer& op, const peer_handle& sender, std::uint64_t tag, std::size_t size, status result);
  /// Removes that receive and sets its envelope, if it has one buffer for `size` bytes. Otherwise returns null.
  [[gnu::always_inline]] tagged_transfer* try_take_receive(const peer_handle& sender, std::uint64_t tag,
                                                           std::size_t size) {
    auto* op = static_cast<tagged_transfer*>(receives_.front());
    if (!op || !receive_index_.empty() || !has_tag(*op, tag) || (op->peer && op->peer != sender)) [[unlikely]] {
      return try_take_any_receive(sender, tag, size);
    }
    if (!has_buffer_for(*op, size)) return nullptr;
    list<operation>::erase(*op);
    set_envelope(*op, sender, tag, size);
    return op;
  }

  void add(std::unique_ptr<message> incoming);
  /// The data of an announced message is in its `bytes`, or else in the buffers of its receive.
  void on_arrived(message& announced);
  /// Leaves the message for another receive.
  void fail_receive(message& announced, status error);
  /// Its receive, if any, waits for another message.
  void discard(message& entry);

  /// While `source` is stalled, a receive from any sender does not wait for its data if another sender's message
  /// matches. The link must not be using the buffers of such a receive.
  void set_stalled(origin& source, bool has_stalled);

  /// Keeps the complete messages of a link that has closed.
  void orphan_messages(origin& source) noexcept;
  void discard_orphans() noexcept;
  [[nodiscard]] std::size_t get_orphaned_cost() const noexcept { return orphaned_cost_; }

 private:
  void index_receive(tagged_transfer& op, std::int64_t sequence);
  void index_receives();
  [[nodiscard]] static bool has_tag(const tagged_transfer& op, std::uint64_t tag) noexcept {
    return ((op.tag ^ tag) & ~op.ignored_bits) == 0;
  }
  [[nodiscard]] static bool is_match(const tagged_transfer& op, const peer_handle& sender, std::uint64_t tag) noexcept;
  [[nodiscard]] bool has_messages() const noexcept { return !messages_.empty() || !message_index_.empty(); }
  [[nodiscard]] static bool has_buffer_for(const tagged_transfer& op, std::size_t size) noexcept {
    return op.buffers.size() == 1 && is_nonzero_up_to(size, op.size);
  }
  [[gnu::noinline]] tagged_transfer* try_take_any_receive(const peer_handle& sender, std::uint64_t tag,
                                                          std::size_t size);
  /// `op.peer` must be null or `sender`.
  [[gnu::always_inline]] static void set_envelope(tagged_transfer& op, const peer_handle& sender, std::uint64_t tag,
                                                  std::size_t size) noexcept {
    if (!op.peer) std::construct_at(&op.peer, sender);  // An assignment would test `op.peer` again.
    op.tag = tag;
    op.transferred = size;
  }
  void remove_receive(tagged_transfer& op) noexcept;
  void take_receive(tagged_transfer& op, const peer_handle& sender, std::uint64_t tag, std::size_t size) noexcept;
  void index_message(message& entry);
  void unindex_message(const message& entry) noexcept;
  [[nodiscard]] message* find_message(const tagged_transfer& op, bool skips_stalled = false);
  [[nodiscard]] static bool is_stalled(const message& entry) noexcept {
    return entry.source && entry.source->is_stalled_;
  }
  [[nodiscard]] static bool is_reassignable(const tagged_transfer& matched) noexcept {
    return !matched.peer && is_stalled(*static_cast<const message*>(matched.descriptor));
  }
  bool try_reassign(tagged_transfer& matched, message& entry);
  [[gnu::noinline]] bool try_match(tagged_transfer& op);
  void offer(message& entry);
  bool try_assign(message& entry, tagged_transfer& op);

  completer& completer_;
  // Indexed elements are older than the others.
  match_index<tagged_transfer> receive_index_;
  list<operation> indexed_receives_;
  list<operation> receives_;
  list<operation> matched_receives_;
  match_index<message> message_index_;  // Omits the messages that have a receive.
  list<message> messages_;
  list<message, origin> orphans_;
  std::int64_t first_sequence_ = 0;
  std::int64_t last_sequence_ = 0;
  std::size_t orphaned_cost_ = 0;
  std::size_t stalled_count_ = 0;
};

}  // namespace weft::detail::tagged
