#pragma once

#include <functional>
#include <map>

#include "channel/rails.hpp"
#include "transport/msg/dialer.hpp"

namespace weft::detail {

/// Opens a client's bulk rails, each with the addresses and the provider of its main rail.
class bulk_dialer {
 public:
  using rail_handler = std::function<void(connected_rail)>;
  using failure_handler = std::function<void(std::size_t path, const failure& cause)>;

  /// `local_hello` is a `join` request that carries the server's channel id.
  bulk_dialer(engine& io_engine, const protocol::hello& local_hello, rail_handler on_rail, failure_handler on_failure)
      : engine_(io_engine), hello_(local_hello), on_rail_(std::move(on_rail)), on_failure_(std::move(on_failure)) {}

  /// Starts one connection attempt, to the port of the main rail if `port` is zero. Returns false if the rail serial
  /// numbers are exhausted.
  bool start_dial(std::size_t path, const connection_info& main_rail_info, std::uint16_t port,
                  const std::function<bulk_secrets(protocol::rail_id)>& get_secrets) {
    if (serial_ == protocol::max_serial) return false;
    const protocol::rail_id id = hello_.rail = protocol::make_bulk_id(++serial_, path);
    const bulk_secrets secrets = get_secrets(id);
    hello_.secret = secrets.client;
    attempt& new_attempt = attempts_.try_emplace(path, *this, path).first->second;
    const location server{main_rail_info.remote.host, port == 0 ? main_rail_info.remote.port : port};
    new_attempt.active_dialer = make_owned<dialer>(
        engine_, server, location{main_rail_info.local.host, 0}, make_msg_rail_factory(engine_, hello_),
        [this, id, secrets](dialer::dial_result result) { on_dialled(id, secrets.server, std::move(result)); },
        main_rail_info.provider);
    new_attempt.deadline.expire_after(dial_timeout);
    return true;
  }

  void close() noexcept {
    for (const auto& [path, path_attempt] : attempts_) cancel_attempt(path);
  }

  [[nodiscard]] engine& get_engine() const noexcept { return engine_; }

 private:
  // Short, because the server has just sent its invitation and transfers wait for the rail.
  static constexpr std::chrono::seconds dial_timeout{3};

  struct attempt {
    attempt(bulk_dialer& parent, std::size_t path)
        : deadline(parent.engine_, [&parent, path] {
            parent.cancel_attempt(path);
            parent.on_failure_(path, {status::timed_out,
                                      format_text("no response from the listener within {} s", dial_timeout.count())});
          }) {}

    owned<dialer> active_dialer;
    timer deadline;
  };

  void on_dialled(protocol::rail_id id, std::uint64_t expected_secret, dialer::dial_result result) {
    cancel_attempt(get_path_index(id));
    protocol::hello reply;
    try {
      if (!result.connection) throw failure(result.error, result.error_text);
      reply = protocol::hello::decode(result.connection->get_private_data());
      reply.expect_acceptance();
      if (reply.channel != hello_.channel || reply.secret != expected_secret)
        throw failure(status::connection_refused, "another server accepted the bulk rail");
    } catch (const failure& cause) {
      return on_failure_(get_path_index(id), cause);
    }
    on_rail_(as_rail(id, std::move(result.connection), reply));
  }

  void cancel_attempt(std::size_t path) noexcept {
    attempt& finished_attempt = attempts_.find(path)->second;
    finished_attempt.active_dialer.reset();
    finished_attempt.deadline.cancel();
  }

  engine& engine_;
  protocol::hello hello_;
  rail_handler on_rail_;
  failure_handler on_failure_;
  std::map<std::size_t, attempt> attempts_;  // By path index.
  std::uint32_t serial_ = 0;
};

}  // namespace weft::detail
