#include "on_asio/interfaces.hpp"

#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>

#include <chrono>

#include "on_asio/links.hpp"

namespace bench::on_asio {
namespace {

enum class step { send, receive, receive_message, access };

/// The part of one side's state that does not depend on the type of its connection.
class workload_state {
 public:
  workload_state(environment env, workload work, call_options options, side local_side)
      : env(env), work(work), options(options), is_client_(local_side == side::connecting) {
    const step receive = options.receives_message ? step::receive_message : step::receive;
    if (work == workload::round_trips) {
      steps = is_client_ ? std::vector{step::send, receive} : std::vector{receive, step::send};
    } else if (work == workload::unidirectional) {
      steps = {is_client_ ? receive : step::send};
    } else {
      // The server's receive never completes, and drives the remote accesses.
      steps = {is_client_ ? step::access : step::receive};
    }
    for (std::size_t offset = 0; offset < buffer.size(); offset += extent_size) {
      const std::size_t size = std::min(extent_size, buffer.size() - offset);
      extents.push_back({offset, buffer.size() - offset - size, size});
    }
    if (options.uses_strand) executor = asio::make_strand(env.context);
  }

  /// Advances `index` to the next step. When the run is finished, stops the context and returns false.
  bool advance(std::size_t& index) {
    if (++index < steps.size()) return true;
    index = 0;
    if (!is_client_ || --remaining_count_ > 0) return true;
    remaining_count_ = get_batch_size(buffer.size());
    if (env.run.next_batch(remaining_count_)) return true;
    env.context.stop();
    return false;
  }

  const environment env;
  const workload work;
  const call_options options;
  asio::any_io_executor executor = env.context.get_executor();
  std::vector<step> steps;
  std::vector<std::byte> storage = std::vector(env.run.size() + 1, std::byte{1});
  const asio::mutable_buffer buffer = asio::buffer(storage) + 1;
  std::vector<weft::extent> extents;
  weft::ticket ticket;

 private:
  const bool is_client_;
  std::size_t remaining_count_ = 1;
};

template <class Connections>
class interface_user : public workload_state {
  using link = connected_link<Connections>;
  static constexpr bool is_channel = std::is_same_v<Connections, channel_connections>;

 public:
  using workload_state::workload_state;

  static asio::awaitable<void> run(std::shared_ptr<interface_user> self, side local_side) {
    self->link_ = co_await link::open(self->env, local_side);
    if constexpr (is_channel) self->exchange_ticket(local_side);
    asio::post(self->executor, [user = self.get()] { user->start_workers(); });
    co_await asio::steady_timer(self->env.context, asio::steady_timer::time_point::max()).async_wait(asio::deferred);
  }

 private:
  struct callback {
    using executor_type = asio::any_io_executor;
    [[nodiscard]] executor_type get_executor() const noexcept { return self->executor; }

    void operator()(boost::system::error_code ec, const auto& /*result*/) {
      if (ec && !self->env.run.is_finished()) throw boost::system::system_error(ec);
      if (!ec && self->advance(index)) self->start_with_callback(index);
    }

    interface_user* self;
    std::size_t index;
  };

  void exchange_ticket(side local_side) {
    if (work == workload::round_trips || work == workload::unidirectional) return;
    if (local_side == side::connecting) {
      ticket = weft::ticket::parse(env.run.receive_text());
    } else {
      // An atomic needs an aligned word.
      const auto memory = work == workload::fetch_add ? asio::buffer(storage) : buffer;
      env.run.send_text(
          grant_.emplace(link_->socket.expose(memory, weft::remote_access::read_write)).ticket().to_string());
    }
  }

  void start_workers() {
    for (std::size_t count = 0; count < (link::is_byte_stream ? 1 : options.depth); ++count) start_worker();
  }

  void start_worker() {
    if constexpr (!Connections::is_tcp) {
      if (options.uses_callbacks) return start_with_callback(0);
      if (options.has_timeout) return env.spawn(loop(weft::with_timeout(std::chrono::seconds(60))), executor);
    }
    env.spawn(loop(asio::deferred), executor);
  }

  auto send(auto token) {
    if constexpr (link::is_byte_stream) {
      return asio::async_write(link_->socket, buffer, link::transfer_all_unlimited, std::move(token));
    } else {
      return link_->socket.async_send(buffer, std::move(token));
    }
  }

  auto receive(auto token) {
    if constexpr (link::is_byte_stream) {
      return asio::async_read(link_->socket, buffer, link::transfer_all_unlimited, std::move(token));
    } else {
      return link_->socket.async_receive(buffer, std::move(token));
    }
  }

  void start_with_callback(std::size_t index) {
    if constexpr (is_channel) {
      if (steps[index] == step::receive_message) return link_->socket.async_receive(callback{this, index});
    }
    steps[index] == step::send ? send(callback{this, index}) : receive(callback{this, index});
  }

  asio::awaitable<void> loop(auto token) {
    std::size_t index = 0;
    do {
      if (steps[index] == step::send) {
        co_await send(token);
      } else if (steps[index] == step::receive) {
        co_await receive(token);
      } else if constexpr (is_channel) {
        weft::channel& channel = link_->socket;
        if (steps[index] == step::receive_message) {
          co_await channel.async_receive(token);
        } else if (work == workload::fetch_add) {
          co_await channel.async_fetch_add(ticket, 0, 1);
        } else if (work == workload::put) {
          co_await channel.async_put(buffer, ticket, 0);
        } else if (work == workload::get) {
          co_await channel.async_get(buffer, ticket, 0);
        } else if (work == workload::put_extents) {
          co_await channel.async_put(buffer, ticket, extents);
        } else {
          co_await channel.async_get(buffer, ticket, extents);
        }
      }
    } while (advance(index));
  }

  std::shared_ptr<link> link_;
  std::optional<weft::grant> grant_;
};

template <class Connections>
entry_point make_entry_point(workload work, call_options options, side local_side) {
  return [=](environment env) {
    using user = interface_user<Connections>;
    return user::run(std::make_shared<user>(env, work, options, local_side), local_side);
  };
}

}  // namespace

implementation use_interface(configuration config, workload work, call_options options) {
  const auto make_entry = config.transport_type == transport::channel      ? make_entry_point<channel_connections>
                          : config.transport_type == transport::stream     ? make_entry_point<stream_connections>
                          : config.transport_type == transport::tcp_socket ? make_entry_point<tcp_connections>
                                                                           : make_entry_point<msg_connections>;
  if (options.uses_strand) config.thread_count = 4;
  return make_implementation(config, make_entry(work, options, side::accepting),
                             make_entry(work, options, side::connecting));
}

}  // namespace bench::on_asio
