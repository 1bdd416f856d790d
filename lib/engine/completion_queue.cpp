#include "engine/completion_queue.hpp"

#include <array>
#include <utility>

#include "engine/domain.hpp"
#include "engine/engine.hpp"
#include "ofi/quirks/provider_sockets.hpp"

namespace weft::detail {
namespace {

static_assert(sizeof(completion_context::provider_context) == sizeof(fi_context2));

constexpr std::size_t batch_size = 64;
// Above this endpoint count, the poll loop reads the clock after each poll.
constexpr std::size_t many_endpoints_threshold = 32;
// Under `poll_visits_all_endpoints`, this bounds the duration of a poll: closing a socket takes the provider about
// 50 us. A lower limit would cost memory, about 500 KiB for each queue.
constexpr std::size_t max_endpoints_per_queue = 256;
// Keeps the empty polls of a queue with little traffic on the fast path.
constexpr std::uint64_t entries_before_speculation = 32;

// Under FI_RX_CQ_DATA, a peer's write with remote data consumes a receive. `entry.len` is then the length of the write,
// and the receive buffer is unchanged.
std::size_t get_received_size(const auto& entry) noexcept {
  if ((entry.flags & FI_REMOTE_WRITE) != 0) [[unlikely]] {
    return 0;
  }
  return entry.len;
}

}  // namespace

completion_queue::completion_queue(engine& owner, domain& parent_domain, std::size_t capacity)
    : wait_source(owner, source_kind::data),
      domain_(parent_domain),
      is_tagged_((parent_domain.get_info().caps & FI_TAGGED) != 0),
      capacity_(capacity) {
  if (!is_tagged_ && parent_domain.get_traits().polls_sockets_with_epoll) {
    ofi::speculative_poller::install_wrappers();
    speculation_start_entry_ = entries_before_speculation;
  }
  fi_cq_attr attributes{.size = capacity,
                        .format = is_tagged_ ? FI_CQ_FORMAT_TAGGED : FI_CQ_FORMAT_MSG,
                        .wait_obj = parent_domain.get_traits().can_sleep ? FI_WAIT_FD : FI_WAIT_NONE};

  handle_ = ofi::open_handle<fid_cq>("open a completion queue", [&](auto out) {
    const int result = fi_cq_open(&parent_domain.native_handle(), &attributes, out, nullptr);
    if (result != -FI_ENOSYS) return result;
    attributes.wait_obj = FI_WAIT_NONE;
    return fi_cq_open(&parent_domain.native_handle(), &attributes, out, nullptr);
  });
  if (attributes.wait_obj == FI_WAIT_FD) set_wait_object(parent_domain.get_fabric(), native_handle());
  if (parent_domain.get_traits().signals_each_completion) signal_fd_ = ofi::remove_completion_signal(get_descriptor());
}

bool completion_queue::reserve(std::size_t entries) noexcept {
  if (domain_.get_traits().cq_can_overrun && reserved_entries_ + entries > capacity_) return false;
  if (domain_.get_traits().poll_visits_all_endpoints && reserved_entries_ >= max_endpoints_per_queue * entries)
    return false;
  // Some providers visit every endpoint in each poll.
  if (reserved_entries_ > 0)
    scale_min_poll_duration(static_cast<double>(reserved_entries_ + entries) / static_cast<double>(reserved_entries_));
  reserved_entries_ += entries;
  has_slow_polls_ = reserved_entries_ > many_endpoints_threshold * entries;
  return true;
}

void completion_queue::release(std::size_t entries, std::shared_ptr<void> contexts) {
  WEFT_ASSERT(entries <= reserved_entries_);
  retired_reservations_.push_back({entries, entries_read_ + reserved_entries_ + batch_size, std::move(contexts)});
  needs_slow_path_ = true;
  wake();
}

void completion_queue::drain() {
  postpone_speculation();
  // Reposted receives could keep the queue from ever becoming empty.
  const std::uint64_t entry_limit = entries_read_ + reserved_entries_;
  while (entries_read_ < entry_limit && read()) {
  }
  wake();
}

void completion_queue::defer_until_drained(task& deferred) noexcept {
  if (deferred.is_linked()) return;
  postpone_speculation();
  next_drain_tasks_.push_back(deferred);
  needs_slow_path_ = true;
  wake();
}

void completion_queue::release_tasks(bool is_empty) noexcept {
  if (!is_empty && !drain_tasks_.empty() && entries_read_ < drained_at_entry_) return;
  if (is_empty) drain_tasks_.splice_back(next_drain_tasks_);
  while (task* deferred = drain_tasks_.front()) engine_.defer_throttled(*deferred);
  drain_tasks_.splice_back(next_drain_tasks_);
  drained_at_entry_ = entries_read_ + reserved_entries_ + batch_size;
}

void completion_queue::make_progress(std::size_t socket_count) noexcept {
  constexpr std::size_t sockets_per_poll = 64;
  for (std::size_t polls_left = 2 + socket_count / sockets_per_poll; polls_left > 0; --polls_left) {
    ofi::clear_errno();
    fi_cq_read(handle_.get(), nullptr, 0);
  }
}

bool completion_queue::read() {
  ++poll_count_;
  if (needs_slow_path_) [[unlikely]] {
    return read_slow_path();
  }
  const long count = read_untagged(false);
  if (count > 0) {
    entries_read_ += static_cast<std::uint64_t>(count);
    return true;
  }
  if (count == -FI_EAVAIL) return read_slow_path();
  if (entries_read_ >= speculation_start_entry_) needs_slow_path_ = is_spinning_ = true;
  return false;
}

void completion_queue::postpone_speculation() noexcept {
  poller_.reset_prediction();
  if (speculation_start_entry_ != no_speculation) speculation_start_entry_ = entries_read_ + entries_before_speculation;
}

// After a sleep, any socket may be the one that is ready.
bool completion_queue::try_sleep() {
  postpone_speculation();
  return wait_source::try_sleep();
}

bool completion_queue::read_slow_path() {
  if (is_disabled_) return false;
  const bool had_retired_reservations = !retired_reservations_.empty();
  long count = is_tagged_ ? read_tagged() : read_untagged(is_spinning_);
  if (count == -FI_EAVAIL) count = read_errors();
  if (count > 0) entries_read_ += static_cast<std::uint64_t>(count);
  release_tasks(count <= 0);

  const bool empty = count == -FI_EAGAIN && had_retired_reservations;
  while (!retired_reservations_.empty() && (empty || entries_read_ >= retired_reservations_.front().release_at_entry)) {
    reserved_entries_ -= retired_reservations_.front().entries;
    retired_reservations_.pop_front();
  }
  if (!drain_tasks_.empty()) wake();
  is_spinning_ = count <= 0 && entries_read_ >= speculation_start_entry_;
  needs_slow_path_ = is_tagged_ || is_spinning_ || !retired_reservations_.empty() || !drain_tasks_.empty();
  return count > 0;
}

[[gnu::always_inline]] inline long completion_queue::read_untagged(bool may_speculate) {
  std::array<fi_cq_msg_entry, batch_size> entries;
  ofi::clear_errno();
  const auto read_entries = [&] { return fi_cq_read(handle_.get(), entries.data(), entries.size()); };
  const long count = may_speculate ? poller_.poll(read_entries) : read_entries();
  if (count <= 0) return count;
  completion result;
  const fi_cq_msg_entry* entry = entries.data();
  do {
    result.size = get_received_size(*entry);
    dispatch(entry->op_context, result);
  } while (++entry != entries.data() + count);
  return count;
}

long completion_queue::read_tagged() {
  if (read_guard_ && !read_guard_->before_read()) return -FI_EAGAIN;
  std::array<fi_cq_tagged_entry, batch_size> entries;
  std::array<fi_addr_t, batch_size> senders;
  if (reads_source_addresses_) senders.fill(FI_ADDR_NOTAVAIL);
  ofi::clear_errno();
  const long count = reads_source_addresses_
                         ? fi_cq_readfrom(handle_.get(), entries.data(), entries.size(), senders.data())
                         : fi_cq_read(handle_.get(), entries.data(), entries.size());
  if (read_guard_) read_guard_->after_read();
  for (std::size_t index = 0; std::cmp_less(index, count); ++index) {
    const auto& entry = entries[index];
    const fi_addr_t sender = reads_source_addresses_ ? senders[index] : FI_ADDR_NOTAVAIL;
    dispatch(entry.op_context, {.size = get_received_size(entry), .tag = entry.tag, .sender = sender});
  }
  return count;
}

// A mass disconnect queues thousands of consecutive errors, and reading one needs no poll.
long completion_queue::read_errors() {
  long count = 0;
  while (std::cmp_less(count, batch_size) && read_error()) ++count;
  return count;
}

bool completion_queue::read_error() {
  // Newer libfabric versions have a longer entry, and some write all of it.
  struct {
    fi_cq_err_entry entry;
    std::array<std::uint64_t, 4> newer_fields;
  } error{};
  const long count = fi_cq_readerr(handle_.get(), &error.entry, 0);
  if (count <= 0) return false;
  const auto& entry = error.entry;
  const char* reason = ofi::is_nic_fault(entry, domain_.get_traits())
                           ? fi_cq_strerror(handle_.get(), entry.prov_errno, nullptr, nullptr, 0)
                           : nullptr;
  dispatch(entry.op_context, {.result = ofi::get_transfer_status(entry, domain_.get_traits()),
                              .size = entry.len,
                              .tag = entry.tag,
                              .reason = reason});
  return true;
}

void completion_queue::dispatch(void* context, const completion& entry) {
  // A peer's write with remote data has no context, nor do some rxm errors.
  if (!context) return;
  auto& posted = *static_cast<completion_context*>(context);
  if (posted.handler) posted.handler->on_completion(posted, entry);
}

}  // namespace weft::detail
