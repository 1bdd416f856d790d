// Compares the tag matcher's indexes with a linear search of both queues.

#include <gtest/gtest.h>

#include <deque>
#include <list>
#include <random>

#include "tagged/protocol/tag_matcher.hpp"

namespace weft::test {
namespace {

using namespace detail;
using namespace detail::tagged;

struct source final : tag_matcher::origin {
  explicit source(std::uint16_t port) : identity(std::make_shared<peer_identity>(peer_identity{{"127.0.0.1", port}})) {}

  void on_space_freed(std::size_t /*cost*/) override {}
  void request_data(tag_matcher::message& /*announced*/) override { FAIL(); }
  bool try_release_receive(tag_matcher::message& /*announced*/) override { return true; }

  peer_handle identity;
};

struct numbered_receive : tagged_transfer {
  std::uint32_t received_number = 0;
  segment buffer = std::as_writable_bytes(std::span(&received_number, 1));
  std::optional<status> completion_status;
};

class TagMatching : public testing::TestWithParam<unsigned>, private completer {
 protected:
  struct message {
    source* sender;
    std::uint64_t tag;
    std::uint32_t number;
  };

  static bool matches(const tagged_transfer& op, const message& incoming) {
    return ((op.tag ^ incoming.tag) & ~op.ignored_bits) == 0 && (!op.peer || op.peer == incoming.sender->identity);
  }

  void receive() {
    numbered_receive& op = receives.emplace_back();
    op.buffers = {&op.buffer, 1};
    op.size = op.buffer.size();
    op.tag = random_below(40);
    op.ignored_bits = random_below(20) > 1 ? 0 : random_below(2) == 0 ? 3 : ~std::uint64_t{0};
    if (random_below(3) == 0) op.peer = sources.at(random_below(3)).identity;
    const auto first =
        std::ranges::find_if(unexpected_messages, [&](const message& candidate) { return matches(op, candidate); });
    matcher.receive(op);
    ASSERT_EQ(op.completion_status.has_value(), first != unexpected_messages.end());
    if (first == unexpected_messages.end()) return pending_receives.push_back(&op);
    ASSERT_EQ(op.received_number, first->number);
    unexpected_messages.erase(first);
  }

  void deliver() {
    const message incoming{&sources.at(random_below(3)), random_below(40), ++sent_count};
    const auto first = std::ranges::find_if(pending_receives, [&](const auto* op) { return matches(*op, incoming); });
    auto entry = std::make_unique<tag_matcher::message>(*incoming.sender, incoming.sender->identity, incoming.tag,
                                                        sizeof incoming.number);
    entry->bytes = allocate_message(entry->size);
    std::memcpy(entry->bytes.get(), &incoming.number, entry->size);
    matcher.add(std::move(entry));
    if (first == pending_receives.end()) return unexpected_messages.push_back(incoming);
    ASSERT_EQ((*first)->received_number, incoming.number);
    pending_receives.erase(first);
  }

  void cancel() {
    if (pending_receives.empty()) return;
    const auto selected =
        std::next(pending_receives.begin(), static_cast<std::ptrdiff_t>(random_below(pending_receives.size())));
    matcher.cancel(**selected);
    ASSERT_EQ((*selected)->completion_status, status::aborted);
    pending_receives.erase(selected);
  }

  std::size_t random_below(std::size_t limit) { return random() % limit; }

  void complete(transfer& op, status result) override {
    op.unlink();
    EXPECT_FALSE(std::exchange(static_cast<numbered_receive&>(op).completion_status, result));
  }

  status copy_message(const_segment bytes, transfer& op) override {
    std::ranges::copy(bytes, op.buffers.front().begin());
    return status::ok;
  }

  std::mt19937 random{GetParam()};
  std::array<source, 3> sources{source(1), source(2), source(3)};
  std::deque<numbered_receive> receives;
  tag_matcher matcher{*this};
  std::list<numbered_receive*> pending_receives;
  std::list<message> unexpected_messages;
  std::uint32_t sent_count = 0;
};

TEST_P(TagMatching, MatchesOldestEligibleReceiveAtAnyQueueLength) {
  for (int step = 0; step < 4000 && !HasFatalFailure(); ++step) {
    // Each queue in turn grows well beyond the length at which the matcher builds an index.
    const bool is_receive_biased = step / 250 % 2 == 0;
    if (random_below(10) == 0) {
      cancel();
    } else if ((random_below(5) > 0) == is_receive_biased) {
      receive();
    } else {
      deliver();
    }
  }
  matcher.cancel_all(nullptr);
  for (source& sender : sources) matcher.orphan_messages(sender);
  for (const numbered_receive& op : receives) EXPECT_TRUE(op.completion_status);
}

INSTANTIATE_TEST_SUITE_P(Seed, TagMatching, testing::Values(1U, 2U, 3U));

}  // namespace
}  // namespace weft::test
