#pragma once

#include "transport/fabric_ep.hpp"

namespace weft::detail {

/// Posts the transfers of one direction to one peer, in order, within the queue depth and the memory limits. Splits
/// puts and gets into chunks. Connected and connectionless endpoints differ only in their `destination`.
///
/// A transfer is in `waiting_` until it is fully posted, then in `active_`, or in `finished_` if it ends with no post
/// outstanding. A message that needs no staging is in no list: only its request refers to it, unless that fails.
class work_queue final : private device_table::observer {
 public:
  /// Never called inside a call to the queue.
  class owner {
   public:
    /// The transfer has left the queue, with its `result` set.
    virtual void on_transferred(transfer& op) = 0;

   protected:
    ~owner() = default;
  };

  /// Posts to the peer, and handles failures.
  class destination {
   public:
    /// Whether to stage `op` now. The destination must call `post_waiting` when this becomes true.
    virtual bool is_ready(const work_queue& queue, const transfer& op) = 0;
    /// Makes the libfabric call. If it returns false, it must call `post_waiting` later. May throw `failure`.
    virtual bool post(const work_queue& queue, work_request& request) = 0;
    /// Called if staging `op` failed. Returns true to retry at a later `post_waiting`, or false to fail only `op`.
    virtual bool may_wait(const work_queue& queue, const transfer& op, const failure& cause) = 0;
    /// A post of `op` completed with an error. `op` stays in the queue.
    virtual void on_failed(work_queue& queue, transfer& op, const completion& entry) = 0;

   protected:
    ~destination() = default;
  };

  struct settings {
    std::uint32_t depth;  ///< The maximum number of posts in flight.
    buffer_mode mode = buffer_mode::borrowed;
    bool is_connected = true;  ///< Whether a message can be posted without calling `destination::post`.
  };

  work_queue(fabric_ep& endpoint, destination& peer, settings configuration) noexcept
      : ep_(endpoint), destination_(peer), settings_(configuration) {}

  /// Call after the endpoint has been enabled.
  void open(owner& queue_owner) noexcept;

  /// Enqueues a transfer whose `kind`, `buffers` and, for remote access, `remote` are set.
  void push(transfer& op);
  /// The fast path of `push`: a contiguous send or receive that needs no staging. Returns false, with no effect,
  /// otherwise.
  template <transfer::opcode Kind>
  [[gnu::always_inline]] bool try_push(transfer& op) {
    return is_nonzero_up_to(op.size, max_direct_size_) && op.buffers.size() == 1 && post_count_ < settings_.depth &&
           waiting_.empty() && post_directly<Kind>(op);
  }
  void post_waiting();
  /// While enabled, a successful unstaged message is counted and completed here, without `on_transferred`.
  void set_direct_completion(bool enabled) noexcept { completes_messages_ = enabled; }
  /// Prevents all further posts.
  void stop() noexcept { settings_.depth = 0; }

  /// Removes `op`, unless the provider holds its buffers. Posted copies are orphaned. Returns whether it did.
  bool try_remove(transfer& op) noexcept;
  /// Completes `op` with `error`, once the provider has released its buffers.
  void fail(transfer& op, status error);
  /// Orphans every post, and moves every transfer to `unfinished`, oldest first.
  void abandon(list<operation>& unfinished) noexcept;

  [[nodiscard]] bool is_empty() const noexcept {
    return post_count_ == 0 && active_.empty() && waiting_.empty() && finished_.empty();
  }
  [[nodiscard]] std::uint32_t get_post_count() const noexcept { return post_count_; }
  [[nodiscard]] bool has_posted_get() const noexcept;
  /// The staged transfers that are fully posted, and those that are not. Only the first waiting one may be partly
  /// posted.
  [[nodiscard]] const list<operation>& get_active() const noexcept { return active_; }
  [[nodiscard]] const list<operation>& get_waiting() const noexcept { return waiting_; }

 private:
  template <void (work_queue::*Function)(work_request&, const completion&)>
  using handler = member_handler<work_queue, work_request, Function>;

  template <transfer::opcode Kind>
  inline bool post_directly(transfer& op);
  template <transfer::opcode Kind>
  inline long post_registered(work_request& request, transfer& op) noexcept;
  template <transfer::opcode Kind>
  inline long post_buffer(work_request& request, void* data, std::size_t size, void* descriptor) noexcept;
  [[gnu::noinline]] void allocate_spare_request(transfer& op) {
    spare_request_ = std::make_unique<work_request>(staged_handler_, op);
  }
  [[gnu::noinline]] void free_spare_request() noexcept { spare_request_.reset(); }
  [[gnu::noinline]] bool take_slot(work_request& request, const transfer& op);

  // `staging` then rejects the buffers that are on a device.
  void on_device_memory() noexcept override { max_direct_size_ = 0; }

  bool post_next(transfer& op);
  [[nodiscard]] bool is_over_memory_quota(const transfer& op) const noexcept;

  template <transfer::opcode Kind>
  void finish_direct(work_request& request, const completion& entry);
  template <transfer::opcode Kind>
  inline void finish_registered(work_request& request);
  template <transfer::opcode Kind>
  [[gnu::noinline]] void finish_in_slot(work_request& request);
  template <transfer::opcode Kind>
  [[gnu::noinline]] void finish_in_region(work_request& request);
  template <transfer::opcode Kind>
  inline void report_completion(work_request& request);
  [[gnu::noinline]] void fail_direct(work_request& request, const completion& entry);
  [[gnu::noinline]] void report_slow_path(work_request& request);
  [[gnu::noinline]] void finish_staged(work_request& request, const completion& entry);
  void remove_post(work_request& request) noexcept;
  void complete_deferred(transfer& op);

  fabric_ep& ep_;
  destination& destination_;
  owner* owner_ = nullptr;
  settings settings_;
  std::uint32_t post_count_ = 0;
  bool is_registered_ = false;
  bool completes_messages_ = false;
  handler<&work_queue::finish_direct<transfer::opcode::send>> send_handler_{*this};
  handler<&work_queue::finish_direct<transfer::opcode::receive>> receive_handler_{*this};
  handler<&work_queue::finish_staged> staged_handler_{*this};
  std::size_t max_direct_size_ = 0;  // The maximum size of a message that may skip staging.
  std::size_t pinned_bytes_ = 0;
  list<operation> waiting_;
  list<operation> active_;
  list<operation> finished_;  // Ended without a completion, and not yet reported.
  list<work_request, work_request> requests_;
  std::unique_ptr<work_request> retry_request_;  // The staged request of `waiting_.front()`, whose post failed.
  // For the next unstaged message. The only memory that it retains is the slot of a small receive.
  std::unique_ptr<work_request> spare_request_;
  task report_task_{[this] {
    // An owner that closes the endpoint empties the list, and keeps this object alive until the stack has unwound.
    while (operation* op = finished_.pop_front()) owner_->on_transferred(static_cast<transfer&>(*op));
  }};
};

template <transfer::opcode Kind>
[[gnu::always_inline]] inline bool work_queue::post_directly(transfer& op) {
  if (!spare_request_) allocate_spare_request(op);
  work_request& request = *spare_request_;
  request.op = &op;
  request.handler =
      Kind == transfer::opcode::send ? static_cast<completion_handler*>(&send_handler_) : &receive_handler_;
  const long result = is_registered_ ? post_registered<Kind>(request, op)
                                     : post_buffer<Kind>(request, op.buffers.front().data(), op.size, nullptr);
  if (result != 0) [[unlikely]] {
    free_spare_request();
    return false;
  }
  std::ignore = spare_request_.release();
  requests_.append(request);
  ep_.get_completion_queue().wake();
  op.in_flight_posts = 1;
  ++post_count_;
  return true;
}

// Posts from a region, inline or through a pool slot, whichever is available first.
template <transfer::opcode Kind>
[[gnu::always_inline]] inline long work_queue::post_registered(work_request& request, transfer& op) noexcept {
  constexpr bool is_send = Kind == transfer::opcode::send;
  packet_pool& pool = ep_.get_packet_pool();
  const segment buffer = op.buffers.front();
  try {
    if (pool.get_registrar().has_regions()) request.region = pool.get_registrar().find_region(buffer);
    if (request.region) {
      return post_buffer<Kind>(request, buffer.data(), buffer.size(), request.region->get_descriptor());
    }
    if (is_send && buffer.size() <= ep_.get_limits().inject) {
      const iovec bytes{buffer.data(), buffer.size()};
      const fi_msg message{&bytes, nullptr, 1, FI_ADDR_UNSPEC, static_cast<completion_context*>(&request), 0};
      return fi_sendmsg(&ep_.native_handle(), &message, FI_COMPLETION | FI_INJECT);
    }
    const bool has_slot = !is_send && request.bounce_buffer && buffer.size() <= request.bounce_buffer->capacity;
    if (!has_slot && !take_slot(request, op)) return -FI_EAGAIN;
  } catch (const std::exception&) {
    return -FI_ENOMEM;
  }
  if (is_send) std::memcpy(request.bounce_buffer->data, buffer.data(), buffer.size());
  return post_buffer<Kind>(request, request.bounce_buffer->data, buffer.size(), request.bounce_buffer->descriptor);
}

template <transfer::opcode Kind>
[[gnu::always_inline]] inline long work_queue::post_buffer(work_request& request, void* data, std::size_t size,
                                                           void* descriptor) noexcept {
  completion_context* const context = &request;
  if (Kind == transfer::opcode::send)
    return fi_send(&ep_.native_handle(), data, size, descriptor, FI_ADDR_UNSPEC, context);
  return fi_recv(&ep_.native_handle(), data, size, descriptor, FI_ADDR_UNSPEC, context);
}

}  // namespace weft::detail
