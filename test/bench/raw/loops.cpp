#include "raw/loops.hpp"

#include <rdma/fi_rma.h>

#include <vector>

#include "raw/node.hpp"
#include "support/resources.hpp"

namespace bench::raw {
namespace {

constexpr const char* name = "libfabric";

/// A node with one connection.
class link : public node {
 public:
  link(session& run, side local_side, fi_wait_obj wait = FI_WAIT_NONE)
      : node(run, local_side, wait), endpoint_(establish_connection()) {}

  fid_ep* endpoint() const { return endpoint_.get(); }

  void post_receive() {
    post([&] { return fi_recv(endpoint(), buffer(), size(), descriptor(), 0, &receive_count); });
  }

  /// Leaves at most `depth` transfers outstanding.
  void transfer(std::size_t depth, const auto& call) {
    if (started_ >= depth) poll_until(send_count, started_ - depth + 1);
    post(call);
    ++started_;
  }

  void send(std::size_t depth) {
    transfer(depth, [&] { return fi_send(endpoint(), buffer(), size(), descriptor(), 0, &send_count); });
  }

  void inject_or_send(std::size_t depth) {
    if (size() > inject_size()) return send(depth);
    post([&] { return fi_inject(endpoint(), buffer(), size(), 0); });
  }

  bool wait_for_message() { return poll_until(receive_count, ++consumed_); }

 private:
  handle<fid_ep> endpoint_;
  std::uint64_t started_ = 0;
  std::uint64_t consumed_ = 0;
};

// Each side reposts its receive after sending, while the message is in flight.
void echo(session& run, fi_wait_obj wait) {
  link client(run, side::accepting, wait);
  for (client.post_receive(); client.wait_for_message(); client.post_receive()) client.inject_or_send(2);
}

void ping(session& run, fi_wait_obj wait) {
  link server(run, side::connecting, wait);
  const std::size_t batch = get_batch_size(run.size());
  while (run.next_batch(batch)) {
    for (std::size_t i = 0; i < batch; ++i) {
      server.inject_or_send(2);
      server.post_receive();
      server.wait_for_message();
    }
  }
}

implementation make_echo_implementation(const char* title, fi_wait_obj wait) {
  return {title, [=](session& run) { echo(run, wait); }, [=](session& run) { ping(run, wait); }};
}

void send_messages(session& run) {
  // The tcp provider queues injected messages without limit, so request a completion periodically.
  constexpr std::size_t completion_interval = 1024;
  link client(run, side::accepting);
  const std::size_t depth = get_pipeline_depth(run.size());
  const bool injects = run.size() <= client.inject_size();
  for (std::size_t count = 1; !run.is_finished(); ++count) {
    injects&& count % completion_interval == 0 ? client.send(1) : client.inject_or_send(depth);
  }
}

void receive_messages(session& run) {
  link server(run, side::connecting);
  const std::size_t batch = get_batch_size(run.size());
  for (std::size_t i = 0; i < get_pipeline_depth(run.size()); ++i) server.post_receive();
  server.wait_for_message();
  server.post_receive();
  while (run.next_batch(batch)) {
    for (std::size_t i = 0; i < batch; ++i) {
      server.wait_for_message();
      server.post_receive();
    }
  }
}

void expose_memory(session& run) {
  link client(run, side::accepting);
  run.send_value(client.remote_address());
  run.send_value(client.remote_key());
  client.wait_for_message();  // No message arrives: polling drives the remote accesses.
}

template <auto Call, std::uint64_t Flags>
void access_memory(session& run) {
  link server(run, side::connecting);
  const iovec local{server.buffer(), server.size()};
  void* descriptor = server.descriptor();
  const fi_rma_iov remote{.addr = run.receive_value(), .len = server.size(), .key = run.receive_value()};
  const fi_msg_rma request{.msg_iov = &local,
                           .desc = &descriptor,
                           .iov_count = 1,
                           .rma_iov = &remote,
                           .rma_iov_count = 1,
                           .context = &server.send_count};
  const std::size_t depth = get_pipeline_depth(run.size());
  const auto start = [&] {
    server.transfer(depth, [&] { return Call(server.endpoint(), &request, FI_COMPLETION | Flags); });
  };
  // Fill the pipeline. Each later start waits for a completion.
  for (std::size_t i = 0; i < depth; ++i) start();
  while (run.next_batch(1)) start();
}

void hold_connections(session& run, std::size_t count, side local_side, side measured) {
  // A CQ with a wait fd, like weft's. Without one the provider keeps a table per connection, which would favour weft.
  node self(run, local_side, FI_WAIT_FD);
  std::vector<handle<fid_ep>> endpoints;
  endpoints.reserve(count + warm_up_connections);
  // Likewise the same number of CQs as weft opens, since the provider has a pool for each.
  const bool limits_queue_size = run.options().provider == "tcp" && FI_VERSION_LT(fi_version(), FI_VERSION(1, 18));
  const auto add_connection = [&] {
    if (limits_queue_size && !endpoints.empty() && endpoints.size() % 256 == 0)
      self.open_completion_queue(FI_WAIT_FD, 2047);
    fid_ep* endpoint = endpoints.emplace_back(self.establish_connection()).get();
    check(fi_recv(endpoint, self.buffer(), self.size(), self.descriptor(), 0, &self.receive_count), "fi_recv");
    run.synchronize();  // So that the events of two connections never mix.
  };

  for (std::size_t i = 0; i < warm_up_connections; ++i) add_connection();
  const std::size_t initial_heap = weft::test::get_heap_bytes();
  for (std::size_t i = 0; i < count; ++i) add_connection();
  if (local_side == measured) {
    run.result().operations = static_cast<double>(count);
    run.result().heap_bytes = static_cast<double>(weft::test::get_heap_bytes() - initial_heap);
  }
  run.synchronize();
}

}  // namespace

implementation round_trips() { return make_echo_implementation(name, FI_WAIT_NONE); }

implementation sleeping_round_trips(wait_object wait) {
  return wait == wait_object::any ? make_echo_implementation("libfabric, sleeping", FI_WAIT_UNSPEC)
                                  : make_echo_implementation("libfabric, sleeping on an fd", FI_WAIT_FD);
}

implementation messages() { return {name, send_messages, receive_messages}; }
implementation puts() { return {name, expose_memory, access_memory<fi_writemsg, FI_DELIVERY_COMPLETE>}; }
implementation gets() { return {name, expose_memory, access_memory<fi_readmsg, 0>}; }

implementation connection_memory(std::size_t count, side measured) {
  return {name, [=](session& run) { hold_connections(run, count, side::accepting, measured); },
          [=](session& run) { hold_connections(run, count, side::connecting, measured); }};
}

}  // namespace bench::raw
