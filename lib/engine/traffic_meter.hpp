#pragma once

#include <weft/detail/core/operation.hpp>
#include <weft/stats.hpp>

#include "base/list.hpp"

namespace weft::detail {

/// Counts a successful application operation.
inline void count_transfer(transfer::opcode kind, std::size_t size, traffic_stats& counters) noexcept {
  switch (kind) {
    case transfer::opcode::send:
      ++counters.messages_sent;
      counters.bytes_sent += size;
      break;
    case transfer::opcode::receive:
      ++counters.messages_received;
      counters.bytes_received += size;
      break;
    case transfer::opcode::put:
      counters.bytes_put += size;
      break;
    case transfer::opcode::get:
      counters.bytes_got += size;
      break;
    default:
      ++counters.atomics;
  }
}

class port_totals;

/// The counters of one connection or endpoint. They remain in its port's totals after it closes.
class traffic_meter : public list_hook<traffic_meter>, public traffic_stats {
 public:
  ~traffic_meter() { detach(); }

  /// An auxiliary meter adds traffic, but does not count as a connection.
  enum class kind : std::uint8_t { connection, auxiliary };

  void attach(port_totals& port, kind meter_kind = kind::connection) noexcept;
  /// Later counts are not added to the port.
  void detach() noexcept;

 private:
  port_totals* port_ = nullptr;
};

class port_totals {
 public:
  [[nodiscard]] bool is_in_use() const noexcept { return !connection_meters_.empty(); }

  void add_stats_to(port_stats& stats) const noexcept {
    stats.traffic += detached_totals_;
    for (const traffic_meter& attached : connection_meters_) {
      stats.traffic += attached;
      ++stats.connections;
    }
    for (const traffic_meter& attached : auxiliary_meters_) stats.traffic += attached;
  }

 private:
  friend traffic_meter;
  traffic_stats detached_totals_;
  list<traffic_meter, traffic_meter> connection_meters_;
  list<traffic_meter, traffic_meter> auxiliary_meters_;
};

inline void traffic_meter::attach(port_totals& port, kind meter_kind) noexcept {
  port_ = &port;
  (meter_kind == kind::connection ? port.connection_meters_ : port.auxiliary_meters_).push_back(*this);
}

inline void traffic_meter::detach() noexcept {
  if (port_) port_->detached_totals_ += *this;
  port_ = nullptr;
  unlink();
}

}  // namespace weft::detail
