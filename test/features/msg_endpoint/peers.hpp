// weft peers that run in child processes.

#pragma once

#include "support/child_process_entry.hpp"
#include "support/fixture.hpp"

namespace weft::test {

/// Listens, prints its address, accepts one connection, and neither sends nor receives on it.
inline const child_process_entry idle_server("idle-server", [](const child_process_entry::arguments& /*args*/) {
  fabric_loop test_loop;
  msg_listener listener(test_loop.fabric, fabric_loop::get_ephemeral_address());
  child_process_entry::print_line(listener.local_address().to_string());
  const msg_endpoint peer = test_loop.wait_for_result(listener.async_accept(as_pending));
  child_process_entry::print_line("accepted");
  test_loop.run_for(process::default_timeout);
});

/// Connects to `args[0]`, from `args[1]` if given, prints its local address, sends "hello" and waits for EOF.
inline const child_process_entry hello_client("hello-client", [](const child_process_entry::arguments& args) {
  fabric_loop test_loop;
  msg_endpoint endpoint(test_loop.fabric);
  if (args.size() > 1) endpoint.bind({args[1], 0});
  test_loop.wait_for_result(endpoint.async_connect(address::parse(args.at(0)), as_pending));
  child_process_entry::print_line(endpoint.local_address().to_string());
  std::string receive_buffer(8, '\0');
  const auto received = endpoint.async_receive(asio::buffer(receive_buffer), as_pending);
  test_loop.wait(endpoint.async_send(asio::buffer("hello", 5), as_pending));
  EXPECT_THAT(test_loop.wait(received), Is(asio::error::eof));
});

}  // namespace weft::test
