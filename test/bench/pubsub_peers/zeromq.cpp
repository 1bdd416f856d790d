// ZeroMQ's lossless XPUB and SUB sockets. Their queues hold 8 MiB, as weft's do.
//
//   PROGRAM ENDPOINT SIZE SUBSCRIBERS            publishes, and prints its endpoint
//   PROGRAM ENDPOINT SIZE SUBSCRIBERS SECONDS    prints how many publications all subscribers got, and in what time

#include <zmq.h>

#include <algorithm>
#include <array>

#include "../rpc_peers/peer.hpp"

namespace {

void check_result(int result) {
  if (result < 0) throw std::runtime_error(zmq_strerror(zmq_errno()));
}

void set_option(void* socket, int option, int value) {
  check_result(zmq_setsockopt(socket, option, &value, sizeof value));
}

void* open_socket(void* context, int type, std::size_t size) {
  void* const socket = zmq_socket(context, type);
  for (const int option : {ZMQ_SNDHWM, ZMQ_RCVHWM})
    set_option(socket, option, static_cast<int>(std::max<std::size_t>((std::size_t{8} << 20U) / size, 2)));
  return socket;
}

[[noreturn]] void publish(void* context, const std::string& endpoint, std::size_t size, std::size_t subscriber_count) {
  void* const socket = open_socket(context, ZMQ_XPUB, size);
  for (const int option : {ZMQ_XPUB_NODROP, ZMQ_XPUB_VERBOSE}) set_option(socket, option, 1);
  check_result(zmq_bind(socket, endpoint.c_str()));
  std::array<char, 256> text{};
  std::size_t text_size = text.size();
  check_result(zmq_getsockopt(socket, ZMQ_LAST_ENDPOINT, text.data(), &text_size));
  std::cout << text.data() << '\n' << std::flush;
  while (subscriber_count-- > 0) check_result(zmq_recv(socket, text.data(), text.size(), 0));
  for (const std::vector<char> payload(size, 1);;) check_result(zmq_send(socket, payload.data(), size, 0));
}

void subscribe(void* context, const std::string& endpoint, std::size_t size, std::size_t subscriber_count,
               double seconds) {
  std::vector<void*> sockets;
  while (sockets.size() < subscriber_count) {
    sockets.push_back(open_socket(context, ZMQ_SUB, size));
    check_result(zmq_setsockopt(sockets.back(), ZMQ_SUBSCRIBE, "", 0));
    check_result(zmq_connect(sockets.back(), endpoint.c_str()));
  }
  zmq_msg_t message;
  zmq_msg_init(&message);
  const std::size_t batch_size = std::clamp<std::size_t>((std::size_t{1} << 20U) / size, 1, 32);
  for (peer::call_counter publications(seconds); !publications.is_finished(); publications.add(batch_size)) {
    for (void* socket : sockets) {
      for (std::size_t index = 0; index < batch_size; ++index) check_result(zmq_msg_recv(&message, socket, 0));
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const std::size_t size = std::stoul(arguments.at(1));
  const std::size_t subscriber_count = std::stoul(arguments.at(2));
  if (arguments.size() == 3) publish(zmq_ctx_new(), arguments[0], size, subscriber_count);
  subscribe(zmq_ctx_new(), arguments[0], size, subscriber_count, std::stod(arguments[3]));
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
