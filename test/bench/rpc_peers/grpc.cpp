// Unary calls on gRPC's completion queues, or a client stream if DEPTH is 0.

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <cstdlib>
#include <memory>
#include <utility>

#include "peer.hpp"

namespace {

constexpr const char* stream_method = "/bench/discard";

/// Returns the tag of the next completed operation, and whether it has succeeded.
std::pair<void*, bool> poll_next_tag(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool is_ok = false;
  while (queue.AsyncNext(&tag, &is_ok, gpr_time_0(GPR_CLOCK_MONOTONIC)) != grpc::CompletionQueue::GOT_EVENT) {
  }
  return {tag, is_ok};
}

template <class Call>
std::unique_ptr<Call> poll_next_call(grpc::CompletionQueue& queue) {
  const auto [tag, is_ok] = poll_next_tag(queue);
  std::unique_ptr<Call> call(static_cast<Call*>(tag));
  return is_ok ? std::move(call) : nullptr;
}

// Both sides use TLS if the environment has their part of the credentials, in PEM format.
std::shared_ptr<grpc::ServerCredentials> make_server_credentials() {
  const char* const certificate = std::getenv("WEFT_BENCH_CERTIFICATE");
  const char* const private_key = std::getenv("WEFT_BENCH_PRIVATE_KEY");
  if (!certificate || !private_key) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({private_key, certificate});
  return grpc::SslServerCredentials(options);
}

std::shared_ptr<grpc::ChannelCredentials> make_client_credentials() {
  const char* const root = std::getenv("WEFT_BENCH_CA");
  return root ? grpc::SslCredentials({root, "", ""}) : grpc::InsecureChannelCredentials();
}

struct server_call {
  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter stream{&context};
  grpc::ByteBuffer bytes;
  std::size_t steps = 0;
  bool is_stream = false;
};

void serve(const std::string& address) {
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(address, make_server_credentials(), &port).RegisterAsyncGenericService(&service);
  builder.AddChannelArgument(GRPC_ARG_MINIMAL_STACK, 1);
  const auto queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  const auto request_call = [&] {
    auto* const call = new server_call;
    service.RequestCall(&call->context, &call->stream, queue.get(), queue.get(), call);
  };
  for (int count = 0; count < 128; ++count) request_call();
  peer::print_port(port);
  for (;;) {
    std::unique_ptr<server_call> call = poll_next_call<server_call>(*queue);
    if (!call || (++call->steps == 3 && !call->is_stream)) continue;
    server_call* const active_call = call.release();
    if (active_call->steps == 1) {
      request_call();
      active_call->is_stream = active_call->context.method() == stream_method;
    }
    if (active_call->steps == 1 || active_call->is_stream) {
      active_call->stream.Read(&active_call->bytes, active_call);
    } else {
      active_call->stream.WriteAndFinish(active_call->bytes, {}, grpc::Status::OK, active_call);
    }
  }
}

struct client_call {
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
  grpc::ByteBuffer reply;
  grpc::Status status;
};

// Without the buffer hint, each write would wait for a system call of its own.
void write_stream_values(grpc::GenericStub& stub, grpc::CompletionQueue& queue, const grpc::ByteBuffer& value,
                         peer::call_counter& values) {
  grpc::ClientContext context;
  const auto stream = stub.PrepareCall(&context, stream_method, &queue);
  for (stream->StartCall(&context);; stream->Write(value, grpc::WriteOptions().set_buffer_hint(), &context)) {
    if (!poll_next_tag(queue).second) throw std::runtime_error("a write has failed");
    values.add();
    if (values.is_finished()) return context.TryCancel();
  }
}

void run_client(const std::string& address, std::size_t depth, peer::call_counter& calls) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_MINIMAL_STACK, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::GenericStub stub(grpc::CreateCustomChannel("ipv4:" + address, make_client_credentials(), arguments));
  grpc::CompletionQueue queue;
  const grpc::Slice bytes(std::string(peer::message_size, 'x'));
  const grpc::ByteBuffer request(&bytes, 1);
  if (depth == 0) return write_stream_values(stub, queue, request, calls);
  const std::string method = "/bench/echo";
  const auto start = [&] {
    auto* const new_call = new client_call;
    new_call->reader = stub.PrepareUnaryCall(&new_call->context, method, request, &queue);
    new_call->reader->StartCall();
    new_call->reader->Finish(&new_call->reply, &new_call->status, new_call);
  };
  for (std::size_t count = 0; count < depth; ++count) start();
  while (depth > 0) {
    const std::unique_ptr<client_call> completed_call = poll_next_call<client_call>(queue);
    if (!completed_call || completed_call->reply.Length() != peer::message_size)
      throw std::runtime_error("a call has failed");
    calls.add();
    if (calls.is_finished()) {
      --depth;
    } else {
      start();
    }
  }
}

}  // namespace

int main(int argc, char** argv) { return peer::run(argc, argv, serve, run_client); }
