#include "transport/copy_access.hpp"

#include <array>

#include "base/assert.hpp"
#include "base/format.hpp"
#include "transport/shared_copy.hpp"

namespace weft::detail {
namespace {

template <class... Values>
[[noreturn, gnu::cold]] void throw_malformed_access(std::format_string<const Values&...> pattern,
                                                    const Values&... values) {
  throw failure(status::malformed_frame, "malformed remote access message: " + format_text(pattern, values...));
}

// The fence keeps the compiler from reloading a field, which a peer on shared memory could change after its validation.
void read_fields_once(byte_reader& in, auto&... fields) noexcept {
  in(fields...);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

std::size_t get_payload_size(copy_access::message_type type, std::size_t data_size) noexcept {
  using enum copy_access::message_type;
  if (type == put_by_reference || type == reply_by_reference) return pool_reference::encoded_size;
  return type == get ? 0 : data_size;
}

}  // namespace

std::pair<segment, std::uint64_t> copy_access::fragment::take_front(std::size_t limit) noexcept {
  const segment bytes = take_segment(op->buffers, start, std::min(limit, size));
  WEFT_ASSERT(!bytes.empty());
  const std::uint64_t remote_offset =
      op->offsets.empty() ? offset : op->offsets[start.index] + start.offset - bytes.size();
  offset += bytes.size();
  size -= bytes.size();
  return {bytes, op->remote.address + remote_offset};
}

void copy_access::start(rail_number rail, rma_transfer& op) {
  WEFT_ASSERT(op.size > 0);
  op.posted = op.size;  // The bytes that have not completed.
  unsent_.emplace_back(&op, position(), 0U, op.size, rail);
}

void copy_access::cancel(rail_number rail) noexcept {
  for (const ring_buffer<fragment>* queue : {&unsent_, &pending_}) {
    for (std::size_t index = 0; index < queue->size(); ++index) {
      if (fragment& entry = (*queue)[index]; entry.rail == rail) entry.op = nullptr;
    }
  }
}

void copy_access::trim() noexcept {
  if (unsent_.empty()) unsent_.clear();
  if (pending_.empty()) pending_.clear();
}

std::size_t copy_access::send_next() {
  while (!unsent_.empty() && !unsent_.front().op) unsent_.pop_front();
  if (unsent_.empty() || pending_.size() >= settings_.max_pending) return 0;
  return is_single_request(unsent_.front()) ? send_single_request() : send_fragment();
}

[[gnu::always_inline]] inline std::size_t copy_access::get_table_end(std::size_t segment_count) const noexcept {
  return max_header_size - (settings_.has_rail_numbers ? 0 : sizeof(rail_number)) + segment_count * entry_size;
}

[[gnu::always_inline]] inline byte_writer copy_access::write_header(std::byte* message, const fragment& request,
                                                                    std::uint16_t segment_count) const noexcept {
  byte_writer header(message);
  header(request.type);
  if (settings_.has_rail_numbers) header(request.rail);
  header(request.op->remote.key, segment_count);
  return header;
}

bool copy_access::is_single_request(const fragment& next) {
  const rma_transfer& op = *next.op;
  if (next.offset > 0 || op.size > settings_.max_data_size || op.buffers.size() != 1 || !op.offsets.empty())
    return false;
  if (op.kind != transfer::opcode::put) return true;
  const pool_lookup source = find_reference(next.rail, op.buffers.front().first(op.size));
  return !source.reference && !source.is_pending && !owner_.is_truncated(op.buffers, {}, op.size);
}

std::size_t copy_access::send_single_request() {
  rma_transfer& op = *unsent_.front().op;
  const bool is_put = op.kind == transfer::opcode::put;
  const std::size_t size = get_table_end(1) + (is_put ? op.size : 0);
  std::byte* const message = reserve(false, size);
  if (!message) return 0;
  // In place: the copy of a temporary would stall until the previous request has left the store buffer.
  fragment& request = pending_.emplace_back(&op, position(), 0U, op.size, unsent_.front().rail,
                                            is_put ? message_type::put : message_type::get);
  unsent_.pop_front();
  // The data first, so that the writes to the cache line that the peer polls are consecutive.
  if (is_put) write_data(message + get_table_end(1), op.buffers.front().first(op.size));
  write_header(message, request, 1)(op.remote.address, static_cast<std::uint32_t>(op.size));
  commit(false, size);
  return size;
}

[[gnu::noinline]] std::size_t copy_access::send_fragment() {
  fragment remainder = unsent_.front();
  fragment request = remainder;
  message_type& type = request.type;
  type = request.op->kind == transfer::opcode::put ? message_type::put : message_type::get;
  const segment first = fragment(request).take_front(std::max<std::size_t>(settings_.max_referenced_size, 1)).first;
  const pool_lookup source = type == message_type::put ? find_reference(request.rail, first) : pool_lookup();
  if (source.is_pending) return 0;
  if (source.reference) type = message_type::put_by_reference;
  // A request whose data is, or may be, transferred by reference has one segment.
  const bool is_referenceable = type != message_type::put && first.size() >= min_referenced_size;
  const std::size_t max_size = is_referenceable ? first.size() : settings_.max_data_size;
  // With pools, only short extents share a request. A message's key may name several regions.
  const bool can_share =
      settings_.max_referenced_size == 0 || (!request.op->offsets.empty() && first.size() < min_referenced_size);
  const std::size_t max_count = can_share ? settings_.max_segments : 1;
  std::uint16_t count = 0;
  for (request.size = 0; count < max_count && request.size < max_size && remainder.size > 0; ++count) {
    const fragment previous = remainder;
    const std::size_t segment_size = remainder.take_front(max_size - request.size).first.size();
    if (count > 0 && settings_.max_referenced_size > 0 && segment_size >= min_referenced_size) {
      remainder = previous;
      break;
    }
    request.size += segment_size;
  }

  // A put that cannot be read ends with an empty request, so that it completes after its earlier requests.
  if (type == message_type::put && owner_.is_truncated(request.op->buffers, request.start, request.size)) {
    request.op->result = status::bad_address;
    request.size += std::exchange(remainder.size, 0);
    count = 0;
  }

  const std::size_t table_end = get_table_end(count);
  const std::size_t size = table_end + (count > 0 ? get_payload_size(type, request.size) : 0);
  std::byte* const message = reserve(false, size);
  if (!message) return 0;
  pending_.push_back(request);
  unsent_.front() = remainder;
  if (remainder.size == 0) unsent_.pop_front();

  byte_writer header = write_header(message, request, count);
  std::byte* payload = message + table_end;
  for (; count > 0; --count) {
    const auto [bytes, address] = request.take_front(request.size);
    header(address, static_cast<std::uint32_t>(bytes.size()));
    if (type == message_type::put) write_data(std::exchange(payload, payload + bytes.size()), bytes);
  }
  if (source.reference) byte_writer{payload}(source.reference->slot, source.reference->offset);
  commit(false, size);
  return size;
}

std::size_t copy_access::on_reply(const_segment message) {
  if (pending_.empty()) throw_malformed_access("a reply of {} bytes matches no request", message.size());
  byte_reader in(message);
  message_type type{};
  result code{};
  read_fields_once(in, type, code);
  fragment request = take_pending(type == message_type::reply && code == result::ok);
  if (!request.op) return 0;
  const std::size_t data_size = code == result::ok && request.op->kind == transfer::opcode::get ? request.size : 0;
  const bool is_by_reference = type == message_type::reply_by_reference && data_size > 0;
  const std::size_t expected_size = reply_header_size + get_payload_size(type, data_size);
  if ((type != message_type::reply && !is_by_reference) || message.size() != expected_size) {
    throw_malformed_access("a reply of type {} has the wrong size: {} bytes, expected {}", std::to_underlying(type),
                           message.size(), expected_size);
  }

  if (data_size > 0 && owner_.is_truncated(request.op->buffers, request.start, data_size)) code = result::bad_address;
  if (code == result::ok && is_by_reference) {
    // Otherwise the reply counts as `result::closed`.
    if (copy_referenced(in, request.rail, fragment(request).take_front(request.size).first)) complete(request);
  } else if (code == result::ok) {
    if (data_size > 0) scatter(in.get_remaining(), request.op->buffers, request.start, copy_shared);
    (request.type == message_type::put_by_reference ? stats_.bytes_zero_copy : stats_.bytes_copied) += request.size;
    complete(request);
  } else if (code == result::denied || code == result::bad_address) {
    request.op->result = code == result::denied ? status::access_denied : status::bad_address;
    complete(request);
  } else if (code != result::closed || !settings_.has_rail_numbers) {
    throw_malformed_access("result {} is invalid for its request", std::to_underlying(code));
  }
  return data_size;
}

copy_access::fragment copy_access::take_pending(bool is_inline_success) noexcept {
  fragment& oldest = pending_.front();
  if (!is_inline_success || oldest.type != message_type::get || oldest.size <= settings_.max_data_size)
    return pending_.pop_front();
  fragment part = oldest;
  part.size = settings_.max_data_size;
  if (oldest.op) {
    oldest.take_front(part.size);
  } else {
    oldest.size -= part.size;
  }
  return part;
}

// A reference is valid until its bulk rail closes, so a main rail has none.
pool_lookup copy_access::find_reference(rail_number rail, const_segment bytes) {
  return bytes.size() >= min_referenced_size && rail != rail_number::main ? export_range(bytes) : pool_lookup();
}

std::size_t copy_access::copy_from_pool(rail_number /*rail*/, pool_reference source, segment /*destination*/) {
  throw_malformed_access("it refers to pool slot {}, but the transport maps no pools", source.slot);
}

bool copy_access::copy_referenced(byte_reader& in, rail_number rail, segment destination) {
  pool_reference source;
  read_fields_once(in, source.slot, source.offset);
  if (rail == rail_number::main) throw_malformed_access("it refers to pool slot {} on a main rail", source.slot);
  const std::size_t copied_size = copy_from_pool(rail, source, destination);
  stats_.bytes_copied += copied_size;
  return copied_size == destination.size();
}

void copy_access::complete(const fragment& finished) {
  WEFT_ASSERT(finished.op->posted >= finished.size);
  finished.op->posted -= finished.size;
  if (finished.op->posted == 0) owner_.on_access_complete(finished.rail, *finished.op);
}

std::size_t copy_access::serve(const_segment message) {
  byte_reader in(message);
  message_type type{};
  rail_number rail = rail_number::main;
  std::uint64_t key = 0;
  std::uint16_t count = 0;
  in(type);
  if (settings_.has_rail_numbers) in(rail);
  read_fields_once(in, key, count);
  const bool is_get = type == message_type::get;
  const bool is_by_reference = type == message_type::put_by_reference;
  if (type != message_type::put && !is_get && !is_by_reference) {
    throw_malformed_access("request type {} is invalid on rail {}", std::to_underlying(type), std::to_underlying(rail));
  }
  if (count > settings_.max_segments)
    throw_malformed_access("segment count {} exceeds limit {}", count, settings_.max_segments);

  // Every segment is validated before any is copied. The array is trivial, so that it is not initialised.
  struct local_range {
    std::byte* data;
    std::size_t size;
  };
  std::array<local_range, max_segments> storage;
  WEFT_ASSERT(settings_.max_segments <= storage.size());
  const std::span ranges(storage.data(), count);
  const remote_access required = is_get ? remote_access::read : remote_access::write;
  result code = owner_.is_rail_open(rail) ? result::ok : result::closed;
  std::optional<grant_view> region;
  std::uint64_t data_size = 0;
  // The offsets in `region` that enclose all segments.
  std::size_t used_start = std::numeric_limits<std::size_t>::max();
  std::size_t used_end = 0;
  for (local_range& range : ranges) {
    std::uint64_t address = 0;
    std::uint32_t size = 0;
    read_fields_once(in, address, size);
    data_size += size;
    if (code != result::ok) continue;
    if (!region) region = owner_.find_region(rail, {address, key}, size, required);
    const auto bytes = region ? region->get_range(address, size, required) : std::nullopt;
    if (!bytes) code = result::denied;
    range = {bytes ? bytes->data() : nullptr, size};
    if (!bytes) continue;
    used_start = std::min<std::size_t>(used_start, address - region->base_address);
    used_end = std::max<std::size_t>(used_end, address - region->base_address + size);
  }
  const bool is_referenceable = type != message_type::put && count == 1 && settings_.max_referenced_size > 0;
  if (is_by_reference && !is_referenceable)
    throw_malformed_access("a put with segment count {} cannot be sent by reference on this transport", count);
  if (const std::size_t limit = is_referenceable ? settings_.max_referenced_size : settings_.max_data_size;
      data_size > limit)
    throw_malformed_access("data size {} exceeds limit {}", data_size, limit);
  if (!in.is_ok() || (data_size == 0 && (type != message_type::put || count > 0)) ||
      in.get_remaining().size() != get_payload_size(type, data_size)) {
    throw_malformed_access("a request has the wrong size: {} bytes for segment count {} and data size {}",
                           message.size(), count, data_size);
  }

  if (code == result::ok && region &&
      (owner_.has_memory_fault(key, *region) ||
       owner_.is_truncated({&region->memory, 1}, {0, used_start}, used_end - used_start))) {
    code = result::bad_address;
  }
  const auto get_first_range = [&] { return segment(ranges.front().data, ranges.front().size); };
  const bool has_reply_data = is_get && code == result::ok;
  pool_lookup source;
  std::size_t unserved_size = 0;
  if (has_reply_data && is_referenceable) {
    if (served_size_ >= data_size)
      throw_malformed_access("a get has shrunk to {} bytes after replies with {}", data_size, served_size_);
    const segment remainder = get_first_range().subspan(served_size_);
    source = find_reference(rail, remainder);
    if (source.is_pending) return 0;
    data_size = source.reference ? remainder.size() : std::min(remainder.size(), settings_.max_data_size);
    unserved_size = remainder.size() - data_size;
    ranges.front() = {remainder.data(), data_size};
  }
  const message_type reply_type = source.reference ? message_type::reply_by_reference : message_type::reply;
  const std::size_t reply_size = reply_header_size + get_payload_size(reply_type, has_reply_data ? data_size : 0);
  std::byte* const reply = reserve(true, reply_size);
  if (!reply) return 0;
  served_size_ = unserved_size > 0 ? served_size_ + data_size : 0;
  std::byte* data = reply + reply_header_size;
  if (source.reference) {
    byte_writer{data}(source.reference->slot, source.reference->offset);
    stats_.bytes_zero_copy += data_size;
  } else if (code == result::ok && is_by_reference) {
    if (!copy_referenced(in, rail, get_first_range())) code = result::closed;
  } else if (code == result::ok) {
    for (const auto [first, size] : ranges) {
      is_get ? write_data(std::exchange(data, data + size), {first, size}) : copy_shared(first, in.read_bytes(size));
    }
    stats_.bytes_copied += data_size;
  }
  byte_writer{reply}(reply_type, code);
  commit(true, reply_size);
  return message.size() + reply_size + (is_by_reference ? data_size : 0);
}

void copy_access::on_message(const_segment message) {
  if (message.empty() || static_cast<message_type>(message.front()) != message_type::reply) return void(serve(message));
  on_reply(message);
  send_all();
}

}  // namespace weft::detail
