// An endpoint with introductions, against a peer that sends arbitrary frames while the application uses and cancels it.

#include "script.hpp"
#include "stress/simulation/tagged_test_hosts.hpp"

namespace weft::fuzz {
namespace {

using namespace detail::tagged;

std::string make_frame(script& input) {
  if (input.next_below(8) == 0) return std::string(to_text(input.next_bytes()));
  control_frame frame{static_cast<frame_type>(input.next_below(10))};
  input(frame.id, frame.tag, frame.size);
  std::string bytes(control_frame::encoded_size, '\0');
  frame.fields(byte_writer(std::as_writable_bytes(std::span(bytes)).data()));
  if (frame.type <= frame_type::message) bytes.resize(input.next_number() % (2 * min_window));
  return bytes;
}

void run_script(script& input) {
  test_endpoint endpoint(5);
  test_endpoint::test_link* link = &endpoint.links.emplace_back(endpoint);
  const auto next_size = [&] { return input.next_number() % (2 * min_window); };
  while (!input.is_exhausted()) {
    switch (input.next_below(14)) {
      case 0:
        link = &endpoint.links.emplace_back(endpoint);
        if (input.next_flag()) endpoint.peer.on_connected(*link, "127.0.0.1:1");
        break;
      case 1:
        endpoint.send(std::string(next_size(), 'x'), input.next_below(3));
        break;
      case 2: {
        const std::size_t capacity = next_size();
        const auto tag = input.next_flag() ? std::optional<std::uint64_t>(input.next_below(3)) : std::nullopt;
        endpoint.receive(capacity, tag, input.next_flag());
        break;
      }
      case 3:
        endpoint.flush();
        break;
      case 4:
        if (!endpoint.operations.empty())
          endpoint.cancel(endpoint.operations[input.next_below(endpoint.operations.size())]);
        break;
      case 5:
        input.next_flag() ? endpoint.peer.leave() : endpoint.peer.cancel_all();
        break;
      case 6:
        link->delays_writes = input.next_flag();
        link->finish_write();
        break;
      case 7:
        link->end_status = input.next_flag() ? status::eof : status::connection_reset;
        break;
      default:
        link->inbox.push_back(make_frame(input));
        link->deliver();
    }
  }
  endpoint.close();
  for (const test_operation& op : endpoint.operations) {
    require(op.is_done, "every operation completes");
    require(op.result != status::ok || op.transferred <= op.size, "a message fits its receive");
  }
}

}  // namespace
}  // namespace weft::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  weft::fuzz::script input(std::as_bytes(std::span(data, size)));
  weft::fuzz::run_script(input);
  return 0;
}
