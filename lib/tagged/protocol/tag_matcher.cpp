#include "tagged/protocol/tag_matcher.hpp"

#include <vector>

namespace weft::detail::tagged {
namespace {

constexpr std::size_t max_linear_search = 16;

// After a peer has left, one with another certificate may use its address.
bool is_same_sender(const peer_identity& expected, const peer_identity& sender) noexcept {
  return expected.address == sender.address &&
         (!expected.authenticated_name || expected.authenticated_name == sender.authenticated_name);
}

}  // namespace

bool tag_matcher::is_match(const tagged_transfer& op, const peer_handle& sender, std::uint64_t tag) noexcept {
  return has_tag(op, tag) && (!op.peer || op.peer == sender || is_same_sender(*op.peer, *sender));
}

void tag_matcher::index_receive(tagged_transfer& op, std::int64_t sequence) {
  receive_index_.insert({{match_key::from_receive(op), sequence}, &op});
  op.sequence = sequence;
  sequence < 0 ? indexed_receives_.push_front(op) : indexed_receives_.push_back(op);
}

void tag_matcher::index_receives() {
  while (operation* op = receives_.front()) index_receive(static_cast<tagged_transfer&>(*op), ++last_sequence_);
}

void tag_matcher::remove_receive(tagged_transfer& op) noexcept {
  if (op.sequence != 0) receive_index_.erase({match_key::from_receive(op), std::exchange(op.sequence, 0)});
  op.unlink();
}

void tag_matcher::take_receive(tagged_transfer& op, const peer_handle& sender, std::uint64_t tag,
                               std::size_t size) noexcept {
  remove_receive(op);
  if (op.peer != sender) op.peer.reset();
  set_envelope(op, sender, tag, size);
}

tagged_transfer* tag_matcher::try_take_any_receive(const peer_handle& sender, std::uint64_t tag, std::size_t size) {
  tagged_transfer* const op = find_receive(sender, tag);
  if (!op || !has_buffer_for(*op, size)) return nullptr;
  take_receive(*op, sender, tag, size);
  return op;
}

tagged_transfer* tag_matcher::find_receive(const peer_handle& sender, std::uint64_t tag) {
  const auto is_eligible = [&](const tagged_transfer& op) { return is_match(op, sender, tag); };
  if (!receive_index_.empty()) {
    tagged_transfer* oldest = nullptr;
    for (const match_key& key : match_key::from_message(sender, tag)) {
      tagged_transfer* found = receive_index_.find_oldest(key, is_eligible);
      if (found && (!oldest || found->sequence < oldest->sequence)) oldest = found;
    }
    if (oldest) return oldest;
  }
  for (std::size_t count = 0; operation& waiting : receives_) {
    if (auto& op = static_cast<tagged_transfer&>(waiting); is_eligible(op)) return &op;
    if (++count < max_linear_search) continue;
    index_receives();
    return find_receive(sender, tag);
  }
  return nullptr;
}

void tag_matcher::index_message(message& entry) {
  if (entry.sequence == 0 || entry.receive) return;
  for (const match_key& key : match_key::from_message(entry.sender, entry.tag))
    message_index_.insert({{key, entry.sequence}, &entry});
}

void tag_matcher::unindex_message(const message& entry) noexcept {
  if (entry.sequence == 0) return;
  for (const match_key& key : match_key::from_message(entry.sender, entry.tag))
    message_index_.erase({key, entry.sequence});
}

tag_matcher::message* tag_matcher::find_message(const tagged_transfer& op, bool skips_stalled) {
  const auto is_eligible = [&](const message& entry) {
    return !entry.receive && is_match(op, entry.sender, entry.tag) && !(skips_stalled && is_stalled(entry));
  };
  if (message* found = message_index_.find_oldest(match_key::from_receive(op), is_eligible)) return found;
  for (std::size_t count = 0; message& candidate : messages_) {
    if (is_eligible(candidate)) return &candidate;
    if (++count < max_linear_search) continue;
    while (message* entry = messages_.pop_front()) {
      entry->sequence = ++last_sequence_;
      index_message(*entry);
    }
    return find_message(op, skips_stalled);
  }
  return nullptr;
}

bool tag_matcher::try_match(tagged_transfer& op) {
  message* const entry = find_message(op);
  if (!entry) return false;
  message* const other =
      !op.peer && entry->announcement_id != 0 && is_stalled(*entry) ? find_message(op, true) : nullptr;
  try_assign(other ? *other : *entry, op);
  return true;
}

void tag_matcher::set_stalled(origin& source, bool has_stalled) {
  if (std::exchange(source.is_stalled_, has_stalled) == has_stalled) return;
  has_stalled ? ++stalled_count_ : --stalled_count_;
  if (!has_stalled) return;
  // A copy, since a reassignment changes the lists.
  std::vector<tagged_transfer*> receives;
  for (const message& entry : source.messages_) {
    if (entry.receive && !entry.receive->peer) receives.push_back(entry.receive);
  }
  for (tagged_transfer* op : receives) {
    if (message* other = find_message(*op, true)) try_reassign(*op, *other);
  }
}

// As `try_assign`, for a receive that waits for the data of another message.
bool tag_matcher::try_reassign(tagged_transfer& matched, message& entry) {
  message& stalled = *static_cast<message*>(std::exchange(matched.descriptor, nullptr));
  stalled.receive = nullptr;
  const bool is_assigned = try_assign(entry, matched);
  offer(stalled);
  return is_assigned;
}

void tag_matcher::add(std::unique_ptr<message> incoming) {
  incoming->source->messages_.append(*incoming);
  messages_.append(*incoming);
  offer(*incoming.release());
}

void tag_matcher::offer(message& entry) {
  while (tagged_transfer* op = find_receive(entry.sender, entry.tag)) {
    if (try_assign(entry, *op)) return;
  }
  if (stalled_count_ > 0 && !is_stalled(entry)) {
    for (operation& matched : matched_receives_) {
      auto& op = static_cast<tagged_transfer&>(matched);
      if (is_reassignable(op) && is_match(op, entry.sender, entry.tag))
        return try_reassign(op, entry) ? void() : offer(entry);
    }
  }
  index_message(entry);
}

// Returns false if the receive has failed, and the message is still available.
bool tag_matcher::try_assign(message& entry, tagged_transfer& op) {
  status result = entry.size <= op.size ? status::ok : status::message_size;
  if (result == status::ok && entry.announcement_id != 0) {
    try {
      // A receive that also has buffers takes only complete messages in `bytes`.
      if (op.is_allocating && op.buffers.empty() && !entry.bytes) entry.bytes = allocate_message(entry.size);
    } catch (const std::bad_alloc&) {
      complete(op, entry.sender, entry.tag, entry.size, status::no_memory);
      return false;
    }
    remove_receive(op);
    unindex_message(entry);
    matched_receives_.append(op);
    op.descriptor = &entry;
    entry.receive = &op;
    entry.source->request_data(entry);
    return true;
  }
  if (result == status::ok && op.is_allocating) op.bytes = std::move(entry.bytes);
  if (result == status::ok && entry.bytes) result = completer_.copy_message({entry.bytes.get(), entry.size}, op);
  complete(op, entry.sender, entry.tag, entry.size, result);
  if (result == status::ok) discard(entry);
  return result == status::ok;
}

void tag_matcher::complete(tagged_transfer& op, const peer_handle& sender, std::uint64_t tag, std::size_t size,
                           status result) {
  take_receive(op, sender, tag, size);
  completer_.complete(op, result);
}

void tag_matcher::on_arrived(message& announced) {
  announced.announcement_id = 0;
  tagged_transfer* const op = std::exchange(announced.receive, nullptr);
  if (!op || !try_assign(announced, *op)) offer(announced);
}

void tag_matcher::fail_receive(message& announced, status error) {
  completer_.complete(*std::exchange(announced.receive, nullptr), error);
  offer(announced);
}

void tag_matcher::discard(message& entry) {
  std::unique_ptr<message> removed(&entry);
  unindex_message(entry);
  entry.source ? entry.source->on_space_freed(entry.cost) : void(orphaned_cost_ -= entry.size + message_overhead);
  tagged_transfer* const op = entry.receive;
  removed.reset();
  if (!op) return;
  op->descriptor = nullptr;
  if (!try_match(*op)) index_receive(*op, --first_sequence_);
}

void tag_matcher::orphan_messages(origin& source) noexcept {
  for (message& entry : source.messages_) {
    if (entry.announcement_id != 0) continue;
    entry.source = nullptr;
    orphaned_cost_ += entry.size + message_overhead;
    orphans_.push_back(entry);
  }
}

void tag_matcher::discard_orphans() noexcept {
  while (message* entry = orphans_.front()) discard(*entry);
}

void tag_matcher::cancel(tagged_transfer& op) {
  if (auto* const announced = static_cast<message*>(op.descriptor)) {
    if (announced->source->try_release_receive(*announced)) fail_receive(*announced, status::aborted);
    return;
  }
  remove_receive(op);
  completer_.complete(op, status::aborted);
}

// The matched receives are cancelled last, so that no other cancelled receive takes their messages.
void tag_matcher::cancel_all(const peer_handle& sender) {
  if (sender) {
    // With the index, removing many peers does not search the same receives repeatedly.
    index_receives();
    auto next = receive_index_.find_start({&sender->address, {}});
    while (next != receive_index_.end() && is_same_peer(next->second->peer, sender)) cancel(*(next++)->second);
  } else {
    indexed_receives_.splice_back(receives_);
    for (operation& op : indexed_receives_) cancel(static_cast<tagged_transfer&>(op));
  }
  for (operation& matched : matched_receives_) {
    if (auto& op = static_cast<tagged_transfer&>(matched); !sender || is_same_peer(op.peer, sender)) cancel(op);
  }
}

}  // namespace weft::detail::tagged
