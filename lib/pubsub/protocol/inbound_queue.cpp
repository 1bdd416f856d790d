#include "pubsub/protocol/inbound_queue.hpp"

namespace weft::detail::pubsub {
namespace {

record_header read_record_header(byte_reader& in) noexcept {
  record_header header;
  in(header.size, header.topic);
  return header;
}

// The last record of a batch may omit its padding.
const_segment skip_record(const_segment records, const record_header& header) noexcept {
  return records.subspan(std::min(records.size(), record_header::get_padded_size(header.size)));
}

void validate_records(const_segment records) {
  do {
    byte_reader in(records);
    const record_header header = read_record_header(in);
    if (!in.is_ok() || header.size > in.get_remaining().size())
      throw_malformed("a record with payload size {} exceeds the batch's last {} bytes", header.size, records.size());
    records = skip_record(records, header);
  } while (!records.empty());
}

}  // namespace

std::optional<frame_header> inbound_queue::on_message(shared_bytes owner, const_segment message,
                                                      const std::shared_ptr<lease_source>& leases) {
  if (const auto expected = std::exchange(expected_payload_, std::nullopt)) {
    if (message.size() != expected->header.size)
      throw_malformed("payload size {} does not match announced size {}", message.size(), expected->header.size);
    push_entry({.owner = std::move(owner),
                .bytes = message,
                .topic = expected->header.topic,
                .dropped_count = expected->dropped_count},
               message.size());
    return std::nullopt;
  }
  byte_reader in(message);
  const frame_header frame = read_frame_header(in);
  if (frame.type == frame_type::batch) {
    validate_records(in.get_remaining());
    push_entry({.owner = std::move(owner), .bytes = in.get_remaining(), .dropped_count = frame.first}, message.size());
    return std::nullopt;
  }
  const bool has_record = frame.type == frame_type::long_record || frame.type == frame_type::mapped;
  if (message.size() != (has_record ? single_header_size : frame_header::encoded_size))
    throw_malformed("type {:#x} cannot have size {}", std::to_underlying(frame.type), message.size());
  if (!has_record) return frame;

  const record_header record = read_record_header(in);
  if (frame.type == frame_type::long_record) {
    expected_payload_ = {record, frame.first};
    return std::nullopt;
  }
  lease_source::mapped_pool pool = leases ? leases->find_pool(frame.first) : lease_source::mapped_pool();
  // A publisher that has timed this subscriber out may have destroyed the pool since it sent the frame.
  if (!pool.mapping) throw failure(status::connection_reset, format_text("pool slot {} is not mapped", frame.first));
  if (frame.second > pool.bytes.size() || record.size > pool.bytes.size() - frame.second)
    throw_malformed("{} bytes at offset {} exceed pool size {}", record.size, frame.second, pool.bytes.size());
  push_entry({.owner = std::move(pool.mapping),
              .bytes = pool.bytes.subspan(frame.second, record.size),
              .topic = record.topic,
              .leases = leases},
             message.size());
  return std::nullopt;
}

void inbound_queue::push_entry(entry added, std::size_t frame_size) {
  added.cost = get_entry_cost(frame_size);
  added.follows_gap = has_trailing_gap_;
  entries_.push_back(std::move(added));
  queued_cost_ += entries_.back().cost;
  has_trailing_gap_ = false;
}

void inbound_queue::pop_entry() noexcept {
  const std::size_t cost = entries_.pop_front().cost;
  queued_cost_ -= cost;
  if (stale_entry_count_ > 0) {
    --stale_entry_count_;
  } else {
    consumed_cost_ += cost;
  }
}

void inbound_queue::on_connection_lost(bool was_subscribed) noexcept {
  has_trailing_gap_ |= was_subscribed;
  expected_payload_.reset();
  stale_entry_count_ = entries_.size();
  consumed_cost_ = reported_cost_ = 0;
}

bool inbound_queue::claim_next() noexcept {
  while (!entries_.empty()) {
    entry& next = entries_.front();
    if (next.leases && !next.lease_id) next.lease_id = next.leases->claim_lease();
    if (!next.leases || next.lease_id) return true;
    pop_entry();
    (entries_.empty() ? has_trailing_gap_ : entries_.front().follows_gap) = true;
  }
  return false;
}

void inbound_queue::take_next(delivery& result) {
  entry& next = entries_.front();
  result.owner = next.leases ? next.leases->make_lease_owner(*next.lease_id, next.owner) : next.owner;
  result.dropped_count = std::exchange(next.dropped_count, 0);
  result.follows_gap = std::exchange(next.follows_gap, false);
  if (next.topic) {
    result.topic = *next.topic;
    result.payload = std::exchange(next.bytes, {});
  } else {
    byte_reader in(next.bytes);
    const record_header header = read_record_header(in);
    result.topic = header.topic;
    result.payload = in.read_bytes(header.size);
    next.bytes = skip_record(next.bytes, header);
  }
  if (next.bytes.empty()) pop_entry();
}

}  // namespace weft::detail::pubsub
