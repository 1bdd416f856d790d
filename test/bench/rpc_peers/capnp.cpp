// Calls on Cap'n Proto's two-party protocol.

#include <capnp/rpc-twoparty.h>
#include <kj/async-io.h>

#include "peer.hpp"

namespace {

class echo final : public capnp::Capability::Server {
 public:
  DispatchCallResult dispatchCall(std::uint64_t /*interface*/, std::uint16_t /*method*/,
                                  capnp::CallContext<capnp::AnyPointer, capnp::AnyPointer> context) override {
    const capnp::AnyPointer::Reader request = context.getParams();
    context.getResults(request.targetSize()).setAs<capnp::Data>(request.getAs<capnp::Data>());
    return {kj::READY_NOW, false};
  }
};

void poll_until_ready(kj::Promise<void> work, kj::WaitScope& scope) {
  while (!work.poll(scope)) {
  }
  work.wait(scope);
}

void serve(const std::string& address) {
  kj::AsyncIoContext io = kj::setupAsyncIo();
  auto listener = io.provider->getNetwork().parseAddress(address.c_str()).wait(io.waitScope)->listen();
  capnp::TwoPartyServer server(kj::heap<echo>());
  peer::print_port(listener->getPort());
  poll_until_ready(server.listen(*listener), io.waitScope);
}

kj::Promise<void> call_repeatedly(capnp::Capability::Client& server, peer::call_counter& calls) {
  auto request = server.typelessRequest(1, 0, capnp::MessageSize{peer::message_size / sizeof(capnp::word) + 1, 0});
  request.initAs<capnp::Data>(peer::message_size);
  return request.send().then([&](const capnp::Response<capnp::AnyPointer>& reply) -> kj::Promise<void> {
    if (reply.getAs<capnp::Data>().size() != peer::message_size) throw std::runtime_error("a call has failed");
    calls.add();
    return calls.is_finished() ? kj::READY_NOW : call_repeatedly(server, calls);
  });
}

void run_client(const std::string& address, std::size_t depth, peer::call_counter& calls) {
  kj::AsyncIoContext io = kj::setupAsyncIo();
  auto network_address = io.provider->getNetwork().parseAddress(address.c_str()).wait(io.waitScope);
  auto connection = network_address->connect().wait(io.waitScope);
  capnp::TwoPartyClient client(*connection);
  capnp::Capability::Client server = client.bootstrap();
  auto callers = kj::heapArrayBuilder<kj::Promise<void>>(depth);
  while (callers.size() < depth) callers.add(call_repeatedly(server, calls));
  poll_until_ready(kj::joinPromises(callers.finish()), io.waitScope);
}

}  // namespace

int main(int argc, char** argv) { return peer::run(argc, argv, serve, run_client); }
