// Both sides of publish and subscribe, against a peer that sends arbitrary frames.

#include <deque>

#include "pubsub/protocol/inbound_queue.hpp"
#include "pubsub/protocol/outbound_session.hpp"
#include "script.hpp"

namespace weft::fuzz {
namespace {

using namespace detail::pubsub;

class fuzzed_session final : public outbound_session {
 public:
  fuzzed_session(router& routes, const publisher_options& options, script& input)
      : outbound_session(routes, options), input_(input) {}
  ~fuzzed_session() { stop(); }

 private:
  bool try_admit() override { return input_.next_below(8) < 7; }
  pool_lookup export_lease(const queue_entry& /*entry*/) override { return {.is_pending = input_.next_flag()}; }
  void release_lease(std::uint64_t /*id*/) override {}

  script& input_;
};

class fuzzed_leases final : public lease_source {
 public:
  explicit fuzzed_leases(script& input) : input_(input) {}

  mapped_pool find_pool(std::uint64_t slot) noexcept override {
    return slot == 0 ? mapped_pool{pool_, *pool_} : mapped_pool();
  }
  std::optional<std::uint64_t> claim_lease() noexcept override {
    return input_.next_flag() ? std::nullopt : std::optional<std::uint64_t>(1);
  }
  std::shared_ptr<const void> make_lease_owner(std::uint64_t /*id*/,
                                               const std::shared_ptr<const void>& mapping) override {
    return mapping;
  }

 private:
  script& input_;
  std::shared_ptr<std::vector<std::byte>> pool_ = std::make_shared<std::vector<std::byte>>(256);
};

struct message_block {
  explicit message_block(std::size_t size) : owner(new std::byte[size]()), bytes(owner.get(), size) {}

  shared_bytes owner;
  segment bytes;
};

message_block make_frame(script& input) {
  frame_header header{frame_type(std::to_underlying(frame_type::hello) + input.next_below(12))};
  input(header.first, header.second);
  record_header record;
  input(record.size, record.topic);
  const bool has_record = input.next_flag();
  const const_segment tail = input.next_bytes();
  std::vector<std::byte> bytes(single_header_size + tail.size());
  byte_writer out(bytes.data());
  if (input.next_below(8) < 7) header.write(out);
  if (has_record) record.write(out);
  out.append(tail);
  message_block frame(out.get_written().size());
  std::ranges::copy(out.get_written(), frame.bytes.begin());
  return frame;
}

void run_subscriber_script(script& input) {
  inbound_queue queue(min_receive_window);
  const auto leases = std::make_shared<fuzzed_leases>(input);
  while (!input.is_exhausted()) {
    if (delivery next; input.next_flag() && queue.prepare_next()) {
      queue.take_next(next);
      touch_memory(next.payload);
      continue;
    }
    try {
      const message_block frame = make_frame(input);
      queue.on_message(frame.owner, frame.bytes, leases);
    } catch (const failure&) {
      queue.on_connection_lost(true);
    }
  }
}

// What the publisher sends must be valid, and must account for every publication.
void run_publisher_script(script& input) {
  const publisher_options options{.max_queued_bytes = 1 + input.next_number() % 4096};
  const auto routes = std::make_unique<router>();
  block_cache blocks;
  fuzzed_session session(*routes, options, input);
  inbound_queue queue(min_receive_window);
  std::deque<std::uint64_t> expected_topics;
  const auto deliver_messages = [&] {
    for (outgoing_message message; session.prepare_message(message); message.clear()) {
      const message_block copy(message.size);
      position start;
      gather(message.parts, start, copy.bytes);
      queue.on_message(copy.owner, copy.bytes, nullptr);
    }
    for (delivery next; queue.prepare_next(); expected_topics.pop_front()) {
      queue.take_next(next);
      require(next.dropped_count < expected_topics.size(), "only publications are dropped");
      for (; next.dropped_count > 0; --next.dropped_count) expected_topics.pop_front();
      require(next.topic == expected_topics.front(), "publications arrive in order");
    }
  };
  // An arbitrary frame is rarely a valid hello.
  if (!input.next_flag()) {
    const message_block hello(frame_header::encoded_size + encoded_range_size);
    byte_writer out(hello.bytes.data());
    frame_header{frame_type::hello, input.next_below(2), min_receive_window}.write(out);
    out(std::uint64_t{0}, input.next_number());
    session.on_frame(hello.bytes);
  }
  while (!input.is_exhausted()) {
    const std::size_t action = input.next_below(4);
    if (action == 0) {
      try {
        session.on_frame(make_frame(input).bytes);
      } catch (const failure&) {
        return;
      }
    } else if (action == 1) {
      deliver_messages();
    } else {
      const std::uint64_t topic = input.next_number();
      recipient_group& group = routes->find_recipients(topic);
      require(group.sessions.size() <= 1, "a subscriber gets a topic once");
      if (group.sessions.empty() || session.is_full()) continue;
      const message_block payload(input.next_number() % (action == 2 ? max_packed_size : 2 * max_inline_size));
      if (action == 2) {
        const segment record = group.pack_record(blocks, topic, {&payload.bytes, 1}, payload.bytes.size());
        session.push_record(group.get_chunk(), record);
      } else {
        session.push_entry({payload.owner, payload.bytes, topic, 1, outbound_session::entry_kind::lease});
      }
      expected_topics.push_back(topic);
    }
  }
  session.begin_drain(true);
  deliver_messages();
  require(expected_topics.empty(), "every publication arrives or is counted");
}

}  // namespace
}  // namespace weft::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  weft::fuzz::script input(std::as_bytes(std::span(data, size)));
  input.next_flag() ? weft::fuzz::run_subscriber_script(input) : weft::fuzz::run_publisher_script(input);
  return 0;
}
