#include "stress/strict_nic/provider/late_writes.hpp"

#include <algorithm>

#include "stress/strict_nic/provider/interposer.hpp"

namespace weft::test::strict_nic {
namespace {

auto& get_nonempty_queues() {
  return get_singleton<boost::intrusive::list<late_writes, boost::intrusive::constant_time_size<false>>>();
}

}  // namespace

void late_writes::defer_write(const region& target, std::uintptr_t address, std::span<const iovec> segments) {
  pending_.push_back({&target, address});
  std::vector<std::byte>& copy = pending_.back().bytes;
  for (const iovec& segment : segments) {
    const auto* start = static_cast<const std::byte*>(segment.iov_base);
    copy.insert(copy.end(), start, start + segment.iov_len);
  }
  if (!is_linked()) get_nonempty_queues().push_back(*this);
}

std::size_t late_writes::get_pending_bytes() const {
  std::size_t total = 0;
  for (const write& pending_write : pending_) total += pending_write.bytes.size();
  return total;
}

void late_writes::apply_all_for_region(const region& target) {
  for (auto next = get_nonempty_queues().begin(); next != get_nonempty_queues().end();) {
    late_writes& queue = *next++;
    const auto last = std::ranges::find(queue.pending_.rbegin(), queue.pending_.rend(), &target, &write::target);
    queue.apply_first(static_cast<std::size_t>(queue.pending_.rend() - last));
  }
}

void late_writes::apply_first(std::size_t count) {
  if (count == 0) return;
  for (const write& pending_write : std::span(pending_).first(count)) {
    std::ranges::copy(pending_write.bytes, reinterpret_cast<std::byte*>(pending_write.address));
  }
  pending_.erase(pending_.begin(), pending_.begin() + static_cast<std::ptrdiff_t>(count));
  if (pending_.empty()) unlink();
}

}  // namespace weft::test::strict_nic
