// Support for a main rail that opens its bulk rails without a listener. The main and bulk rails together are a *link*.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "transport/rail.hpp"

namespace weft::detail {

/// Identifies a rail of a link: 0 is the main rail, and bulk rails count from 1. At most one bulk rail is open.
enum class rail_number : std::uint32_t { main };

/// Receives a newly opened bulk rail.
using bulk_handler = std::function<void(rail_number, std::unique_ptr<rail>)>;

/// A bulk rail that carries no packets: its `packs_extents` is false.
class access_only_rail : public access_rail {
 public:
  void start(observer& rail_observer) final { observer_ = &rail_observer; }
  packet_ptr allocate(std::size_t size) final { return packet_ptr::allocate_on_heap(size); }
  void send(packet_ptr /*outgoing*/) final {}
  bool defers_packets() final { return false; }
  void configure_receives(std::size_t /*size*/, std::size_t /*count*/) final {}

  void report_transfer(transfer& op) { observer_->on_transferred(*this, op); }

 protected:
  observer* observer_ = nullptr;
};

}  // namespace weft::detail
