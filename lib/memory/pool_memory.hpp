#pragma once

#include <weft/remote_access.hpp>

#include <map>
#include <optional>

#include "base/bytes.hpp"
#include "base/list.hpp"
#include "base/mapped_pages.hpp"

namespace weft::detail {

class address_space;
class engine;

/// The pages of a `buffer_pool`. If peers may read them, they are a sealed memfd, which a peer on this host can map but
/// not modify. If that cannot be created, and in a child after `fork`, they are private memory.
class pool_memory : public list_hook<pool_memory> {
 public:
  class observer : public list_hook<observer> {
   public:
    /// Called under the fabric's lock, and only in the process that created the pool. May destroy the observer.
    virtual void on_pool_destroyed() noexcept = 0;

   protected:
    ~observer() = default;
  };

  /// Acquires the lock, as does the destructor. Throws `failure`.
  pool_memory(engine& owner, std::size_t size, remote_access rights);
  pool_memory(const pool_memory&) = delete;
  pool_memory& operator=(const pool_memory&) = delete;
  ~pool_memory();

  [[nodiscard]] segment get_bytes() const noexcept { return pages_.get_bytes(); }
  /// Empty if the pages are private.
  [[nodiscard]] const descriptor& get_file() const noexcept { return file_; }
  void add_observer(observer& pool_observer) noexcept { observers_.append(pool_observer); }

 private:
  void move_to_file();
  static void register_fork_handlers();
  void take_snapshot() noexcept;
  void make_private() noexcept;

  engine& engine_;
  mapped_pages pages_;
  descriptor file_;
  std::optional<mapped_pages> snapshot_;  // Set only during `fork`.
  list<observer, observer> observers_;
};

/// A fabric's pools.
class pool_table {
 public:
  explicit pool_table(engine& owner);

  void add_pool(pool_memory& memory);
  void remove_pool(const pool_memory& memory) noexcept;
  /// The pool that contains `bytes`, if peers can map it. Otherwise null.
  [[nodiscard]] pool_memory* find_shared(const_segment bytes) const noexcept;

 private:
  address_space& addresses_;
  std::map<const std::byte*, pool_memory*, std::greater<>> pools_;  // By start address.
};

}  // namespace weft::detail
