#include "stress/strict_nic/raw_endpoint.hpp"

#include <arpa/inet.h>

#include <array>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "support/process.hpp"

namespace weft::test {
namespace {

void check_result(ssize_t result, const char* call) {
  if (result < 0) throw std::runtime_error(std::string(call) + ": " + fi_strerror(static_cast<int>(-result)));
}

template <class T>
void open_into(raw_handle<T>& owner, const char* name, const auto& call) {
  T* object = nullptr;
  check_result(call(&object), name);
  owner.reset(object);
}

struct raw_event {
  ssize_t read(fid_eq* from, std::uint64_t flags = 0) {
    return fi_eq_read(from, &kind, &storage, sizeof storage, flags);
  }
  [[nodiscard]] fi_info* info() const { return reinterpret_cast<const fi_eq_cm_entry*>(&storage)->info; }

  std::uint32_t kind = 0;
  alignas(fi_eq_cm_entry) std::array<char, sizeof(fi_eq_cm_entry) + 256> storage{};
};

}  // namespace

raw_handle<fi_info> get_tcp_info(std::uint16_t port, std::uint64_t flags, int mr_mode, bool requests_hmem) {
  const raw_handle<fi_info> hints(fi_allocinfo());
  hints->caps = FI_MSG | FI_RMA | (requests_hmem ? FI_HMEM : 0);
  hints->addr_format = FI_SOCKADDR_IN;
  hints->ep_attr->type = FI_EP_MSG;
  hints->domain_attr->mr_mode = mr_mode | (requests_hmem ? FI_MR_HMEM : 0);
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  hints->fabric_attr->prov_name = ::strdup("tcp");
  fi_info* found = nullptr;
  fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", std::to_string(port).c_str(), flags, hints.get(), &found);
  return raw_handle<fi_info>(found);
}

std::uint16_t raw_endpoint::listen() {
  const raw_handle<fi_info> info = get_tcp_info(0, FI_SOURCE, verbs_mr_mode, options_.requests_hmem);
  open_fabric(*info);
  open_into(listener, "fi_passive_ep", [&](auto out) { return fi_passive_ep(fabric.get(), info.get(), out, nullptr); });
  check_result(fi_pep_bind(listener.get(), &events->fid, 0), "fi_pep_bind");
  check_result(fi_listen(listener.get()), "fi_listen");
  sockaddr_in bound{};
  std::size_t size = sizeof bound;
  check_result(fi_getname(&listener->fid, &bound, &size), "fi_getname");
  return ntohs(bound.sin_port);
}

void raw_endpoint::connect(std::uint16_t port, std::string_view private_data) {
  const raw_handle<fi_info> info = get_tcp_info(port, 0, verbs_mr_mode, options_.requests_hmem);
  open_fabric(*info);
  open_endpoint(*info);
  check_result(fi_connect(get_ep(), info->dest_addr, private_data.data(), private_data.size()), "fi_connect");
}

raw_handle<fi_info> raw_endpoint::wait_for_request() {
  raw_event request;
  poll_until([&] { return request.read(events.get()) > 0; });
  return raw_handle<fi_info>(request.info());
}

void raw_endpoint::open_endpoint(fi_info& info) {
  info.tx_attr->size = info.rx_attr->size = options_.depth;
  fi_cq_attr attributes{.size = options_.queue_size, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
  open_into(domain, "fi_domain", [&](auto out) { return fi_domain(fabric.get(), &info, out, nullptr); });
  open_into(queue, "fi_cq_open", [&](auto out) { return fi_cq_open(domain.get(), &attributes, out, nullptr); });
  region = register_memory(bytes, any_access);
  open_into(endpoint, "fi_endpoint", [&](auto out) { return fi_endpoint(domain.get(), &info, out, nullptr); });
  check_result(fi_ep_bind(get_ep(), &events->fid, 0), "fi_ep_bind");
  check_result(fi_ep_bind(get_ep(), &queue->fid, FI_TRANSMIT | FI_RECV | options_.bind_flags), "fi_ep_bind");
  check_result(fi_enable(get_ep()), "fi_enable");
}

void raw_endpoint::accept(std::string_view private_data) {
  check_result(fi_accept(get_ep(), private_data.data(), private_data.size()), "fi_accept");
}

void raw_endpoint::wait_for_event(std::uint32_t event) {
  raw_event next;
  poll_until([&] { return next.read(events.get()) > 0; });
  if (next.kind != event) throw std::runtime_error(std::string("unexpected ") + fi_tostr(&next.kind, FI_TYPE_EQ_EVENT));
}

fi_eq_err_entry raw_endpoint::wait_for_rejection() {
  poll_until([&] { return raw_event().read(events.get()) == -FI_EAVAIL; });
  fi_eq_err_entry rejection{};
  check_result(fi_eq_readerr(events.get(), &rejection, 0), "fi_eq_readerr");
  return rejection;
}

fi_cq_err_entry raw_endpoint::wait_for_completion() {
  fi_cq_msg_entry entry{};
  ssize_t result = 0;
  poll_until([&] { return (result = fi_cq_read(queue.get(), &entry, 1)) != -FI_EAGAIN; });
  fi_cq_err_entry outcome{.op_context = entry.op_context, .flags = entry.flags, .len = entry.len};
  check_result(result == -FI_EAVAIL ? fi_cq_readerr(queue.get(), &outcome, 0) : result, "fi_cq_read");
  return outcome;
}

raw_handle<fid_mr> raw_endpoint::register_memory(std::string& memory, std::uint64_t access) const {
  raw_handle<fid_mr> registration;
  open_into(registration, "fi_mr_reg", [&](auto out) {
    return fi_mr_reg(domain.get(), memory.data(), memory.size(), access, 0, 0, 0, out, nullptr);
  });
  return registration;
}

ssize_t raw_endpoint::send(std::size_t size, void* context) {
  return fi_send(get_ep(), bytes.data(), size, get_descriptor(), 0, context);
}

ssize_t raw_endpoint::receive(std::size_t size, void* context) {
  return fi_recv(get_ep(), bytes.data(), size, get_descriptor(), 0, context);
}

ssize_t raw_endpoint::write(std::size_t size, const raw_endpoint& target, void* context) {
  return fi_write(get_ep(), bytes.data(), size, get_descriptor(), 0, target.get_address(), target.get_key(), context);
}

ssize_t raw_endpoint::read(std::size_t size, const raw_endpoint& target, void* context) {
  return fi_read(get_ep(), bytes.data(), size, get_descriptor(), 0, target.get_address(), target.get_key(), context);
}

void raw_endpoint::open_fabric(const fi_info& info) {
  fi_eq_attr attributes{.wait_obj = FI_WAIT_UNSPEC};
  open_into(fabric, "fi_fabric", [&](auto out) { return fi_fabric(info.fabric_attr, out, nullptr); });
  open_into(events, "fi_eq_open", [&](auto out) { return fi_eq_open(fabric.get(), &attributes, out, nullptr); });
}

void raw_endpoint::make_progress() {
  if (queue) fi_cq_read(queue.get(), nullptr, 0);
  if (events) raw_event().read(events.get(), FI_PEEK);
}

void raw_endpoint::poll_until(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + process::default_timeout;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline)
      throw std::runtime_error("timed out waiting for a libfabric event or completion");
    make_progress();
    if (other) other->make_progress();
    std::this_thread::yield();
  }
}

void connect_raw_pair(raw_endpoint& client, raw_endpoint& server, const raw_handshake& handshake) {
  client.other = &server;
  server.other = &client;
  client.connect(server.listen(), handshake.request);
  server.open_endpoint(*server.wait_for_request());
  for (std::size_t count = 0; count < handshake.early_receives; ++count) check_result(server.receive(100), "fi_recv");
  server.accept(handshake.acceptance);
  server.wait_for_event(FI_CONNECTED);
  client.wait_for_event(FI_CONNECTED);
}

}  // namespace weft::test
