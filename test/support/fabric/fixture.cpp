#include "support/fixture.hpp"

namespace weft::test {

fabric_options make_test_options() {
  fabric_options options{.provider = get_provider_option()};
  if (uses_tls()) options.tls.encrypt_data = uses_encryption();
  // Only for `rxm-copying`. On the other providers that copy, that must follow from the default options.
  if (is_zero_copy_disabled() && uses_rdm_rails() && !has_opaque_addresses()) options.zero_copy_channels = 0;
  return options;
}

std::string make_pattern(std::size_t size, std::uint32_t seed) {
  std::string bytes(size, '\0');
  for (char& byte : bytes) byte = static_cast<char>((seed = seed * 1664525 + 1013904223) >> 24);
  return bytes;
}

std::string make_long_pattern(std::size_t size) {
  const std::string period = make_pattern(10'007, static_cast<std::uint32_t>(size));
  std::string bytes;
  bytes.reserve(size);
  while (bytes.size() < size) bytes.append(period, 0, size - bytes.size());
  return bytes;
}

std::string to_text(asio::const_buffer bytes) { return detail::to_string(bytes); }

fabric_loop::fabric_loop(fabric_options options) : fabric(context.get_executor(), std::move(options)) {}
fabric_loop::~fabric_loop() = default;

address fabric_loop::get_ephemeral_address() { return {get_server_host(), 0}; }

address fabric_loop::reserve_address() { return {get_server_host(), reserve_unused_port()}; }

template <class Listener, class Object>
Object fabric_loop::connect(Object& client, Listener& listener) {
  const auto accepted = listener.async_accept(as_pending);
  wait_for_result(client.async_connect(listener.local_address(), as_pending));
  if (uses_link_transport() && !std::is_same_v<Object, msg_endpoint>) {
    EXPECT_EQ(client.provider(), get_channel_provider());
  }
  return wait_for_result(accepted);
}

template msg_endpoint fabric_loop::connect(msg_endpoint&, msg_listener&);
template channel fabric_loop::connect(channel&, channel_listener&);
template stream fabric_loop::connect(stream&, stream_listener&);

template <class Listener, class Object>
connected_pair<Object> fabric_loop::make_pair() {
  Listener listener(fabric, get_ephemeral_address());
  Object client(fabric);
  Object server = connect(client, listener);
  return {std::move(client), std::move(server)};
}

template connected_pair<msg_endpoint> fabric_loop::make_pair<msg_listener, msg_endpoint>();
template connected_pair<channel> fabric_loop::make_pair<channel_listener, channel>();
template connected_pair<stream> fabric_loop::make_pair<stream_listener, stream>();

connected_pair<msg_endpoint> fabric_loop::make_msg_pair() { return make_pair<msg_listener, msg_endpoint>(); }

template <class Object>
std::string fabric_loop::send_and_receive(Object& sender, Object& receiver, std::string_view message) {
  std::string receive_buffer(message.size() + 1, '\0');
  const auto received = receiver.async_receive(asio::buffer(receive_buffer), as_pending);
  EXPECT_EQ(wait_for_result(sender.async_send(asio::const_buffer(message.data(), message.size()), as_pending)),
            message.size());
  receive_buffer.resize(wait_for_result(received));
  return receive_buffer;
}

template std::string fabric_loop::send_and_receive(msg_endpoint&, msg_endpoint&, std::string_view);
template std::string fabric_loop::send_and_receive(channel&, channel&, std::string_view);

}  // namespace weft::test

template std::shared_ptr<weft::detail::fabric_core> weft::detail::fabric_service::make_fabric<>(
    const boost::asio::any_io_executor&, weft::fabric_options);
