// Round trips of a loaned chunk through iceoryx, which needs a running iox-roudi. MODE is `poll` or `wait`.
//
//   PROGRAM MODE SIZE            answers each chunk with another, and prints its mode when it is ready
//   PROGRAM MODE SIZE SECONDS    prints how many chunks were published, and in what time

extern "C" {
#include <iceoryx_binding_c/api.h>
}

#include "../rpc_peers/peer.hpp"

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const bool is_client = arguments.size() == 3;
  const bool is_polling = arguments.at(0) == "poll";
  const auto size = static_cast<std::uint32_t>(std::stoul(arguments.at(1)));
  iox_set_loglevel(Iceoryx_LogLevel_Error);
  iox_runtime_init(is_client ? "weft-bench-client" : "weft-bench-server");
  iox_pub_storage_t publisher_storage;
  iox_sub_storage_t subscriber_storage;
  iox_ws_storage_t wait_set_storage;
  auto* const publisher = iox_pub_init(&publisher_storage, "weft", "bench", is_client ? "request" : "reply", nullptr);
  auto* const subscriber = iox_sub_init(&subscriber_storage, "weft", "bench", is_client ? "reply" : "request", nullptr);
  auto* const wait_set = iox_ws_init(&wait_set_storage);
  if (!is_polling) iox_ws_attach_subscriber_state(wait_set, subscriber, SubscriberState_HAS_DATA, 0, nullptr);

  const auto publish_chunk = [&] {
    void* chunk = nullptr;
    if (iox_pub_loan_chunk(publisher, &chunk, size) != AllocationResult_SUCCESS)
      throw std::runtime_error("cannot loan a chunk of " + arguments[1] + " bytes");
    *static_cast<char*>(chunk) = 1;
    iox_pub_publish_chunk(publisher, chunk);
  };
  const auto receive_chunk = [&] {
    const void* chunk = nullptr;
    while (iox_sub_take_chunk(subscriber, &chunk) != ChunkReceiveResult_SUCCESS) {
      iox_notification_info_t notification = nullptr;
      std::uint64_t missed_count = 0;
      if (!is_polling) iox_ws_wait(wait_set, &notification, 1, &missed_count);
    }
    if (*static_cast<const char*>(chunk) != 1) throw std::runtime_error("a chunk's first byte is not 1");
    iox_sub_release_chunk(subscriber, chunk);
  };

  if (!is_client) std::cout << arguments[0] << '\n' << std::flush;
  while (!iox_pub_has_subscribers(publisher) ||
         iox_sub_get_subscription_state(subscriber) != SubscribeState_SUBSCRIBED) {
  }
  if (!is_client) {
    for (;; publish_chunk()) receive_chunk();
  }
  constexpr std::size_t batch_size = 32;
  for (peer::call_counter chunks(std::stod(arguments[2])); !chunks.is_finished(); chunks.add(2 * batch_size)) {
    for (std::size_t index = 0; index < batch_size; ++index) {
      publish_chunk();
      receive_chunk();
    }
  }
  iox_ws_deinit(wait_set);
  iox_sub_deinit(subscriber);
  iox_pub_deinit(publisher);
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
