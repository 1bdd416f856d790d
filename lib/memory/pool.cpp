#include <weft/detail/core/memory_core.hpp>

#include <limits>
#include <vector>

#include "base/format.hpp"
#include "engine/engine.hpp"
#include "memory/pool_memory.hpp"

namespace weft::detail {
namespace {

constexpr std::size_t alignment = 64;

std::size_t get_block_stride(std::size_t count, std::size_t size) {
  if (count == 0 || size == 0)
    throw failure(
        status::invalid_argument,
        format_text("a pool needs a nonzero block count and size, but has count {} and size {}", count, size));
  if (size > std::numeric_limits<std::size_t>::max() / 2 / count || count > std::numeric_limits<std::uint32_t>::max()) {
    throw failure(status::no_memory, format_text("cannot allocate {} blocks of {}", count, format_byte_count(size)));
  }
  return (size + alignment - 1) / alignment * alignment;
}

class pool final : public pool_core, public std::enable_shared_from_this<pool>, private closable {
 public:
  pool(const std::shared_ptr<fabric_core>& fabric, std::size_t count, std::size_t size, remote_access rights)
      : engine_(engine::from(fabric)),
        pages_(*engine_, count * get_block_stride(count, size), rights),
        region_(make_region_core(fabric, pages_.get_bytes(), rights)) {
    memory = pages_.get_bytes();
    block_size = size;
    free_blocks_.reserve(count);
    for (std::size_t index = count; index-- > 0;)
      free_blocks_.push_back(memory.data() + index * (memory.size() / count));
    const engine::guard lock(*engine_);
    engine_->register_closable(*this);
  }

  ~pool() override {
    const engine::guard lock(*engine_);
    closable::unlink();
  }

  void acquire(acquire_operation& op) override {
    const engine::guard lock(*engine_);
    engine_->start(op);
    if (engine_->is_stopped()) return engine_->complete(op, status::aborted);
    waiting_.push_back(op);
    serve_waiters();
  }

  pool_block try_acquire() override {
    const engine::guard lock(*engine_);
    return free_blocks_.empty() ? nullptr : take_block();
  }

  void release_block(std::byte* block) noexcept override {
    const engine::guard lock(*engine_);
    free_blocks_.push_back(block);
    serve_waiters();
  }

  std::size_t available() override {
    const engine::guard lock(*engine_);
    return free_blocks_.size();
  }

  void cancel(operation_id id, cancel_mode /*mode*/) override {
    const engine::guard lock(*engine_);
    if (operation* op = engine_->find(id)) engine_->complete(*op, status::aborted);
  }

  void cancel_all() override {
    const engine::guard lock(*engine_);
    force_close();
  }

 private:
  void force_close() noexcept override { engine_->complete_all(waiting_, status::aborted); }

  pool_block take_block() noexcept {
    pool_block block(free_blocks_.back(), block_deleter{shared_from_this()});
    free_blocks_.pop_back();
    return block;
  }

  void serve_waiters() noexcept {
    while (!waiting_.empty() && !free_blocks_.empty()) {
      auto& op = static_cast<acquire_operation&>(*waiting_.front());
      op.block = take_block();
      engine_->complete(op, status::ok);
    }
  }

  std::shared_ptr<engine> engine_;
  pool_memory pages_;
  std::unique_ptr<region_core> region_;
  std::vector<std::byte*> free_blocks_;
  list<operation> waiting_;
};

}  // namespace

std::shared_ptr<pool_core> make_pool_core(const std::shared_ptr<fabric_core>& fabric, std::size_t count,
                                          std::size_t size, remote_access rights) {
  return std::make_shared<pool>(fabric, count, size, rights);
}

}  // namespace weft::detail
