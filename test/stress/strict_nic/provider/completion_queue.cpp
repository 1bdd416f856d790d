#include "stress/strict_nic/provider/completion_queue.hpp"

#include <rdma/fi_errno.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <string>
#include <utility>

#include "stress/strict_nic/provider/endpoint.hpp"
#include "stress/strict_nic/provider/rules.hpp"

namespace weft::test::strict_nic {
namespace {

constexpr std::size_t default_queue_size = 1024;

std::vector<const completion_queue*>& get_open_queues() {
  return get_singleton<std::vector<const completion_queue*>>();
}

/// Each format is a prefix of the next.
std::size_t get_entry_size(fi_cq_format format) {
  if (format == FI_CQ_FORMAT_MSG) return sizeof(fi_cq_msg_entry);
  if (format == FI_CQ_FORMAT_DATA) return sizeof(fi_cq_data_entry);
  return format == FI_CQ_FORMAT_TAGGED ? sizeof(fi_cq_tagged_entry) : sizeof(fi_cq_entry);
}

/// The libibverbs texts for the status codes of a reliable connection.
const char* get_status_text(int status) {
  constexpr auto status_texts = std::to_array<std::pair<int, const char*>>({{0, "success"},
                                                                            {1, "local length error"},
                                                                            {2, "local QP operation error"},
                                                                            {4, "local protection error"},
                                                                            {5, "Work Request Flushed Error"},
                                                                            {7, "bad response error"},
                                                                            {8, "local access error"},
                                                                            {9, "remote invalid request error"},
                                                                            {10, "remote access error"},
                                                                            {11, "remote operation error"},
                                                                            {12, "transport retry counter exceeded"},
                                                                            {13, "RNR retry counter exceeded"},
                                                                            {19, "fatal error"},
                                                                            {20, "response timeout error"},
                                                                            {21, "general error"}});
  for (const auto& [number, text] : status_texts) {
    if (number == status) return text;
  }
  return "unknown";
}

const char* describe_status(fid_cq* /*queue*/, int status, const void* /*data*/, char* text, std::size_t capacity) {
  if (text == nullptr || capacity == 0) return get_status_text(status);
  std::snprintf(text, capacity, "%s", get_status_text(status));
  return text;
}

}  // namespace

int completion_queue::open(fid_domain* parent, fi_cq_attr* attributes, fid_cq** opened, void* context) {
  fi_cq_attr tagged_attributes = *attributes;
  tagged_attributes.format = FI_CQ_FORMAT_TAGGED;
  const int result = domain::from_fid(parent).domain_ops.real->cq_open(parent, &tagged_attributes, opened, context);
  if (result != 0) return result;

  auto* self = new completion_queue;
  self->handle_ = *opened;
  self->size_ = attributes->size != 0 ? attributes->size : default_queue_size;
  self->entry_size_ = get_entry_size(attributes->format);
  self->can_wait_ = attributes->wait_obj != FI_WAIT_NONE;
  self->base_ops.apply((*opened)->fid.ops).close = close;
  fi_ops_cq& cq_ops = self->cq_ops_.apply((*opened)->ops);
  cq_ops.read = [](fid_cq* queue, void* entries, std::size_t count) { return read(queue, entries, count, nullptr); };
  cq_ops.readfrom = read;
  cq_ops.sread = [](fid_cq* queue, void* entries, std::size_t count, const void* condition, int timeout) {
    return wait_and_read(queue, entries, count, nullptr, condition, timeout);
  };
  cq_ops.sreadfrom = wait_and_read;
  cq_ops.readerr = read_error;
  cq_ops.strerror = describe_status;
  const global_lock lock;
  get_open_queues().push_back(self);
  return 0;
}

completion_queue* completion_queue::find(const fid* object) {
  return object->ops->close == close ? &from_fid(object) : nullptr;
}

int completion_queue::close(fid* object) {
  const global_lock lock;
  const completion_queue* self = &from_fid(object);
  const int result = self->base_ops.real->close(object);
  if (result != 0) return result;
  std::erase(get_open_queues(), self);
  delete self;
  return 0;
}

post& completion_queue::allocate_post() {
  if (free_records_.empty()) return records_.emplace_back();
  post& record = free_records_.front();
  free_records_.pop_front();
  return record;
}

void completion_queue::release_post(post& done) {
  if (done.is_counted) --unread_count_;
  if (done.owner != nullptr) --done.owner->get_direction(done.kind).outstanding;
  std::destroy_at(&done);
  free_records_.push_front(*std::construct_at(&done));
}

void completion_queue::count_completion(post& pending) {
  if (pending.is_silent || std::exchange(pending.is_counted, true)) return;
  if (++unread_count_ == size_ + 1) {
    report_violation("a completion queue of size " + std::to_string(size_) + " is overrun by unread completions");
  }
}

void completion_queue::complete(post& done, int status) {
  if (status == 0 && done.is_silent) return release_post(done);
  done.is_silent = false;
  done.status = status;
  if (status != 0) done.error = status == verbs_status::flushed ? FI_ECANCELED : FI_EIO;
  count_completion(done);
  done.queue_hook.unlink();
  ready_.push_back(done);
}

void completion_queue::collect_completions() {
  std::array<fi_cq_tagged_entry, 64> entries;
  for (bool may_have_more = true; may_have_more;) {
    errno = 0;  // tcp reports the current errno as the cause of a disconnect.
    const ssize_t count = cq_ops_.real->readfrom(handle_, entries.data(), entries.size(), nullptr);
    for (std::size_t index = 0; std::cmp_less(index, count); ++index) process_entry(entries[index], 0);
    may_have_more = count == -FI_EAVAIL ? collect_error() : std::cmp_equal(count, entries.size());
  }
}

bool completion_queue::collect_error() {
  // Newer versions of libfabric have a longer entry, and some write all of it.
  struct {
    fi_cq_err_entry entry;
    std::array<std::uint64_t, 4> newer_fields;
  } failed{};
  if (cq_ops_.real->readerr(handle_, &failed.entry, 0) <= 0) return false;
  process_entry({.op_context = failed.entry.op_context},
                failed.entry.err == FI_ETRUNC ? verbs_status::local_length_error : verbs_status::flushed);
  return true;
}

void completion_queue::process_entry(const fi_cq_tagged_entry& entry, int status) {
  if (entry.op_context == nullptr) {
    if (status != 0) return;
    post& remote_write = allocate_post();  // The completion of a peer's write with data.
    remote_write.entry = entry;
    return complete(remote_write);
  }
  post& done = *static_cast<post*>(entry.op_context);
  // tcp 1.17 reports a read twice if its endpoint closes while the response is arriving.
  if (!std::exchange(done.is_in_flight, false)) return;
  done.entry.flags |= entry.flags;
  done.entry.len = entry.len;
  done.entry.data = entry.data;
  if (done.owner == nullptr) return complete(done, status);
  done.owner->complete_post(done, status);
}

void completion_queue::wake() {
  if (can_wait_ && has_entries()) cq_ops_.real->signal(handle_);
}

ssize_t completion_queue::copy_entries(void* entries, std::size_t count, fi_addr_t* senders) {
  if (ready_.empty()) return -FI_EAGAIN;
  if (count > 0 && ready_.front().error != 0) return -FI_EAVAIL;
  std::size_t copied_count = 0;
  for (; copied_count < count && has_entries() && ready_.front().error == 0; ++copied_count) {
    std::memcpy(static_cast<char*>(entries) + copied_count * entry_size_, &ready_.front().entry, entry_size_);
    if (senders != nullptr) senders[copied_count] = FI_ADDR_NOTAVAIL;
    release_post(ready_.front());
  }
  return static_cast<ssize_t>(copied_count);
}

ssize_t completion_queue::read(fid_cq* queue, void* entries, std::size_t count, fi_addr_t* senders) {
  const global_lock lock;
  completion_queue& self = from_fid(queue);
  if (global_lock::is_nested()) return self.cq_ops_.real->readfrom(queue, entries, count, senders);
  self.collect_completions();
  return self.copy_entries(entries, count, senders);
}

ssize_t completion_queue::wait_and_read(fid_cq* queue, void* entries, std::size_t count, fi_addr_t* senders,
                                        const void* condition, int timeout) {
  const global_lock lock;
  completion_queue& self = from_fid(queue);
  if (!self.has_entries()) {
    global_lock::call_unlocked(
        [&] { return self.cq_ops_.real->sreadfrom(queue, nullptr, 0, nullptr, condition, timeout); });
  }
  self.collect_completions();
  return self.copy_entries(entries, count, senders);
}

ssize_t completion_queue::read_error(fid_cq* queue, fi_cq_err_entry* entry, std::uint64_t /*flags*/) {
  const global_lock lock;
  completion_queue& self = from_fid(queue);
  if (!self.has_entries() || self.ready_.front().error == 0) return -FI_EAGAIN;
  post& failed = self.ready_.front();
  *entry = {.op_context = failed.entry.op_context,
            .flags = failed.entry.flags,
            .err = failed.error,
            .prov_errno = failed.status,
            .err_data = entry->err_data};
  self.release_post(failed);
  return 1;
}

std::vector<std::size_t> get_queue_sizes() {
  const global_lock lock;
  std::vector<std::size_t> sizes;
  for (const completion_queue* queue : get_open_queues()) sizes.push_back(queue->size());
  return sizes;
}

}  // namespace weft::test::strict_nic
