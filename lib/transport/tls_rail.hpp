#pragma once

#include <memory>

#include "tls/session.hpp"
#include "transport/rail_wrapper.hpp"

namespace weft::detail {

/// Carries each packet of a main rail in TLS records, as one packet of another rail.
class tls_rail final : public packet_only_rail {
 public:
  /// The packet size that the session may use, if the other rail's is `size`.
  static constexpr std::size_t get_packet_size(std::size_t size) noexcept {
    return size - tls::session::get_overhead(size);
  }

  /// Takes ownership of `inner`. `records` must be established.
  tls_rail(rail& inner, std::shared_ptr<tls::session> records)
      : packet_only_rail(inner), records_(std::move(records)) {}

  packet_ptr allocate(std::size_t size) override { return packet_ptr::allocate_on_heap(size); }
  void send(packet_ptr outgoing) override { send_with_payload(std::move(outgoing), {}); }
  std::size_t send_with_payload(packet_ptr outgoing, const_segment payload) override;
  void configure_receives(std::size_t size, std::size_t count) override {
    packet_only_rail::configure_receives(size + tls::session::get_overhead(size), count);
  }
  bool reserve_overflow(std::size_t size) override {
    return inner_->reserve_overflow(size + tls::session::get_overhead(size));
  }

 private:
  void on_packet(rail& source, packet& received, bool may_retain) override;

  std::shared_ptr<tls::session> records_;
};

}  // namespace weft::detail
