#include "pubsub/dispatcher.hpp"

#include <weft/detail/node_allocator.hpp>

#include <tuple>

#include "memory/range_check.hpp"
#include "memory/registrar.hpp"

namespace weft::detail::pubsub {

dispatcher::dispatcher(engine& owner_engine, const publisher_options& options)
    : options(options), engine_(owner_engine), devices_(owner_engine.use_service<memory_table>().get_devices()) {}

status dispatcher::get_state_error() const noexcept {
  if (state_ == dispatch_state::open) return status::ok;
  return state_ == dispatch_state::closed ? status::bad_descriptor : status::broken_pipe;
}

std::optional<failure> dispatcher::find_argument_error(const publish_operation& op) const {
  if (const std::size_t block_size = op.block ? op.block.get_deleter().pool->block_size : 0;
      op.is_lease && (!op.block || op.size > block_size)) {
    return failure(status::invalid_argument,
                   format_text("cannot publish {} bytes from a lease of {} bytes", op.size, block_size));
  }
  if (op.size > max_publication_size) {
    return failure(status::message_size,
                   format_text("publication size {} exceeds max_publication_size {}", op.size, max_publication_size));
  }
  if (is_on_device(op.buffers)) return failure(status::not_supported, "a publication cannot be in CUDA memory");
  return op.is_lease ? std::nullopt : find_bad_buffer(engine_, op);
}

void dispatcher::publish(publish_operation& op) {
  if (state_ != dispatch_state::open) return engine_.complete(op, get_state_error());
  if (const auto error = find_argument_error(op)) {
    error_text = error->what();
    return engine_.complete(op, error->get_code());
  }
  if (!publishes_.empty() || !try_complete(op)) publishes_.push_back(op);
}

bool dispatcher::try_publish(std::uint64_t topic, std::span<const segment> buffers, std::size_t size) {
  if (state_ != dispatch_state::open || !publishes_.empty() || size > max_publication_size || is_on_device(buffers) ||
      !engine_.allow_immediate_operation(size))
    return false;
  try {
    if (size >= min_checked_size && find_bad_range(engine_, buffers, remote_access::read)) return false;
    return try_distribute(topic, buffers, size, nullptr);
  } catch (const std::bad_alloc&) {
    return false;
  }
}

bool dispatcher::try_complete(publish_operation& op) {
  const segment leased_bytes = op.is_lease ? segment(op.block.get(), op.size) : segment();
  try {
    if (!try_distribute(op.topic, op.is_lease ? std::span(&leased_bytes, 1) : op.buffers, op.size,
                        op.is_lease ? &op.block : nullptr))
      return false;
    engine_.complete(op, status::ok);
  } catch (const std::bad_alloc&) {
    engine_.complete(op, status::no_memory);
  }
  return true;
}

bool dispatcher::try_distribute(std::uint64_t topic, std::span<const segment> buffers, std::size_t size,
                                pool_block* block) {
  using entry_kind = outbound_session::entry_kind;
  recipient_group& group = routes.find_recipients(topic);
  const bool is_packed = size <= max_packed_size;
  for (outbound_session* session : group.sessions) {
    auto& link = static_cast<subscriber_link&>(*session);
    if (link.is_full() || (!is_packed && !block && link.should_wait_for_channel(size))) return false;
  }
  const shared_bytes shared_block = block && !group.sessions.empty() ? share_block(*block) : nullptr;
  ++totals.published_count;
  if (group.sessions.empty()) return true;

  // A small publication waits for the end of its batch, unless it is likely to be the only one.
  const bool is_urgent = !is_packed || (batch_count_ == 0 && !is_streaming_);
  if (batch_count_++ == 0) schedule_batch_end();
  // The one copy, which is made when the first queue needs it.
  segment record;
  shared_bytes copy;
  for (outbound_session* session : group.sessions) {
    auto& link = static_cast<subscriber_link&>(*session);
    const bool holds_lease = block && link.is_blocking() && (!is_packed || link.can_map(buffers.front()));
    try {
      if (holds_lease) {
        link.push_entry({.owner = shared_block, .bytes = buffers.front(), .topic = topic, .kind = entry_kind::lease});
      } else if (is_urgent && link.try_send_directly(topic, buffers, size)) {
        continue;
      } else if (is_packed) {
        if (record.empty()) record = group.pack_record(link.get_blocks(), topic, buffers, size);
        link.push_record(group.get_chunk(), record);
      } else {
        if (!copy) {
          copy = link.get_blocks().allocate(size);
          position start;
          gather(buffers, start, {copy.get(), size});
        }
        link.push_entry({.owner = copy, .bytes = {copy.get(), size}, .topic = topic, .kind = entry_kind::payload});
      }
    } catch (const std::bad_alloc&) {
      // Others may have the publication already, so this subscriber gets a gap that it can detect.
      link.fail_out_of_memory();
    }
    if (holds_lease || is_urgent || link.get_queued_bytes() >= batch_size) {
      link.flush_queue();
    } else if (!link.pending_flush.is_linked()) {
      unflushed_links_.append(link.pending_flush);
    }
  }
  return true;
}

// Returning a block to its pool acquires the lock, under which the last reference is dropped.
shared_bytes dispatcher::share_block(pool_block& block) {
  auto holder = std::allocate_shared<pool_block>(node_allocator<pool_block>());
  pool_block& held_block = *holder;
  auto release = [holder = std::move(holder), &owner_engine = engine_](std::byte* /*memory*/) mutable {
    // A stopped engine reads no releases, so a subscriber may still read the block. The pool must not reuse it.
    if (owner_engine.is_stopped()) std::ignore = holder->release();
    owner_engine.destroy_unlocked(std::move(holder));
  };
  shared_bytes shared_block(block.get(), std::move(release), node_allocator<std::byte>());
  held_block = std::move(block);
  return shared_block;
}

void dispatcher::schedule_batch_end() noexcept {
  engine_.work_started();
  engine_.defer_after_handlers(batch_end_task_);
}

void dispatcher::end_batch() noexcept {
  if (batch_count_ == 0) return;
  batch_end_task_.cancel();
  engine_.work_finished();
  is_streaming_ = std::exchange(batch_count_, 0) > 1;
  while (subscriber_link::flush_hook* hook = unflushed_links_.pop_front()) hook->link->flush_queue();
  advance();
}

void dispatcher::wait_for_subscribers(count_operation& op) {
  if (state_ != dispatch_state::open) return engine_.complete(op, get_state_error());
  if (op.count > options.max_subscribers) {
    error_text = format_text("subscriber count {} exceeds max_subscribers {}", op.count, options.max_subscribers);
    return engine_.complete(op, status::invalid_argument);
  }
  subscriber_waits_.push_back(op);
  advance();
}

void dispatcher::shutdown(operation& op, std::weak_ptr<listener_core> listener) {
  if (state_ == dispatch_state::closed) return engine_.complete(op, status::bad_descriptor);
  state_ = std::max(state_, dispatch_state::shutdown_requested);
  listener_ = std::move(listener);
  op.is_in_progress = true;
  shutdowns_.push_back(op);
  engine_.complete_all(subscriber_waits_, status::broken_pipe);
  advance();
}

void dispatcher::advance() {
  while (!publishes_.empty() && try_complete(static_cast<publish_operation&>(publishes_.first()))) {
  }
  for (operation& op : subscriber_waits_) {
    if (static_cast<count_operation&>(op).count <= subscribed_count) engine_.complete(op, status::ok);
  }
  if (state_ != dispatch_state::open && state_ != dispatch_state::closed) advance_shutdown();
}

void dispatcher::advance_shutdown() {
  if (state_ == dispatch_state::shutdown_requested) {
    if (!publishes_.empty()) return;
    state_ = dispatch_state::draining;
    for (subscriber_link& link : links_) link.begin_shutdown();
  }
  // A late link does not keep the listener open, or a series of new connections could delay the shutdown indefinitely.
  const bool is_listening = state_ == dispatch_state::draining;
  for (const subscriber_link& link : links_) {
    if (link.delays_shutdown() && !(is_listening && link.is_late())) return;
  }
  if (is_listening && !reconnect_timer_.is_set()) close_listener();
  if (state_ == dispatch_state::listener_closed) engine_.complete_all(shutdowns_, status::ok);
}

// Releases the port for a replacement publisher. Closing a listener acquires the lock, so a destructor does it.
void dispatcher::close_listener() {
  struct listener_closer {
    explicit listener_closer(dispatcher& source) : owner(source.shared_from_this()) {}
    listener_closer(listener_closer&&) = delete;
    ~listener_closer() {
      if (listener) listener->close();
      const engine::guard lock(owner->engine_);
      owner->state_ = std::max(owner->state_, dispatch_state::listener_closed);
      owner->advance();
    }

    std::shared_ptr<dispatcher> owner;
    std::shared_ptr<listener_core> listener = owner->listener_.lock();
  };
  state_ = dispatch_state::closing_listener;
  engine_.destroy_unlocked(std::make_shared<listener_closer>(*this));
}

void dispatcher::on_subscriber_lost(const subscriber_link& link) {
  ++totals.lost_subscriber_count;
  if (state_ <= dispatch_state::draining && !link.is_late())
    reconnect_timer_.expire_after(connection::get_linger({.linger = options.linger}));
}

void dispatcher::add_link(subscriber_link& link) noexcept {
  links_.append(link);
  if (state_ == dispatch_state::closed) return link.begin_close();
  if (state_ >= dispatch_state::draining) link.begin_late_shutdown();
}

void dispatcher::cancel(operation& op) {
  engine_.complete(op, status::aborted);
  advance();
}

void dispatcher::cancel_all() noexcept {
  for (list<operation>* operations : {&publishes_, &subscriber_waits_, &shutdowns_})
    engine_.complete_all(*operations, status::aborted);
  advance();
}

void dispatcher::force_close() noexcept {
  if (std::exchange(state_, dispatch_state::closed) == dispatch_state::closed) return;
  closable::unlink();
  reconnect_timer_.cancel();
  cancel_all();
  end_batch();
  for (subscriber_link& link : links_) link.begin_close();
}

publisher_stats dispatcher::get_stats() const {
  publisher_stats stats = totals;
  for (const subscriber_link& link : links_) {
    if (link.is_admitted())
      stats.dropped_count += stats.subscribers.emplace_back(link.get_subscription_stats()).dropped_count;
  }
  return stats;
}

}  // namespace weft::detail::pubsub
