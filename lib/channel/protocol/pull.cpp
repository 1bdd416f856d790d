#include "channel/protocol/pull.hpp"

namespace weft::detail::protocol {

partial_pull::partial_pull(pull& parent, std::span<const segment> buffers, std::uint64_t offset, std::uint64_t size)
    : job(traffic_class::pull, transfer::opcode::get, buffers, size), parent_(parent), offset_(offset) {
  parent.partial_pulls_.push_back(*this);
  parent.context_.chunks.start(*this);
}

const rail_state* partial_pull::select_rail(rail_state& main) { return parent_.select_rail(main); }

void partial_pull::resolve_chunk(chunk& part) { parent_.resolve_address(part, offset_ + part.offset); }

void partial_pull::on_chunk_transferred(const chunk& part) {
  parent_.context_.device->on_pull_progress();
  parent_.on_chunk_transferred(part);
}

void partial_pull::on_chunk_dropped(const chunk& /*part*/) noexcept { parent_.context_.device->on_pull_progress(); }

pull::pull(session_context& context, const frame::rendezvous_request& request, std::span<const segment> buffers,
           std::uint64_t& key_request_count, const internal_receive* device_reader)
    : job(traffic_class::pull, transfer::opcode::get, buffers, request.size),
      context_(context),
      message_id_(request.id),
      key_request_count_(key_request_count),
      device_reader_(device_reader) {
  const grant_id grant = request.get_device_grant();
  if (grant != grant_id::none) {
    paths_.front() = {.latest_rail = context_.packets.get_rails().front()->id, .bytes = request.size};
  } else {
    paths_[get_path_index(request.rail)] = {request.rail, request.remote_address};
    if (!device_reader) {
      context_.chunks.start(*this);
      return;
    }
  }
  const remote_range source{
      .grant = grant, .base = request.remote_address, .size = request.size, .rights = remote_access::read};
  device_transport* const transport = context_.host.get_device_transport();
  if (!transport->try_start(*this, source, 0)) context_.chunks.start(*this);
}

void pull::resolve_address(chunk& part, std::uint64_t message_offset) {
  const rma_address start = get_path(part).message_address;
  if (get_path(part).rail == part.rail)
    return context_.chunks.launch_chunk(part, {start.address + message_offset, start.key});
  part.key_request = key_request_id{++key_request_count_};
  context_.packets.write(frame::key_request{*part.key_request, message_id_, part.rail, message_offset,
                                            static_cast<std::uint32_t>(part.size)});
}

chunk* pull::find_waiting_chunk(key_request_id id) const noexcept {
  const auto find_in_job = [id](const job& searched) -> chunk* {
    for (chunk& part : searched.get_chunks()) {
      if (part.key_request == id && !part.launch_time) return &part;
    }
    return nullptr;
  };
  if (chunk* const part = find_in_job(*this)) return part;
  for (const partial_pull& partial : partial_pulls_) {
    if (chunk* const part = find_in_job(partial)) return part;
  }
  return nullptr;
}

bool pull::has_partial_chunks() const noexcept {
  for (const partial_pull& partial : partial_pulls_) {
    if (!partial.get_chunks().empty()) return true;
  }
  return false;
}

void pull::collect_rails(std::vector<rail_id>& rails) const {
  job::collect_rails(rails);
  for (const partial_pull& partial : partial_pulls_) partial.collect_rails(rails);
}

bool pull::on(const frame::key_reply& reply) {
  chunk* part = find_waiting_chunk(reply.id);
  if (!part) return false;
  // A chunk on a main rail is destroyed when its pull stops, so no provider may reference it.
  if (!is_bulk(part->rail)) throw_malformed("key_reply gives a key for main rail {}", std::to_underlying(part->rail));
  if (reply.size > part->size) throw_malformed("key_reply size {} exceeds requested size {}", reply.size, part->size);
  if (reply.size > 0) {
    context_.chunks.truncate_chunk(*part, reply.size);
    context_.chunks.launch_chunk(*part, reply.remote_address);
    return true;
  }
  get_path(*part).rail = part->rail;
  get_path(*part).message_address = reply.remote_address;
  part->key_request.reset();
  const std::uint64_t base = &part->parent_job == this ? 0 : static_cast<partial_pull&>(part->parent_job).offset_;
  resolve_address(*part, base + part->offset);
  return true;
}

bool pull::on(const frame::inline_data& response, const_segment bytes) {
  chunk* part = find_waiting_chunk(response.id);
  if (!part) return false;
  if (bytes.empty() || bytes.size() > part->size)
    throw_malformed("inline_data size {} is outside the range 1 to {}", bytes.size(), part->size);
  part->key_request.reset();
  context_.chunks.fill_chunk(*part, bytes);
  return true;
}

void pull::on_chunk_transferred(const chunk& part) {
  if (part.key_request) context_.packets.write(frame::key_release{*part.key_request});
  get_path(part).latest_rail = part.rail;
  get_path(part).bytes += part.size;
}

void pull::record_stats() {
  for (const path& used_path : paths_) {
    if (used_path.bytes == 0) continue;
    context_.packets.get_stats(used_path.latest_rail).bytes_received += used_path.bytes;
    if (context_.parameters.is_multi_rail)
      context_.packets.write(frame::rail_bytes{used_path.latest_rail, used_path.bytes});
  }
}

}  // namespace weft::detail::protocol
