#pragma once

#include <sys/uio.h>

#include <boost/intrusive/list.hpp>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace weft::test::strict_nic {

struct region;

/// An endpoint's writes that have completed but are not yet in memory, as if they were still in the target's NIC.
class late_writes
    : public boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
 public:
  void defer_write(const region& target, std::uintptr_t address, std::span<const iovec> segments);
  void apply_all() { apply_first(pending_.size()); }
  [[nodiscard]] std::size_t get_pending_bytes() const;

  /// Applies the writes to `target` on every endpoint, together with that endpoint's earlier writes.
  static void apply_all_for_region(const region& target);

 private:
  struct write {
    const region* target;
    std::uintptr_t address;
    std::vector<std::byte> bytes;
  };

  void apply_first(std::size_t count);

  std::vector<write> pending_;
};

}  // namespace weft::test::strict_nic
