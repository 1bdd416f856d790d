#pragma once

#include <gtest/gtest.h>

#include "network.hpp"

namespace weft::simulation {

/// A transfer that owns its single buffer.
template <class Op>
struct buffered_operation : Op {
  explicit buffered_operation(std::string contents) : data(std::move(contents)) {
    this->buffers = {&view, 1};
    this->size = data.size();
  }
  std::string data;
  segment view = std::as_writable_bytes(std::span(data));
};

inline negotiated_parameters as_client(negotiated_parameters server_parameters) {
  server_parameters.is_client = true;
  return server_parameters;
}

/// Two connected sessions, with one rail for each element of `rates`.
struct session_pair {
  static constexpr std::size_t window = 4096;
  static constexpr std::size_t max_message_size = 1U << 26U;

  struct configuration {
    std::size_t packet;
    std::size_t window;
    link_properties link_traits{};
  };

  explicit session_pair(const std::vector<double>& rates = {1e9}, std::uint64_t seed = 1,
                        configuration config = {8192, window, {}})
      : event_loop(seed),
        parameters{framing::messages,
                   rates.size() > 1,
                   config.packet,
                   10s,
                   {config.window, max_message_size, 10s, 1s},
                   {config.window, max_message_size, 10s, 1s}} {
    local.on_complete = remote.on_complete = [this](operation& op) { completed.insert(&op); };
    for (const double rate : rates) {
      links.push_back(std::make_shared<simulated_link>(event_loop, make_rail_id(1, links.size()),
                                                       std::array{&local, &remote}, rate, config.link_traits));
      links.back()->connect();
    }
    run_for(10ms);
  }

  /// Lets the sessions open bulk rails, with one element of `rates` for each path.
  void enable_bulk_rails(std::vector<double> rates = {1e9}) {
    remote.on_bulk_requested = [](rail_id /*main_rail*/) { return true; };
    local.on_bulk_requested = [this, rates = std::move(rates)](rail_id main_rail) {
      const std::size_t path = get_path_index(main_rail);
      links.push_back(std::make_shared<simulated_link>(event_loop, make_bulk_id(++serial, path),
                                                       std::array{&local, &remote}, rates.at(path)));
      links.back()->connect();
      return true;
    };
  }

  void run_for(duration run_time) {
    bool has_elapsed = false;
    event_loop.schedule_after(run_time, [&] { has_elapsed = true; });
    while (!has_elapsed) event_loop.run_next_event();
  }

  void wait_for_completion(operation& op) {
    const time_point limit = event_loop.now() + 1min;
    while (!completed.contains(&op))
      require(event_loop.run_next_event() && event_loop.now() < limit, "the operation completes");
    completed.erase(&op);
  }

  /// Delivers `packet` to the local session as if the remote one had sent it.
  void inject_packet(std::string_view packet) { links[0]->rails[0].receive(to_bytes(packet)); }

  /// Sends a message from `local` to `remote`, and returns the virtual time that it took.
  duration send_and_receive(std::size_t size) {
    buffered_operation<transfer> send(std::string(size, 'x'));
    buffered_operation<receive_operation> receive(std::string(size, '?'));
    const time_point start = event_loop.now();
    local.protocol.send(send);
    remote.protocol.receive(receive);
    wait_for_completion(receive);
    remote.protocol.take_result(receive);
    wait_for_completion(send);
    EXPECT_TRUE(receive.data == send.data);
    return event_loop.now() - start;
  }

  simulator event_loop;
  negotiated_parameters parameters;
  node local{event_loop, as_client(parameters)};
  node remote{event_loop, parameters};
  std::vector<std::shared_ptr<simulated_link>> links;
  std::set<operation*> completed;
  std::uint32_t serial = 0;  ///< Of the latest bulk rail.
};

template <class Frame>
std::string encode_frame(Frame frame_fields, std::size_t bytes = 0) {
  std::array<std::byte, frame::max_size> storage{};
  byte_writer out(storage.data());
  if constexpr (requires { Frame::code; }) out(Frame::code);
  frame_fields.fields(out);
  return std::string(to_text(out.get_written())) + std::string(bytes, 'x');
}

/// A packet header for a rail without receive credit.
inline std::string encode_header(packet_header frame_fields) {
  return encode_frame(frame_fields) + encode_frame(receive_credit{});
}

}  // namespace weft::simulation
