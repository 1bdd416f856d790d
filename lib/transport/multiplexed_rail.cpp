#include "transport/multiplexed_rail.hpp"

#include <algorithm>

#include "base/format.hpp"

namespace weft::detail {
namespace {

copy_access::settings make_multiplexed_settings(std::size_t max_message_size) noexcept {
  const std::size_t segment_limit = std::max<std::size_t>(max_message_size / 32 / copy_access::entry_size, 1);
  return {.max_data_size = max_message_size - copy_access::max_header_size - segment_limit * copy_access::entry_size,
          .max_segments = segment_limit,
          .max_pending = multiplexed_rail::max_pending_requests};
}

}  // namespace

multiplexed_rail::packet_access::packet_access(multiplexed_rail& parent, std::size_t max_message_size) noexcept
    : copy_access(make_multiplexed_settings(max_message_size), parent, parent.get_counters()), parent_(parent) {}

std::byte* multiplexed_rail::packet_access::reserve(bool /*is_reply*/, std::size_t size) {
  outgoing_ = parent_.allocate(parent_.header_size_ + size);
  return outgoing_->data + parent_.header_size_;
}

void multiplexed_rail::packet_access::commit(bool is_reply, std::size_t size) {
  outgoing_->size = static_cast<std::uint32_t>(parent_.header_size_ + size);
  parent_.headers_->write_header(outgoing_->data, has_unsent() ? max_pending_requests : parent_.requests_.size());
  parent_.is_access_turn_ = false;
  parent_.is_reply_turn_ = !is_reply;
  parent_.rail_wrapper::send(std::move(outgoing_));
}

void multiplexed_rail::run_guarded(const auto& step) {
  try {
    if (!is_closing_) step();
  } catch (const failure& cause) {
    ++get_counters().errors;
    info_.error_text = cause.what();
    if (!is_closing_) outer_observer_->on_lost(*this, status::malformed_frame);
  } catch (const std::bad_alloc&) {
    if (!is_closing_) outer_observer_->on_lost(*this, status::no_memory);
  }
}

multiplexed_rail::multiplexed_rail(engine& io_engine, rail& inner, std::size_t packet_size,
                                   std::unique_ptr<header_source> headers)
    : rail_wrapper(inner, io_engine, inner.get_connection_info()),
      headers_(std::move(headers)),
      header_size_(headers_->get_header_size()),
      access_(*this, packet_size - header_size_),
      open_task_([this] { send_accesses(); }) {
  capabilities_.opens_bulk_rail = true;
}

void multiplexed_rail::send(packet_ptr outgoing) {
  is_access_turn_ = true;
  rail_wrapper::send(std::move(outgoing));
}

void multiplexed_rail::open_bulk_rail(rail_number number) noexcept {
  latest_number_ = number;
  is_open_due_ = true;
  engine_.defer(open_task_);
}

void multiplexed_rail::send_open_message() {
  constexpr std::size_t size = sizeof open_type + sizeof latest_number_;
  byte_writer{access_.reserve(false, size)}(open_type, latest_number_);
  access_.commit(false, size);
  is_open_due_ = false;
  attach_bulk_rail();
}

void multiplexed_rail::attach_bulk_rail() {
  auto bulk = std::make_unique<copying_rail>(*this, latest_number_);
  if (copying_bulk_) copying_bulk_->close();
  copying_bulk_ = bulk.get();
  on_bulk_(latest_number_, std::move(bulk));
}

void multiplexed_rail::on_bulk_closed(const copying_rail& bulk) noexcept {
  access_.cancel(bulk.get_number());
  if (copying_bulk_ == &bulk) copying_bulk_ = nullptr;
}

void multiplexed_rail::queue_access(rail_number number, rma_transfer& op) {
  access_.start(number, op);
  while (can_send_access() && access_.send_next() > 0) {
  }
}

// The observer uses new capacity inside its callback. So accesses and its packets alternate if both are waiting.
void multiplexed_rail::share_capacity(const auto& notify_observer) {
  const bool is_observer_blocked = is_access_turn_ && has_unsent_accesses();
  if (is_observer_blocked) set_blocked(true);
  notify_observer();
  if (is_observer_blocked) {
    run_guarded([this] { send_next_access(); });
    set_blocked(false);
    if (!is_closing_) rail_wrapper::on_ready(*inner_);
  }
  send_accesses();
}

void multiplexed_rail::on_packet(rail& /*source*/, packet& received, bool may_retain) {
  std::uint64_t sequence = 0;
  byte_reader{received.get_bytes()}(sequence);
  share_capacity([&] {
    if (sequence != 0 || received.size <= header_size_) return deliver_packet(received, may_retain);
    const std::uint32_t size = std::exchange(received.size, static_cast<std::uint32_t>(header_size_));
    deliver_packet(received, false);
    received.size = size;
    run_guarded([&] { on_access_packet(received, may_retain); });
  });
}

void multiplexed_rail::on_access_packet(packet& received, bool may_retain) {
  const const_segment message = received.get_bytes().subspan(header_size_);
  byte_reader in(message);
  std::uint8_t type = open_type;
  in(type);
  if (type == std::to_underlying(copy_access::message_type::reply)) return void(access_.on_reply(message));
  if (type == open_type) {
    rail_number number = rail_number::main;
    in(number);
    if (is_open_due_) throw failure(status::malformed_frame, "the server has opened a bulk rail");
    if (number <= latest_number_) {
      throw failure(status::malformed_frame,
                    format_text("bulk rail serial number {} does not exceed the previous {}",
                                std::to_underlying(number), std::to_underlying(latest_number_)));
    }
    latest_number_ = number;
    return attach_bulk_rail();
  }
  if (requests_.size() == max_pending_requests) {
    throw failure(status::malformed_frame,
                  format_text("unanswered access request count exceeds limit {}", max_pending_requests));
  }
  packet_ptr request = may_retain ? packet_ptr::share(received) : packet_ptr::allocate_on_heap(received.size);
  if (!may_retain) std::ranges::copy(received.get_bytes(), request->data);
  request->size = received.size;
  requests_.push_back(std::move(request));
}

bool multiplexed_rail::can_send_access() const noexcept {
  return !is_closing_ && inner_->can_send() && headers_->has_credit();
}

bool multiplexed_rail::has_unsent_accesses() const noexcept {
  return is_open_due_ || !requests_.empty() || access_.has_unsent();
}

bool multiplexed_rail::send_next_access() {
  if (!has_unsent_accesses() || !can_send_access()) return false;
  if (is_open_due_) {
    send_open_message();
    return true;
  }
  if ((requests_.empty() || !is_reply_turn_) && access_.send_next() > 0) return true;
  if (requests_.empty()) return false;
  const packet_ptr request = requests_.pop_front();
  access_.serve(request->get_bytes().subspan(header_size_));
  return true;
}

void multiplexed_rail::send_accesses() {
  run_guarded([this] {
    while (send_next_access()) {
    }
  });
}

void multiplexed_rail::on_ready(rail& source) {
  share_capacity([&] { rail_wrapper::on_ready(source); });
}

void multiplexed_rail::on_lost(rail& source, status cause) {
  info_.error_text = inner_->get_connection_info().error_text;
  rail_wrapper::on_lost(source, cause);
}

void multiplexed_rail::close() noexcept {
  is_closing_ = true;
  open_task_.cancel();
  if (copying_bulk_) copying_bulk_->close();
  requests_.clear();
  inner_->close();
}

}  // namespace weft::detail
