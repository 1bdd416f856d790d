#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <unordered_map>

#include "base/append_only_list.hpp"
#include "base/random.hpp"
#include "engine/engine.hpp"
#include "rpc/protocol/server_call.hpp"

namespace weft::detail::calls {

class server_link;

/// A server's connections and statistics on one fabric. Guarded by that fabric's lock.
struct server_shard {
  std::shared_ptr<engine> owner_engine;
  list<server_link, server_link> links{};
  std::unordered_map<std::string_view, method_record> methods{};
  std::uint64_t unknown_methods = 0;
  std::size_t call_count = 0;
  /// The permits of ended calls, kept for later ones so that most calls write to no memory that fabrics share.
  std::size_t spare_permit_count = 0;
};

/// The state that a server's fabrics share. Lock order: a fabric's lock, then `mutex_`.
class server_state {
 public:
  enum class phase { waiting, running, shutting_down, closed };

  explicit server_state(const rpc::server_options& options) : options(options) {}

  /// Throws `failure` if the method already has a handler, or its name is invalid.
  void add_method(std::unique_ptr<method_core> method);
  /// Returns null if there is no such method. The result lives as long as this object.
  method_core* find_method(std::string_view name);

  server_shard& get_shard(engine& owner_engine);
  std::vector<server_shard*> get_shards();
  /// Returns zeroed statistics with an entry for each method.
  rpc::server_stats make_empty_stats();

  /// Counts a call. Returns false if `connection_call_count` has reached the server's remaining capacity.
  bool try_admit_call(server_shard& shard, std::size_t connection_call_count) noexcept;
  void release_call(server_shard& shard) noexcept;

  /// Whether `async_run` may complete. A shutdown waits until the replies are flushed, and a close only for the
  /// handlers.
  [[nodiscard]] bool is_drained() const noexcept {
    const phase loaded_phase = current_phase;
    return loaded_phase == phase::closed ? serving_link_count == 0
                                         : loaded_phase == phase::shutting_down && link_count == 0;
  }

  const rpc::server_options options;
  const server_id id{generate_secret()};
  append_only_list<interceptor> interceptors;
  append_only_list<completion_observer> observers;
  std::atomic<phase> current_phase = phase::waiting;
  /// The sum of all connections' backlogs, in bytes.
  std::atomic<std::size_t> backlog_bytes = 0;
  /// The number of links that accept calls or still have a running handler or completion observer.
  std::atomic<std::size_t> serving_link_count = 0;
  /// The number of links that are serving, or whose channel has not ended.
  std::atomic<std::size_t> link_count = 0;
  /// Called under any fabric's lock, when `is_drained` has become true.
  std::function<void(engine& current_engine)> on_drained;

 private:
  /// The number of calls in progress, plus the shards' spare permits.
  std::atomic<std::size_t> permit_count_ = 0;
  std::mutex mutex_;
  std::map<std::string_view, std::unique_ptr<method_core>> methods_;
  std::map<const engine*, server_shard> shards_;
};

}  // namespace weft::detail::calls
