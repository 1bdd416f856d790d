#include "stress/strict_nic/provider/submission.hpp"

#include <rdma/fi_errno.h>

#include <algorithm>
#include <string>

#include "stress/strict_nic/provider/calls.hpp"
#include "stress/strict_nic/provider/device_memory.hpp"
#include "stress/strict_nic/provider/emulated_provider.hpp"
#include "stress/strict_nic/provider/rules.hpp"

namespace weft::test::strict_nic {
namespace {

struct verb_properties {
  const char* name;
  std::uint64_t local_access;
  std::uint64_t remote_access;
};

const verb_properties& get_verb_properties(verb kind) {
  static constexpr std::array<verb_properties, 4> properties{{{"send", FI_SEND, 0},
                                                              {"read", FI_READ, FI_REMOTE_READ},
                                                              {"write", FI_WRITE, FI_REMOTE_WRITE},
                                                              {"receive", FI_RECV, 0}}};
  return properties[static_cast<std::size_t>(kind)];
}

bool is_remote_access(const request& post_request) { return get_verb_properties(post_request.kind).remote_access != 0; }

bool is_inline(const request& post_request) {
  return (post_request.flags & FI_INJECT) != 0 && (post_request.kind == verb::send || post_request.kind == verb::write);
}

void report_request_violation(const request& post_request, const char* part, const char* fault) {
  report_violation(std::string(part) + "a " + get_verb_properties(post_request.kind).name + " of " +
                   std::to_string(post_request.size()) + " bytes " + fault);
}

bool is_on_the_stack(const void* object) {
  constexpr std::uintptr_t max_stack_depth = 1 << 20;
  return reinterpret_cast<std::uintptr_t>(object) - reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)) <
         max_stack_depth;
}

const char* get_limit_error(const endpoint& source, const request& post_request) {
  const memory_requirements& limits = get_rules().memory;
  if (post_request.segments.size() > std::min(limits.iov_limit, std::tuple_size_v<region_references>))
    return "has more buffers than iov_limit";
  if (is_remote_access(post_request) && post_request.remote_iovs.size() != 1)
    return "has an rma_iov_count other than 1";
  if (post_request.size() > limits.max_message_size) return "is longer than max_msg_size";
  if (is_inline(post_request) && post_request.size() > source.inject_size) return "is longer than inject_size";
  return nullptr;
}

const char* get_local_buffer_error(const endpoint& source, const region* memory, const iovec& segment, verb kind) {
  if (!memory) return "has no descriptor of an open registration";
  if (memory->owner_domain != source.owner_domain) return "has the descriptor of another domain";
  if (memory->bound_to != &source.handle->fid && get_rules().has_mr_mode(FI_MR_ENDPOINT))
    return "is not bound to its endpoint";
  return memory->get_access_error(reinterpret_cast<std::uintptr_t>(segment.iov_base), segment.iov_len,
                                  get_verb_properties(kind).local_access);
}

/// Without NIC emulation, the target is in this process and the provider expects an offset.
ssize_t submit_with_requirements(endpoint& source, request post_request) {
  if (!is_remote_access(post_request)) return forward_request(source, post_request);
  fi_rma_iov remote_iov = post_request.remote_iovs.front();
  const region* target = find_region_by_key(remote_iov.key);
  if (!target) return -FI_EACCES;
  if (get_rules().has_mr_mode(FI_MR_VIRT_ADDR)) remote_iov.addr -= target->start;
  if (const char* fault = target->get_access_error(target->start + remote_iov.addr, remote_iov.len,
                                                   get_verb_properties(post_request.kind).remote_access)) {
    report_request_violation(post_request, "the target of ", fault);
  }
  post_request.remote_iovs = {&remote_iov, 1};
  return forward_request(source, post_request);
}

/// Returns null if the peer's NIC would deny the access.
const region* find_target_region(const endpoint& peer, const request& post_request) {
  const fi_rma_iov& remote_iov = post_request.remote_iovs.front();
  const region* target = find_region_by_key(remote_iov.key);
  const bool is_usable = target && target->owner_domain == peer.owner_domain &&
                         !target->get_access_error(remote_iov.addr, post_request.size(),
                                                   get_verb_properties(post_request.kind).remote_access);
  return is_usable ? target : nullptr;
}

/// Returns null for a call that has no completion.
post* create_post_record(endpoint& source, const request& post_request, region_references&& memory) {
  if (post_request.is_inject_call) return nullptr;
  endpoint::direction_state& direction = source.get_direction(post_request.kind);
  post& record = direction.queue->allocate_post();
  record.owner = &source;
  record.kind = post_request.kind;
  record.size = post_request.size();
  record.memory = std::move(memory);
  record.is_silent = direction.is_selective && (post_request.flags & FI_COMPLETION) == 0;
  record.entry.op_context = post_request.context;
  record.entry.flags =
      get_verb_properties(post_request.kind).local_access | (is_remote_access(post_request) ? FI_RMA : FI_MSG);
  source.posts.push_back(record);
  ++direction.outstanding;
  return &record;
}

/// Completes a post that must fail or is a late write. Returns whether it did.
bool try_complete_immediately(endpoint& source, const request& post_request, post* record) {
  const endpoint* peer = is_remote_access(post_request) ? source.wire.get_peer() : nullptr;
  const region* target = peer ? find_target_region(*peer, post_request) : nullptr;
  const bool is_denied = peer && !target;
  const bool has_injected_fault = record && source.next_fault && source.next_fault->kind == post_request.kind;
  const bool is_late = target && post_request.kind == verb::write && (post_request.flags & FI_REMOTE_CQ_DATA) == 0 &&
                       get_rules().nic && get_rules().nic->late_writes;
  if (!source.has_failed && !is_denied && !has_injected_fault && !is_late) return false;

  // Collect earlier completions first: the injected fault may apply to one of them.
  if (is_denied || has_injected_fault) source.collect_completions();
  completion_queue& queue = *source.get_direction(post_request.kind).queue;
  if (source.has_failed) {
    if (record) queue.complete(*record, verbs_status::flushed);
  } else if (is_denied || has_injected_fault) {
    source.fail(record, has_injected_fault ? source.next_fault->status : verbs_status::remote_access_error);
  } else {
    source.writes.defer_write(*target, post_request.remote_iovs.front().addr + target->alias_offset,
                              post_request.segments);
    if (record) queue.complete(*record);
  }
  queue.wake();
  return true;
}

ssize_t submit_to_nic(endpoint& source, request post_request, region_references&& memory) {
  const endpoint::direction_state& direction = source.get_direction(post_request.kind);
  if (!direction.queue) return -FI_ENOCQ;
  if (post_request.kind == verb::write && (post_request.flags & (FI_DELIVERY_COMPLETE | FI_COMMIT_COMPLETE)) != 0) {
    report_request_violation(post_request, "", "requests FI_DELIVERY_COMPLETE, which a NIC does not support");
  }
  if (direction.outstanding >= direction.size) return -FI_EAGAIN;
  std::array<iovec, std::tuple_size_v<region_references>> aliases{};
  for (std::size_t index = 0; index < post_request.segments.size(); ++index) {
    const auto [start, size] = post_request.segments[index];
    const std::uintptr_t alias_offset = memory[index] ? memory[index]->alias_offset : 0;
    aliases[index] = {reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(start) + alias_offset), size};
  }
  post_request.segments = std::span(aliases).first(post_request.segments.size());
  post* record = create_post_record(source, post_request, std::move(memory));
  if (try_complete_immediately(source, post_request, record)) return 0;

  if (post_request.kind != verb::receive) source.writes.apply_all();
  // A NIC's write completes when the peer has received it. By default tcp completes it once it is in the socket.
  if (post_request.kind == verb::write) post_request.flags |= FI_DELIVERY_COMPLETE;
  post_request.context = record;
  if (const ssize_t result = forward_request(source, post_request); result != 0) {
    if (record) direction.queue->release_post(*record);
    return result;
  }
  if (post_request.kind == verb::send) source.wire.on_send(post_request.size());
  if (!record) return 0;
  record->is_in_flight = true;
  if (post_request.kind == verb::read) ++source.reads_in_flight;
  post_request.kind == verb::receive ? source.wire.on_receive(*record) : direction.queue->count_completion(*record);
  return 0;
}

}  // namespace

std::optional<region_references> check_buffers(const endpoint& source, const request& post_request) {
  if (const char* fault = get_limit_error(source, post_request)) {
    report_request_violation(post_request, "", fault);
    return std::nullopt;
  }
  if (get_rules().memory.async_iov && post_request.segments.size() > 1 &&
      is_on_the_stack(post_request.segments.data())) {
    report_request_violation(post_request, "the iovec array of ",
                             "is on the stack, but FI_ASYNC_IOV needs it until the completion");
  }
  const auto is_on_device = [](const iovec& segment) { return map_device_range(segment.iov_base, segment.iov_len); };
  if (is_inline(post_request) && std::ranges::any_of(post_request.segments, is_on_device)) {
    report_request_violation(post_request, "a buffer of ", "is device memory, which cannot be injected");
    return std::nullopt;
  }
  region_references used;
  if (!get_rules().has_mr_mode(FI_MR_LOCAL) || is_inline(post_request)) return used;
  for (std::size_t index = 0; index < post_request.segments.size(); ++index) {
    const iovec& segment = post_request.segments[index];
    if (segment.iov_len == 0 && source.owner_domain->is_nic) continue;
    used[index] = find_region_by_descriptor(post_request.descriptors ? post_request.descriptors[index] : nullptr);
    if (const char* fault = get_local_buffer_error(source, used[index].get(), segment, post_request.kind)) {
      report_request_violation(post_request, "a buffer of ", fault);
      if (is_on_device(segment)) return std::nullopt;
    }
  }
  return used;
}

ssize_t submit(endpoint& source, const request& post_request) {
  const global_lock lock;
  std::optional<region_references> memory = check_buffers(source, post_request);
  if (!memory) return -FI_EINVAL;
  if (get_emulated_provider()) return submit_emulated(source, post_request);
  return source.owner_domain->is_nic ? submit_to_nic(source, post_request, std::move(*memory))
                                     : submit_with_requirements(source, post_request);
}

}  // namespace weft::test::strict_nic
