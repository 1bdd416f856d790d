#include "rpc/server_state.hpp"

#include "base/text.hpp"

namespace weft::detail::calls {

void server_state::add_method(std::unique_ptr<method_core> method) {
  const std::string_view name = method->name;
  if (!is_nonzero_up_to(name.size(), max_method_name_size)) {
    throw failure(status::invalid_argument,
                  format_text("method name size {} is outside the range 1 to 255", name.size()));
  }
  const std::lock_guard lock(mutex_);
  if (!methods_.try_emplace(name, std::move(method)).second) {
    throw failure(status::invalid_argument, "the method " + quoted(name) + " already has a handler");
  }
}

method_core* server_state::find_method(std::string_view name) {
  const std::lock_guard lock(mutex_);
  const auto found = methods_.find(name);
  return found == methods_.end() ? nullptr : found->second.get();
}

server_shard& server_state::get_shard(engine& owner_engine) {
  const std::lock_guard lock(mutex_);
  return shards_.try_emplace(&owner_engine, owner_engine.get_shared()).first->second;
}

std::vector<server_shard*> server_state::get_shards() {
  const std::lock_guard lock(mutex_);
  std::vector<server_shard*> result;
  for (auto& [owner_engine, shard] : shards_) result.push_back(&shard);
  return result;
}

rpc::server_stats server_state::make_empty_stats() {
  const std::lock_guard lock(mutex_);
  rpc::server_stats stats;
  for (const auto& [name, method] : methods_) stats.methods[method->name];
  return stats;
}

bool server_state::try_admit_call(server_shard& shard, std::size_t connection_call_count) noexcept {
  if (shard.spare_permit_count == 0) {
    permit_count_.fetch_add(1, std::memory_order_relaxed);
    shard.spare_permit_count = 1;
  }
  const std::size_t call_count = permit_count_.load(std::memory_order_relaxed) - shard.spare_permit_count;
  --shard.spare_permit_count;
  ++shard.call_count;
  if (call_count + connection_call_count < options.max_calls) return true;
  release_call(shard);
  return false;
}

// The other fabrics count a shard's spare permits as calls, so they are limited to a small share of `max_calls`.
void server_state::release_call(server_shard& shard) noexcept {
  constexpr std::size_t spare_permit_divisor = 1024;
  --shard.call_count;
  if (shard.spare_permit_count < options.max_calls / spare_permit_divisor) {
    ++shard.spare_permit_count;
  } else {
    permit_count_.fetch_sub(1, std::memory_order_relaxed);
  }
}

}  // namespace weft::detail::calls
