#pragma once

#include <weft/detail/core/listener_core.hpp>

#include <rdma/fi_endpoint.h>

#include <memory>
#include <mutex>
#include <string_view>

#include "base/list.hpp"
#include "ofi/discovery.hpp"
#include "ofi/handle.hpp"
#include "transport/handshake_priority.hpp"

namespace weft::detail {

class request;

/// State shared by a passive endpoint and its requests, which may be accepted or rejected on any thread and may outlive
/// it. `mutex` is the innermost lock.
struct request_registry {
  std::mutex mutex;
  fid_pep* listener = nullptr;
  list<request, request> pending_requests;

  std::shared_ptr<const ofi::provider> provider;
  std::size_t max_private_data = 0;

  /// Rejects all pending requests. The passive endpoint may be closed afterwards.
  void close() noexcept;
};

/// A connection request, from its arrival until it is accepted or rejected.
class request final : public request_core, public list_hook<request> {
 public:
  request(std::shared_ptr<request_registry> registry, ofi::info entry, std::string_view data,
          const location& listen_address);
  ~request() override;

  void reject(std::string_view reply) override;

  [[nodiscard]] const ofi::provider& get_provider() const noexcept { return *registry_->provider; }

  /// Throws `failure` if `reply` exceeds the provider's private data limit.
  void check_reply(std::string_view reply) const;

  /// Calls `accept_entry(fi_info&)`, which creates an endpoint and accepts. If that throws, the request is rejected.
  /// Throws `failure` if the request is no longer pending.
  template <class Function>
  void accept(Function accept_entry) {
    const std::lock_guard lock(registry_->mutex);
    if (!is_linked())
      throw failure(status::bad_descriptor, "the request was already accepted or rejected, or its listener is closed");
    try {
      accept_entry(*entry_);
    } catch (...) {
      send_rejection({});
      throw;
    }
    unlink();
  }

  handshake_priority priority = handshake_priority::high;  ///< Only on a fabric with credentials.
  std::shared_ptr<void> first_attempt_reference;           ///< Likewise. See `tls_acceptor`.

 private:
  friend request_registry;
  void send_rejection(std::string_view reply) noexcept;

  std::shared_ptr<request_registry> registry_;
  ofi::info entry_;
};

/// The private data limit of an active or passive endpoint, in bytes.
std::size_t query_max_private_data(fid& endpoint) noexcept;

/// Throws `failure` if `data` is longer than `limit`.
void check_private_data(std::string_view data, std::size_t limit, const ofi::provider& provider);

}  // namespace weft::detail
