#include "on_asio/queues.hpp"

#include <weft/weft.hpp>

#include <boost/asio/io_context.hpp>

#include <functional>
#include <ranges>
#include <vector>

#include "on_asio/operations.hpp"

namespace bench::on_asio {
namespace {

/// Type-erased operations on a pair of endpoints.
struct endpoint_pair {
  using call = std::function<void(operation_group&, std::uint64_t tag)>;

  call send;
  call receive_at_sender;
  call receive;
  std::function<void(operation_group&, const std::vector<asio::const_buffer>&)> send_segments;
  std::function<void(operation_group&, asio::mutable_buffer)> receive_contiguous;
  std::function<void()> close;
};

std::array<std::byte, small_size> small_message;

void start_send(auto& socket, const auto& buffers, operation_group& group) {
  if constexpr (requires { socket.async_write_some(buffers, group.make_token()); }) {
    socket.async_write_some(buffers, group.make_token());
  } else {
    socket.async_send(buffers, group.make_token());
  }
}

void start_receive(auto& socket, asio::mutable_buffer buffer, operation_group& group) {
  if constexpr (requires { socket.async_read_some(buffer, group.make_token()); }) {
    socket.async_read_some(buffer, group.make_token());
  } else {
    socket.async_receive(buffer, group.make_token());
  }
}

template <class Socket, class Listener>
endpoint_pair make_connected_pair(asio::io_context& context, const weft::fabric& fabric, const weft::address& address) {
  Listener listener(fabric, address);
  const auto client = std::make_shared<Socket>(fabric);
  const auto server = std::make_shared<Socket>(fabric);

  listener.async_accept([&](boost::system::error_code /*ec*/, Socket accepted) { *server = std::move(accepted); });
  operation_group connecting(context);
  client->async_connect(listener.local_address(), connecting.make_token());
  connecting.wait_for_all();
  for (context.restart(); !server->is_open();) context.run_one();

  const auto small = asio::buffer(small_message);
  return {[=](operation_group& group, std::uint64_t /*tag*/) { start_send(*client, small, group); },
          [=](operation_group& group, std::uint64_t /*tag*/) { start_receive(*client, small, group); },
          nullptr,
          [=](operation_group& group, const std::vector<asio::const_buffer>& segments) {
            start_send(*client, segments, group);
          },
          [=](operation_group& group, asio::mutable_buffer buffer) { start_receive(*server, buffer, group); },
          [=] {
            client->close();
            server->close();
          }};
}

endpoint_pair make_connectionless_pair(const weft::fabric& fabric, const weft::address& address) {
  const weft::rdm_options options{.receive_window = 16 * mebibyte};
  const auto sender = std::make_shared<weft::rdm_endpoint>(fabric, address, options);
  const auto receiver = std::make_shared<weft::rdm_endpoint>(fabric, address, options);
  const weft::peer destination = sender->add_peer(receiver->local_address());
  const auto small = asio::buffer(small_message);
  const auto make_receive_function = [small](const std::shared_ptr<weft::rdm_endpoint>& endpoint) {
    return [=](operation_group& group, std::uint64_t tag) {
      endpoint->async_receive_from(small, weft::match::tag(tag), group.make_token());
    };
  };
  return {[=](operation_group& group, std::uint64_t tag) {
            sender->async_send_to(small, destination, tag, group.make_token());
          },
          make_receive_function(sender),
          make_receive_function(receiver),
          [=](operation_group& group, const std::vector<asio::const_buffer>& segments) {
            sender->async_send_to(segments, destination, 0, group.make_token());
          },
          [=](operation_group& group, asio::mutable_buffer buffer) {
            receiver->async_receive_from(buffer, weft::match::any(), group.make_token());
          },
          [=] {
            sender->close();
            receiver->close();
          }};
}

void cancel_many(asio::io_context& context, const endpoint_pair& pair, std::size_t length, bool with_receives) {
  operation_group sends(context);
  operation_group receives(context);
  for (std::size_t count = 0; count < length; ++count) {
    pair.send(sends, count);
    if (with_receives) pair.receive_at_sender(receives, count);
  }
  (with_receives ? receives : sends).cancel_newest_first();
  pair.close();
  sends.wait_for_all();
  receives.wait_for_all();
}

void match_in_reverse(asio::io_context& context, const endpoint_pair& pair, std::size_t length) {
  operation_group group(context);
  for (std::size_t tag = 0; tag < length; ++tag) pair.receive(group, tag);
  for (std::size_t tag = length; tag-- > 0;) pair.send(group, tag);
  group.wait_for_all();

  for (std::size_t tag = 0; tag <= length; ++tag) pair.send(group, tag);
  pair.receive(group, length);
  group.wait_for_all();
  for (std::size_t tag = length; tag-- > 0;) pair.receive(group, tag);
  group.wait_for_all();
}

void gather_many(asio::io_context& context, const endpoint_pair& pair, std::size_t length) {
  const std::vector<asio::const_buffer> segments(length, asio::buffer(small_message));
  std::vector<std::byte> buffer(length * small_size);
  operation_group group(context);
  pair.receive_contiguous(group, asio::buffer(buffer));
  pair.send_segments(group, segments);
  group.wait_for_all();
}

void add_many_peers(asio::io_context& context, const weft::fabric& fabric, const weft::address& address,
                    std::size_t length) {
  weft::rdm_endpoint endpoint(fabric, address);
  operation_group receives(context);
  std::vector<weft::peer> peers;
  for (std::size_t count = 0; count < length; ++count) {
    peers.push_back(endpoint.add_peer({"127.0.1.1", static_cast<std::uint16_t>(count + 1)}));
    endpoint.async_receive_from(asio::buffer(small_message), weft::match::any().from(peers.back()),
                                receives.make_token());
  }
  for (const weft::peer& peer : std::views::reverse(peers)) endpoint.remove_peer(peer);
  receives.wait_for_all();
}

void run_batches(session& run, const configuration& config, queue_work work, std::size_t length) {
  asio::io_context context(1);
  const bool is_rdm = config.transport_type == transport::rdm;
  const weft::fabric fabric(context.get_executor(), {.provider = run.options().provider});
  const weft::address address(run.options().host, 0);
  while (run.next_batch(length)) {
    if (work == queue_work::add_peers) {
      add_many_peers(context, fabric, address, length);
      continue;
    }
    const endpoint_pair pair =
        is_rdm ? make_connectionless_pair(fabric, address)
        : config.transport_type == transport::channel
            ? make_connected_pair<weft::channel, weft::channel_listener>(context, fabric, address)
        : config.transport_type == transport::stream
            ? make_connected_pair<weft::stream, weft::stream_listener>(context, fabric, address)
            : make_connected_pair<weft::msg_endpoint, weft::msg_listener>(context, fabric, address);
    if (work == queue_work::match_in_reverse) {
      match_in_reverse(context, pair, length);
    } else if (work == queue_work::gather) {
      gather_many(context, pair, length);
    } else {
      cancel_many(context, pair, length, work == queue_work::cancel_receives);
    }
  }
}

}  // namespace

implementation queue_workload(const configuration& config, queue_work work, std::size_t length) {
  return {config.name, [](session& /*run*/) {}, [=](session& run) { run_batches(run, config, work, length); }};
}

}  // namespace bench::on_asio
