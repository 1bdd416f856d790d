#include "stress/faults/object_adapter.hpp"

#include <weft/pubsub.hpp>

#include <boost/asio/bind_cancellation_slot.hpp>

#include <optional>
#include <stdexcept>
#include <utility>

namespace weft::test::faults {
namespace {

// Small, so that moderately sized messages take the rendezvous path.
constexpr std::size_t window = std::size_t{64} << 10U;

/// The operations common to all objects with remote access.
template <class Object>
class remote_access_adapter : public object_adapter {
 public:
  ticket expose(asio::mutable_buffer memory) override {
    grant_ = object_->expose(memory, remote_access::read_write);
    return grant_.ticket();
  }

 protected:
  explicit remote_access_adapter(Object object) : object_(std::make_shared<Object>(std::move(object))) {}

  void start_access(operation_type operation, asio::mutable_buffer memory, completion done, const auto&... peer) {
    switch (operation) {
      case operation_type::put:
        return object_->async_put(memory, peer..., target, 0, std::move(done));
      case operation_type::get:
        return object_->async_get(memory, peer..., target, 0, std::move(done));
      case operation_type::put_extents:
        return object_->async_put(memory, peer..., target, make_reversed_extents(memory.size()), std::move(done));
      case operation_type::get_extents:
        return object_->async_get(memory, peer..., target, make_reversed_extents(memory.size()), std::move(done));
      case operation_type::fetch_add:
        return object_->async_fetch_add(peer..., target, 0, 1, std::move(done));
      case operation_type::compare_swap:
        return object_->async_compare_swap(peer..., target, 0, 0, 1, std::move(done));
      case operation_type::revoke:
        return grant_.async_revoke(std::move(done));
      default:
        throw std::logic_error("this object type does not support operation " +
                               std::to_string(std::to_underlying(operation)));
    }
  }

  std::shared_ptr<Object> object_;

 private:
  std::span<const extent> make_reversed_extents(std::size_t size) {
    const std::size_t page = size / pages_.size();
    for (std::size_t index = 0; index < pages_.size(); ++index)
      pages_[index] = {index * page, size - (index + 1) * page, page};
    return pages_;
  }

  std::array<extent, 100> pages_{};
  grant grant_;
};

/// Returns a handler that stores its result in `destination`, if that still exists.
template <class Destination>
auto make_storing_handler(const std::shared_ptr<Destination>& destination, completion done) {
  const auto slot = done.slot;
  return asio::bind_cancellation_slot(slot, [weak = std::weak_ptr(destination), done](error_code ec, auto result) {
    if (const auto locked = weak.lock(); locked && !ec) *locked = std::move(result);
    done(ec);
  });
}

template <class Listener, class Object, class... Options>
class connected_adapter final : public remote_access_adapter<Object> {
  using remote_access_adapter<Object>::object_;

 public:
  connected_adapter(const fabric& owner_fabric, std::string host, const Options&... options)
      : remote_access_adapter<Object>(Object(owner_fabric, options...)), host_(std::move(host)), options_(options...) {}

  address listen() override {
    listener_.emplace(object_->get_fabric(), address(host_, 0), std::get<Options>(options_)...);
    return listener_->local_address();
  }

  void set_peer_address(const address& peer) override { peer_ = peer; }

  void start(operation_type operation, asio::mutable_buffer memory, completion done) override {
    if (operation == operation_type::accept)
      return listener_->async_accept(make_storing_handler(object_, std::move(done)));
    if (operation == operation_type::shutdown) return object_->async_shutdown(std::move(done));
    if (operation == operation_type::connect) {
      object_->close();
      return object_->async_connect(peer_, std::move(done));
    }
    if constexpr (std::is_same_v<Object, stream>) {
      if (operation == operation_type::send) return object_->async_write_some(memory, std::move(done));
      if (operation == operation_type::receive) return object_->async_read_some(memory, std::move(done));
    } else {
      if (operation == operation_type::send) return object_->async_send(memory, std::move(done));
      if (operation == operation_type::receive) return object_->async_receive(memory, std::move(done));
    }
    if constexpr (!std::is_same_v<Object, msg_endpoint>) {
      // The put uses its own buffer, because a cancelled fence does not wait for it.
      static const std::array<char, 4096> page{};
      if (operation == operation_type::fence) {
        object_->async_put(asio::buffer(page), this->target, 0, asio::detached);
        return object_->async_fence(std::move(done));
      }
    }
    if constexpr (std::is_same_v<Object, channel>) {
      if (operation == operation_type::receive_message) return object_->async_receive(std::move(done));
      if (operation == operation_type::next_size) return object_->async_next_size(std::move(done));
    }
    if constexpr (std::is_same_v<Object, msg_endpoint>) {
      if (operation == operation_type::next_request) {
        request_->reset();  // The request's client then retries.
        return listener_->async_next_request(make_storing_handler(request_, std::move(done)));
      }
      if (operation == operation_type::accept_request) return request_->value().async_accept(std::move(done));
    }
    this->start_access(operation, memory, std::move(done));
  }

  void cancel() override { listener_ ? listener_->cancel() : object_->cancel(); }
  void close() override { listener_ ? listener_->close() : object_->close(); }
  [[nodiscard]] bool is_open() const override { return object_->is_open() || (listener_ && listener_->is_open()); }
  [[nodiscard]] bool uses_shared_memory() const override { return object_->provider() == "shm"; }

 private:
  std::string host_;
  std::tuple<Options...> options_;
  address peer_;
  std::optional<Listener> listener_;
  std::shared_ptr<std::optional<connection_request>> request_ = std::make_shared<std::optional<connection_request>>();
};

class rdm_adapter final : public remote_access_adapter<rdm_endpoint> {
 public:
  rdm_adapter(const fabric& owner_fabric, const std::string& host, const rdm_options& options)
      : remote_access_adapter({owner_fabric, address(host, 0), options}) {}

  address listen() override { return object_->local_address(); }
  void set_peer_address(const address& peer_address) override { peer_ = object_->add_peer(peer_address); }

  void start(operation_type operation, asio::mutable_buffer memory, completion done) override {
    if (operation == operation_type::send) return object_->async_send_to(memory, peer_, 1, std::move(done));
    if (operation == operation_type::receive)
      return object_->async_receive_from(memory, match::tag(1), std::move(done));
    if (operation == operation_type::receive_message)
      return object_->async_receive_from(match::tag(1), std::move(done));
    if (operation == operation_type::flush) return object_->async_flush(peer_, std::move(done));
    if (operation == operation_type::next_event) return object_->async_next_event(std::move(done));
    start_access(operation, memory, std::move(done), peer_);
  }

  void cancel() override { object_->cancel(); }
  void close() override { object_->close(); }
  [[nodiscard]] bool is_open() const override { return object_->is_open(); }

 private:
  peer peer_;
};

/// A publisher, and a subscriber of the peer's publisher. A send publishes a copy, and a put publishes a lease.
class pubsub_adapter final : public object_adapter {
 public:
  pubsub_adapter(const fabric& owner_fabric, const std::string& host, std::chrono::milliseconds peer_timeout)
      : fabric_(owner_fabric),
        peer_timeout_(peer_timeout),
        source_(owner_fabric, {host, 0}, {.max_queued_bytes = window, .peer_timeout = peer_timeout}) {}

  address listen() override { return source_.local_address(); }
  ticket expose(asio::mutable_buffer /*memory*/) override { return ticket::from_raw(0, 0, 1); }

  void set_peer_address(const address& peer) override {
    pool_.emplace(fabric_, 2, 5 * window, remote_access::read);
    sink_.emplace(fabric_, peer, subscriber_options{.receive_window = window, .peer_timeout = peer_timeout_});
    sink_->async_subscribe(0, 0, asio::detached);
  }

  void start(operation_type operation, asio::mutable_buffer memory, completion done) override {
    if (operation == operation_type::receive) return sink_->async_receive(std::move(done));
    // Without a subscriber, a publication would do nothing.
    if (source_.stats().subscribers.empty()) return source_.async_wait_for_subscribers(1, std::move(done));
    if (operation == operation_type::send) return source_.async_publish(0, memory, std::move(done));
    if (pool_->available() == 0) return pool_->async_acquire(std::move(done));
    source_.async_publish(0, pool_->try_acquire(), pool_->block_size(), std::move(done));
  }

  void cancel() override {
    source_.cancel();
    sink_->cancel();
    pool_->cancel();
  }
  void close() override {
    source_.close();
    sink_->close();
    pool_->cancel();
  }
  [[nodiscard]] bool is_open() const override { return !sink_->provider().empty(); }

 private:
  fabric fabric_;
  std::chrono::milliseconds peer_timeout_;
  publisher source_;
  std::optional<subscriber> sink_;
  std::optional<buffer_pool> pool_;
};

class pool_adapter final : public object_adapter {
 public:
  explicit pool_adapter(const fabric& owner_fabric) : pool_(owner_fabric, 1, 4096) {}

  address listen() override { return {}; }
  void set_peer_address(const address& /*peer*/) override {}
  ticket expose(asio::mutable_buffer /*memory*/) override { return {}; }

  void start(operation_type /*operation*/, asio::mutable_buffer /*memory*/, completion done) override {
    pool_.async_acquire(std::move(done));
  }

  void cancel() override { pool_.cancel(); }
  void close() override { throw std::logic_error("buffer_pool has no close()"); }
  [[nodiscard]] bool is_open() const override { return false; }
  void stall() override { only_block_ = pool_.try_acquire(); }

 private:
  lease only_block_;  // Outlives the pool.
  buffer_pool pool_;
};

}  // namespace

std::unique_ptr<object_adapter> object_adapter::create(object_type type, const fabric& owner_fabric,
                                                       const std::string& host,
                                                       std::chrono::milliseconds peer_timeout) {
  const channel_options options{.peer_timeout = peer_timeout, .receive_window = window};
  switch (type) {
    case object_type::msg_endpoint:
      return std::make_unique<connected_adapter<msg_listener, msg_endpoint>>(owner_fabric, host);
    case object_type::channel:
      return std::make_unique<connected_adapter<channel_listener, channel, channel_options>>(owner_fabric, host,
                                                                                             options);
    case object_type::stream:
      return std::make_unique<connected_adapter<stream_listener, stream, channel_options>>(owner_fabric, host, options);
    case object_type::pubsub:
      return std::make_unique<pubsub_adapter>(owner_fabric, host, peer_timeout);
    case object_type::buffer_pool:
      return std::make_unique<pool_adapter>(owner_fabric);
    default:
      return std::make_unique<rdm_adapter>(owner_fabric, host,
                                           rdm_options{.introductions = !is_plain(type),
                                                       .zero_copy = type == object_type::plain_rdm_zero_copy,
                                                       .receive_window = 8 * window});
  }
}

}  // namespace weft::test::faults
