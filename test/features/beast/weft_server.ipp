inline asio::awaitable<void> run_session(weft::beast_stream stream) {
  beast::flat_buffer buffer;
  for (bool more = true; more;) {
    http::request<http::string_body> request;
    stream.expires_after(30s);
    co_await http::async_read(stream, buffer, request, asio::deferred);
    more = request.keep_alive();

    http::response<http::string_body> response(http::status::ok, 11, "echo: " + request.body());
    response.keep_alive(more);
    response.prepare_payload();
    co_await http::async_write(stream, response, asio::deferred);
  }
  stream.socket().shutdown(tcp::socket::shutdown_send);
}

inline asio::awaitable<void> serve(weft::stream_listener acceptor) {
  for (;;) {
    const asio::any_io_executor strand = asio::make_strand(acceptor.get_executor());
    auto socket = co_await acceptor.async_accept(strand, asio::deferred);
    asio::co_spawn(strand, run_session(weft::beast_stream(std::move(socket))), asio::detached);
  }
}

inline auto listen(asio::io_context& context, const tcp::endpoint& endpoint) {
  // Any number of threads may run the context.
  return weft::stream_listener(weft::fabric(context.get_executor()), endpoint);
}
