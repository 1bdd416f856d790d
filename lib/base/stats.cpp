#include <weft/stats.hpp>

namespace weft {

traffic_stats& traffic_stats::operator+=(const traffic_stats& other) noexcept {
  messages_sent += other.messages_sent;
  messages_received += other.messages_received;
  bytes_sent += other.bytes_sent;
  bytes_received += other.bytes_received;
  bytes_put += other.bytes_put;
  bytes_got += other.bytes_got;
  atomics += other.atomics;
  bytes_copied += other.bytes_copied;
  bytes_zero_copy += other.bytes_zero_copy;
  registrations += other.registrations;
  credit_stalls += other.credit_stalls;
  fallbacks += other.fallbacks;
  errors += other.errors;
  device_bytes_staged += other.device_bytes_staged;
  device_bytes_ipc += other.device_bytes_ipc;
  device_bytes_rdma += other.device_bytes_rdma;
  return *this;
}

}  // namespace weft
