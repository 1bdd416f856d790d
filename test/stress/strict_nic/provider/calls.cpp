#include "stress/strict_nic/provider/calls.hpp"

#include <rdma/fi_errno.h>

#include "stress/strict_nic/provider/emulated_provider.hpp"
#include "stress/strict_nic/provider/submission.hpp"

namespace weft::test::strict_nic {
namespace {

using std::size_t;
using std::uint64_t;

/// For the post functions that take no flags and at most one remote address.
ssize_t post_with_default_flags(fid_ep* object, request post_request, uint64_t address = 0, uint64_t key = 0) {
  endpoint& source = endpoint::from_fid(object);
  const fi_rma_iov remote_iov{address, post_request.size(), key};
  if (post_request.kind == verb::read || post_request.kind == verb::write) post_request.remote_iovs = {&remote_iov, 1};
  post_request.flags |= post_request.is_inject_call ? FI_INJECT : source.get_direction(post_request.kind).default_flags;
  return submit(source, post_request);
}

iovec make_iovec(const void* start, size_t size) { return {const_cast<void*>(start), size}; }

template <verb Kind, class Buffer>
ssize_t post_buffer_message(fid_ep* object, Buffer start, size_t size, void* descriptor, fi_addr_t peer,
                            void* context) {
  const iovec segment = make_iovec(start, size);
  return post_with_default_flags(object, {Kind, {&segment, 1}, &descriptor, peer, context});
}

template <verb Kind>
ssize_t post_vector_message(fid_ep* object, const iovec* segments, void** descriptors, size_t count, fi_addr_t peer,
                            void* context) {
  return post_with_default_flags(object, {Kind, {segments, count}, descriptors, peer, context});
}

template <verb Kind>
ssize_t post_struct_message(fid_ep* object, const fi_msg* message, uint64_t flags) {
  return submit(endpoint::from_fid(object), {Kind,
                                             {message->msg_iov, message->iov_count},
                                             message->desc,
                                             message->addr,
                                             message->context,
                                             flags,
                                             message->data});
}

ssize_t send_with_data(fid_ep* object, const void* start, size_t size, void* descriptor, uint64_t data, fi_addr_t peer,
                       void* context) {
  const iovec segment = make_iovec(start, size);
  return post_with_default_flags(object,
                                 {verb::send, {&segment, 1}, &descriptor, peer, context, FI_REMOTE_CQ_DATA, data});
}

template <verb Kind, class Buffer>
ssize_t post_buffer_access(fid_ep* object, Buffer start, size_t size, void* descriptor, fi_addr_t peer,
                           uint64_t address, uint64_t key, void* context) {
  const iovec segment = make_iovec(start, size);
  return post_with_default_flags(object, {Kind, {&segment, 1}, &descriptor, peer, context}, address, key);
}

template <verb Kind>
ssize_t post_vector_access(fid_ep* object, const iovec* segments, void** descriptors, size_t count, fi_addr_t peer,
                           uint64_t address, uint64_t key, void* context) {
  return post_with_default_flags(object, {Kind, {segments, count}, descriptors, peer, context}, address, key);
}

template <verb Kind>
ssize_t post_struct_access(fid_ep* object, const fi_msg_rma* message, uint64_t flags) {
  const std::span segments(message->msg_iov, message->iov_count);
  const std::span remote_iovs(message->rma_iov, message->rma_iov_count);
  return submit(endpoint::from_fid(object),
                {Kind, segments, message->desc, message->addr, message->context, flags, message->data, remote_iovs});
}

ssize_t write_with_data(fid_ep* object, const void* start, size_t size, void* descriptor, uint64_t data, fi_addr_t peer,
                        uint64_t address, uint64_t key, void* context) {
  const iovec segment = make_iovec(start, size);
  return post_with_default_flags(
      object, {verb::write, {&segment, 1}, &descriptor, peer, context, FI_REMOTE_CQ_DATA, data}, address, key);
}

/// `RemoteAddress` is an address and a key, or empty.
template <verb Kind, uint64_t Flags, class... RemoteAddress>
ssize_t inject_with_data(fid_ep* object, const void* start, size_t size, uint64_t data, fi_addr_t peer,
                         RemoteAddress... remote_iov) {
  const iovec segment = make_iovec(start, size);
  return post_with_default_flags(
      object,
      {.kind = Kind, .segments = {&segment, 1}, .peer = peer, .flags = Flags, .data = data, .is_inject_call = true},
      remote_iov...);
}

template <verb Kind, class... RemoteAddress>
ssize_t inject(fid_ep* object, const void* start, size_t size, fi_addr_t peer, RemoteAddress... remote_iov) {
  return inject_with_data<Kind, 0>(object, start, size, 0, peer, remote_iov...);
}

/// NICs have no tagged operations, so only the buffers are checked.
template <verb Kind, auto Entry>
ssize_t post_struct_tagged(fid_ep* object, const fi_msg_tagged* message, uint64_t flags) {
  const global_lock lock;
  const endpoint& source = endpoint::from_fid(object);
  if (get_emulated_provider() && (message->tag | message->ignore) > get_emulated_provider()->max_tag) return -FI_EINVAL;
  if (!check_buffers(
          source,
          {Kind, {message->msg_iov, message->iov_count}, message->desc, message->addr, message->context, flags})) {
    return -FI_EINVAL;
  }
  return (source.tagged_ops.real->*Entry)(object, message, flags);
}

ssize_t forward_inject(endpoint& source, const request& post_request) {
  const auto [start, size] = post_request.segments.front();
  const bool has_data = (post_request.flags & FI_REMOTE_CQ_DATA) != 0;
  if (post_request.kind == verb::send) {
    return has_data ? source.msg_ops.real->injectdata(source.handle, start, size, post_request.data, post_request.peer)
                    : source.msg_ops.real->inject(source.handle, start, size, post_request.peer);
  }
  const fi_rma_iov& remote_iov = post_request.remote_iovs.front();
  return has_data ? source.rma_ops.real->injectdata(source.handle, start, size, post_request.data, post_request.peer,
                                                    remote_iov.addr, remote_iov.key)
                  : source.rma_ops.real->inject(source.handle, start, size, post_request.peer, remote_iov.addr,
                                                remote_iov.key);
}

}  // namespace

void intercept_posts(endpoint& self, uint64_t capabilities) {
  fi_ops_msg& messages = self.msg_ops.apply(self.handle->msg);
  messages.recv = post_buffer_message<verb::receive, void*>;
  messages.recvv = post_vector_message<verb::receive>;
  messages.recvmsg = post_struct_message<verb::receive>;
  messages.send = post_buffer_message<verb::send, const void*>;
  messages.sendv = post_vector_message<verb::send>;
  messages.sendmsg = post_struct_message<verb::send>;
  messages.senddata = send_with_data;
  messages.inject = inject<verb::send>;
  messages.injectdata = inject_with_data<verb::send, FI_REMOTE_CQ_DATA>;

  fi_ops_rma& remote = self.rma_ops.apply(self.handle->rma);
  remote.read = post_buffer_access<verb::read, void*>;
  remote.readv = post_vector_access<verb::read>;
  remote.readmsg = post_struct_access<verb::read>;
  remote.write = post_buffer_access<verb::write, const void*>;
  remote.writev = post_vector_access<verb::write>;
  remote.writemsg = post_struct_access<verb::write>;
  remote.writedata = write_with_data;
  remote.inject = inject<verb::write, uint64_t, uint64_t>;
  remote.injectdata = inject_with_data<verb::write, FI_REMOTE_CQ_DATA, uint64_t, uint64_t>;

  if ((capabilities & FI_TAGGED) == 0) return;
  fi_ops_tagged& tagged = self.tagged_ops.apply(self.handle->tagged);
  tagged.sendmsg = post_struct_tagged<verb::send, &fi_ops_tagged::sendmsg>;
  tagged.recvmsg = post_struct_tagged<verb::receive, &fi_ops_tagged::recvmsg>;
}

ssize_t forward_request(endpoint& source, const request& post_request) {
  if (post_request.is_inject_call) return forward_inject(source, post_request);
  const auto& [kind, segments, descriptors, peer, context, flags, data, remote_iovs, is_inject_call] = post_request;
  if (kind == verb::send || kind == verb::receive) {
    const fi_msg message{segments.data(), descriptors, segments.size(), peer, context, data};
    return (kind == verb::send ? source.msg_ops.real->sendmsg : source.msg_ops.real->recvmsg)(source.handle, &message,
                                                                                              flags);
  }
  const fi_msg_rma message{segments.data(),    descriptors,        segments.size(), peer,
                           remote_iovs.data(), remote_iovs.size(), context,         data};
  return (kind == verb::read ? source.rma_ops.real->readmsg : source.rma_ops.real->writemsg)(source.handle, &message,
                                                                                             flags);
}

}  // namespace weft::test::strict_nic
