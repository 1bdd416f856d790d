#pragma once

#include <rdma/fi_eq.h>

#include <string_view>
#include <unordered_map>

#include "engine/wait_source.hpp"
#include "ofi/handle.hpp"
#include "ofi/traits.hpp"

namespace weft::detail {

struct connection_event {
  enum class type { request, connected, shutdown, error };

  type kind;
  std::string_view private_data{};
  ofi::info request{};
  status error = status::ok;
  bool rejected = false;
};

class event_sink {
 public:
  virtual void on_event(connection_event& event) = 0;

 protected:
  ~event_sink() = default;
};

/// An EQ that dispatches each event to the sink of its endpoint. A sink must not destroy the queue.
class event_queue final : public wait_source {
 public:
  /// Throws `failure`.
  event_queue(engine& owner, fid_fabric& fabric, const ofi::traits& traits);

  [[nodiscard]] fid& native_handle() const noexcept { return handle_->fid; }

  void subscribe(const fid& endpoint, event_sink& sink) { sinks_[&endpoint] = &sink; }
  void unsubscribe(const fid& endpoint) noexcept { sinks_.erase(&endpoint); }

  /// Reads and dispatches a batch. Errors do not count as progress: a listener that is out of descriptors reports them
  /// indefinitely.
  bool read() override;

 private:
  bool read_error();
  void dispatch(const fid* endpoint, connection_event event);

  ofi::traits traits_;
  ofi::handle<fid_eq> handle_;
  std::unordered_map<const fid*, event_sink*> sinks_;
};

}  // namespace weft::detail
