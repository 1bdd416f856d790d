// Fuzzes one side of a link's rings with arbitrary peer writes to the shared memory.

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>
#include <list>
#include <vector>

#include "base/mapped_pages.hpp"
#include "granted_memory.hpp"
#include "transport/shm/ring_access.hpp"

namespace {

using namespace weft::detail;
using namespace weft::detail::shm;

constexpr rail_number bulk{1};

void require(bool condition) {
  if (!condition) std::abort();
}

/// Frees each access's heap buffer as early as allowed, so that AddressSanitizer detects any later use.
class local_side final : copy_access::owner, pool_directory {
 public:
  explicit local_side(layout memory)
      : memory_(memory),
        packets_in_(memory.get_ring(side::client, ring_kind::packets)),
        packets_out_(memory.get_ring(side::server, ring_kind::packets)) {}

  void start(bool is_put, rail_number rail, std::size_t size) {
    access& added = accesses_.emplace_back();
    added.bytes.resize(size);
    added.view = added.bytes;
    added.rail = rail;
    added.kind = is_put ? transfer::opcode::put : transfer::opcode::get;
    added.buffers = {&added.view, 1};
    added.size = size;
    rings_.start(rail, added);
  }

  void close_bulk_rail() {
    rings_.cancel(bulk);
    accesses_.remove_if([](const access& entry) { return entry.rail == bulk; });
  }

  void send(std::size_t size) {
    const std::vector<std::byte> packet(size + 1);
    packets_out_.write(packet);
  }

  /// Selects the result of later `export_range` calls: no pool, a pending offer or a reference.
  void set_pool_lookup(bool is_pending, bool is_mapped) {
    lookup_ = is_mapped ? pool_lookup{pool_reference{}} : pool_lookup{.is_pending = is_pending};
  }

  void poll() {
    if (const auto record = packets_in_.peek()) {
      const ring_memory ring = memory_.get_ring(side::client, ring_kind::packets);
      require(contains({ring.bytes, ring_memory::mapped_size}, *record));
      packets_in_.pop(*record);
    }
    rings_.serve_requests();
    rings_.receive_replies();
    rings_.send_requests();
    require(granted_.is_read_only_intact());
  }

 private:
  struct access : rma_transfer {
    std::vector<std::byte> bytes;
    segment view;
    rail_number rail{};
  };

  void on_access_complete(rail_number rail, transfer& op) override {
    require(accesses_.remove_if([&](const access& entry) { return &entry == &op && entry.rail == rail; }) == 1);
  }

  [[nodiscard]] bool is_rail_open(rail_number rail) const noexcept override { return rail <= bulk; }

  std::optional<grant_view> find_region(rail_number /*rail*/, rma_address first, std::size_t /*size*/,
                                        weft::remote_access /*required*/) override {
    return granted_.find(first.key);
  }

  pool_lookup export_range(const_segment /*bytes*/) override { return lookup_; }

  [[nodiscard]] const_segment get_peer_pool(std::size_t slot) const noexcept override {
    return slot == 0 ? peer_pool_ : const_segment();
  }

  layout memory_;
  std::vector<std::byte> peer_pool_ = std::vector<std::byte>(40'000);
  pool_lookup lookup_;
  weft::fuzz::granted_memory granted_{40'000};
  std::list<access> accesses_;
  weft::traffic_stats stats_;
  ring_reader packets_in_;
  ring_writer packets_out_;
  ring_access rings_{memory_, side::server, *this, *this, stats_};
};

/// Writes well-formed records with arbitrary contents, and overwrites arbitrary words.
class faulty_peer {
 public:
  faulty_peer(segment bytes, FuzzedDataProvider& input) : bytes_(bytes), memory_(bytes.data()), input_(input) {
    for (const ring_kind kind : {ring_kind::packets, ring_kind::requests, ring_kind::replies}) {
      writers_.emplace_back(memory_.get_ring(side::client, kind));
    }
  }

  void write_request() {
    const copy_access::message_type type{consume_up_to<std::uint8_t>(5)};
    const rail_number rail{consume_up_to<std::uint32_t>(2)};
    const auto key = consume_up_to<std::uint64_t>(1);
    const auto count = consume_up_to<std::uint16_t>(2);
    const auto address = consume_up_to<std::uint64_t>(50'000);
    const auto size = consume_up_to<std::uint32_t>(40'000);
    const auto payload_size = input_.PickValueInArray<std::size_t>({0, sizeof(std::uint64_t), size});
    if (input_.ConsumeBool()) return write_reference(ring_kind::requests, type, rail, key, count, address, size);
    write(ring_kind::requests, payload_size, type, rail, key, count, address, size);
  }

  void write_reply() {
    if (input_.ConsumeBool()) {
      return write_reference(ring_kind::replies, copy_access::message_type::reply_by_reference,
                             consume_up_to<std::uint8_t>(5));
    }
    const std::size_t size = input_.PickValueInArray({std::size_t{0}, ring_access::max_data_size, std::size_t{100}});
    write(ring_kind::replies, size, copy_access::message_type::reply, consume_up_to<std::uint8_t>(5));
  }

  void write_packet() { write(ring_kind::packets, consume_up_to<std::size_t>(40'000), std::byte{}); }

  void rewrite_header() {
    const std::size_t index = consume_up_to<std::size_t>(ring_kinds - 1);
    const std::uint64_t position = writers_[index].get_position();
    memory_.get_ring(side::client, ring_kind{static_cast<std::uint8_t>(index)}).get_header(position) =
        std::uint64_t{ring_memory::get_stamp(position)} << 32U | input_.ConsumeIntegral<std::uint32_t>();
  }

  void rewrite_position() {
    memory_.get_state(input_.ConsumeBool() ? side::client : side::server)
        .consumed[consume_up_to<std::size_t>(ring_kinds - 1)]
        .value = input_.ConsumeIntegral<std::uint64_t>() >> consume_up_to<unsigned>(63);
  }

  void rewrite_bulk_rail() { memory_.get_state(side::client).bulk = rail_number{consume_up_to<std::uint32_t>(2)}; }

  void rewrite_anything() {
    const auto word = input_.ConsumeIntegral<std::uint64_t>();
    std::memcpy(bytes_.data() + consume_up_to<std::size_t>(bytes_.size() - sizeof word), &word, sizeof word);
  }

 private:
  template <class Number>
  Number consume_up_to(Number max_value) {
    return input_.ConsumeIntegralInRange<Number>(0, max_value);
  }

  void write(ring_kind kind, std::size_t payload_size, const auto&... fields) {
    std::vector<std::byte> record(std::min((sizeof fields + ...) + payload_size, ring_memory::max_record_size));
    byte_writer(record.data())(fields...);
    writers_[static_cast<std::size_t>(kind)].write(record);
  }

  void write_reference(ring_kind kind, const auto&... fields) {
    const auto slot = consume_up_to<std::uint8_t>(1);
    const auto offset = input_.ConsumeIntegral<std::uint64_t>();
    write(kind, 0, fields..., slot, offset >> consume_up_to<unsigned>(63));
  }

  segment bytes_;
  layout memory_;
  FuzzedDataProvider& input_;
  std::vector<ring_writer> writers_;
};

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  FuzzedDataProvider input(data, size);
  const mapped_pages shared(layout::size);
  local_side local{layout(shared.get_bytes().data())};
  faulty_peer peer(shared.get_bytes(), input);
  try {
    for (int starts = 0; input.remaining_bytes() > 0;) {
      switch (input.ConsumeIntegralInRange(0, 11)) {
        case 0:
          peer.write_request();
          break;
        case 1:
          peer.write_reply();
          break;
        case 2:
          peer.write_packet();
          break;
        case 3:
          peer.rewrite_header();
          break;
        case 4:
          peer.rewrite_position();
          break;
        case 5:
          peer.rewrite_anything();
          break;
        case 6: {
          const bool is_put = input.ConsumeBool();
          const rail_number rail = input.ConsumeBool() ? bulk : rail_number::main;
          if (++starts < 64) local.start(is_put, rail, input.PickValueInArray<std::size_t>({100, 32'868, 262'244}));
          break;
        }
        case 7:
          local.close_bulk_rail();
          break;
        case 8:
          local.send(input.ConsumeIntegral<std::uint16_t>() / 2);
          break;
        case 9:
          peer.rewrite_bulk_rail();
          break;
        case 10: {
          const bool is_pending = input.ConsumeBool();
          local.set_pool_lookup(is_pending, input.ConsumeBool());
          break;
        }
        default:
          local.poll();
      }
    }
  } catch (const failure& cause) {
    require(cause.get_code() == status::malformed_frame);
  }
  return 0;
}
