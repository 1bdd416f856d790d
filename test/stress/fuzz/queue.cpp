// Fuzzes both ends of a shared-memory message queue. Messages must arrive intact until the peer corrupts the memory.
// Afterwards neither end may access other memory, or run without end.

#include <fuzzer/FuzzedDataProvider.h>
#include <sys/mman.h>

#include <array>
#include <cstdlib>
#include <deque>
#include <vector>

#include "base/mapped_pages.hpp"
#include "transport/message_queue.hpp"

namespace {

using namespace weft::detail;

void require(bool condition) {
  if (!condition) std::abort();
}

/// Two heap buffers, so that AddressSanitizer detects an access beyond either.
struct split_buffer {
  split_buffer(std::size_t size, std::size_t first_size, std::byte value)
      : first(first_size, value), second(size - first_size, value), segments{first, second} {}

  [[nodiscard]] std::span<const segment> get_segments() const {
    return std::span(segments).first(second.empty() ? 1 : 2);
  }

  std::vector<std::byte> first;
  std::vector<std::byte> second;
  std::array<segment, 2> segments;
};

class queue_driver {
 public:
  explicit queue_driver(FuzzedDataProvider& input) : input_(input) {
    for (const segment guard : {pages_.get_bytes().first(guard_size), pages_.get_bytes().last(guard_size)})
      require(::mprotect(guard.data(), guard.size(), PROT_NONE) == 0);
    reader_.set_max_size(max_size_);
  }

  void write() {
    const std::size_t size = consume_size();
    const auto value = static_cast<std::byte>(++write_count_);
    const split_buffer buffer(size, consume_first_size(size), value);
    if (writer_.try_write(buffer.get_segments(), size, sequence_)) unread_.push_back({size, value});
  }

  void toggle_batch() { writer_.is_batch_open() ? writer_.end_batch() : writer_.begin_batch(); }
  void send_packet() { ++sequence_; }
  void receive_packet() { reader_.set_received_sequence(sequence_); }
  void publish_position() { reader_.publish(); }

  void read() {
    if (reader_.poll()) return is_stream_ ? read_stream() : read_message();
    if (reader_.has_new_record()) reader_.check_new_record();
  }

  void skip_all() {
    const std::size_t unread_size = reader_.count_unread_bytes();
    require(reader_.skip_all() == unread_size);
    has_model_ = false;
  }

  /// Overwrites a word near the writer's position or the end of a block, where the headers and the links are, or any.
  void corrupt_word() {
    constexpr std::size_t block_words = queue_memory::block_size / queue_memory::word_size;
    const std::size_t block = consume_up_to(queue_memory::block_count - 1);
    const std::size_t end = input_.PickValueInArray<std::size_t>(
        {writer_.get_position() / queue_memory::word_size, block_words - 1, consume_up_to(block_words)});
    const std::size_t distance = consume_up_to(16);
    const std::size_t index = block * block_words + (end - distance) % block_words;
    queue_memory::get_word(memory_.blocks + index * queue_memory::word_size) = consume_word();
    is_corrupt_ = true;
  }

  void corrupt_position() {
    consumed_ = consume_word();
    is_corrupt_ = true;
  }

  [[nodiscard]] bool is_corrupt() const { return is_corrupt_; }

 private:
  static constexpr std::size_t guard_size = queue_memory::size;  // Of the inaccessible pages on each side of the queue.

  struct record {
    std::size_t size;
    std::byte value;
  };

  void read_message() {
    const std::size_t size = reader_.get_size();
    require(size <= max_size_);
    const split_buffer buffer(size, consume_first_size(size), {});
    reader_.read(buffer.get_segments());
    if (!can_check_messages()) return;
    require(!unread_.empty() && unread_.front().size == size);
    const split_buffer expected(size, buffer.first.size(), unread_.front().value);
    require(buffer.first == expected.first && buffer.second == expected.second);
    unread_.pop_front();
  }

  void read_stream() {
    const std::size_t capacity = consume_size();
    const split_buffer buffer(capacity, consume_first_size(capacity), {});
    const std::size_t unread_size = reader_.count_unread_bytes();
    const std::size_t size = reader_.read_bytes(buffer.get_segments(), capacity);
    require(size <= capacity && (is_corrupt_ || reader_.count_unread_bytes() == unread_size - size));
  }

  [[nodiscard]] bool can_check_messages() const { return has_model_ && !is_corrupt_; }

  std::size_t consume_up_to(std::size_t max_value) { return input_.ConsumeIntegralInRange<std::size_t>(0, max_value); }
  std::size_t consume_size() { return consume_up_to(input_.ConsumeBool() ? max_size_ : 100); }
  std::size_t consume_first_size(std::size_t size) { return input_.ConsumeBool() ? consume_up_to(size) : size; }
  std::uint64_t consume_word() {
    const auto word = input_.ConsumeIntegral<std::uint64_t>();
    return word >> consume_up_to(63);
  }

  FuzzedDataProvider& input_;
  const bool is_stream_ = input_.ConsumeBool();
  const std::size_t max_size_ = input_.PickValueInArray<std::size_t>({100, 70'000, queue_memory::max_window});
  const mapped_pages pages_{queue_memory::size + 2 * guard_size};
  std::atomic<std::uint64_t> consumed_ = 0;
  const queue_memory memory_{pages_.get_bytes().data() + guard_size, &consumed_};
  message_writer writer_{memory_};
  message_reader reader_{memory_};
  std::deque<record> unread_;
  std::uint64_t sequence_ = 0;
  std::size_t write_count_ = 0;
  bool has_model_ = true;  // Whether `unread_` describes the queue.
  bool is_corrupt_ = false;
};

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using driver = queue_driver;
  constexpr std::array steps{
      &driver::write,           &driver::read,     &driver::toggle_batch,     &driver::send_packet,
      &driver::receive_packet,  &driver::skip_all, &driver::publish_position, &driver::corrupt_word,
      &driver::corrupt_position};
  FuzzedDataProvider input(data, size);
  driver queue(input);
  try {
    while (input.remaining_bytes() > 0) (queue.*input.PickValueInArray(steps))();
  } catch (const failure& cause) {
    require(cause.get_code() == status::malformed_frame && queue.is_corrupt());
  }
  return 0;
}
