#include "support/raw_peer.hpp"

#include <rdma/fi_cm.h>

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "support/process.hpp"
#include "support/provider.hpp"

namespace weft::test {
namespace {

void check_result(ssize_t result, const char* call) {
  if (result < 0) throw std::runtime_error(std::string(call) + ": " + fi_strerror(static_cast<int>(-result)));
}

template <class Handle>
void open_handle(Handle& owner, const char* name, const auto& call) {
  typename Handle::pointer object = nullptr;
  check_result(call(&object), name);
  owner.reset(object);
}

/// Repeats `call` while it returns -FI_EAGAIN, for at most `process::default_timeout`.
ssize_t retry_on_eagain(const auto& call) {
  const auto deadline = std::chrono::steady_clock::now() + process::default_timeout;
  ssize_t result = 0;
  while ((result = call()) == -FI_EAGAIN && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return result;
}

}  // namespace

std::uint16_t raw_peer::listen(const std::string& host) {
  open_fabric(host, 0, FI_SOURCE);
  open_handle(listener_, "fi_passive_ep",
              [&](auto out) { return fi_passive_ep(fabric_.get(), info_.get(), out, nullptr); });
  check_result(fi_pep_bind(listener_.get(), &events_->fid, 0), "fi_pep_bind");
  check_result(fi_listen(listener_.get()), "fi_listen");
  sockaddr_in bound{};
  std::size_t size = sizeof bound;
  check_result(fi_getname(&listener_->fid, &bound, &size), "fi_getname");
  return ntohs(bound.sin_port);
}

std::string raw_peer::accept(std::string_view reply) {
  const event request = wait_for_event(FI_CONNREQ);
  open_endpoint(*request.info);
  check_result(fi_accept(endpoint_.get(), reply.data(), reply.size()), "fi_accept");
  wait_for_event(FI_CONNECTED);
  return request.data;
}

std::string raw_peer::connect(const std::string& host, std::uint16_t port, std::string_view private_data) {
  open_fabric(host, port, 0);
  open_endpoint(*info_);
  check_result(fi_connect(endpoint_.get(), info_->dest_addr, private_data.data(), private_data.size()), "fi_connect");
  return wait_for_event(FI_CONNECTED).data;
}

void raw_peer::send(std::string_view message) {
  if (message.size() > buffer_.size())
    throw std::length_error("message size " + std::to_string(message.size()) + " exceeds raw_peer::max_message_size");
  std::ranges::copy(message, buffer_.begin());
  void* descriptor = fi_mr_desc(region_.get());
  check_result(
      retry_on_eagain([&] { return fi_send(endpoint(), buffer_.data(), message.size(), descriptor, 0, this); }),
      "fi_send");
  wait_for_completion();
}

std::string raw_peer::receive() {
  void* descriptor = fi_mr_desc(region_.get());
  check_result(
      retry_on_eagain([&] { return fi_recv(endpoint(), buffer_.data(), buffer_.size(), descriptor, 0, this); }),
      "fi_recv");
  return {buffer_.data(), wait_for_completion().len};
}

void raw_peer::wait_for_shutdown() { wait_for_event(FI_SHUTDOWN); }

fi_cq_msg_entry raw_peer::wait_for_completion() {
  fi_cq_msg_entry entry{};
  const ssize_t result = retry_on_eagain([&] { return fi_cq_read(completions_.get(), &entry, 1); });
  fi_cq_err_entry error_entry{};
  if (result == -FI_EAVAIL && fi_cq_readerr(completions_.get(), &error_entry, 0) > 0)
    check_result(-error_entry.err, "transfer");
  check_result(result, "fi_cq_read");
  return entry;
}

void raw_peer::open_fabric(const std::string& host, std::uint16_t port, std::uint64_t flags) {
  const handle<fi_info> hints(fi_allocinfo());
  hints->caps = FI_MSG | FI_RMA;
  hints->addr_format = FI_SOCKADDR_IN;
  hints->ep_attr->type = FI_EP_MSG;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  hints->fabric_attr->prov_name = ::strdup(get_test_provider().c_str());
  const std::string service = std::to_string(port);
  open_handle(info_, "fi_getinfo", [&](auto out) {
    return fi_getinfo(FI_VERSION(1, 17), host.c_str(), service.c_str(), flags, hints.get(), out);
  });
  fi_eq_attr attributes{.wait_obj = FI_WAIT_UNSPEC};
  open_handle(fabric_, "fi_fabric", [&](auto out) { return fi_fabric(info_->fabric_attr, out, nullptr); });
  open_handle(events_, "fi_eq_open", [&](auto out) { return fi_eq_open(fabric_.get(), &attributes, out, nullptr); });
}

void raw_peer::open_endpoint(fi_info& info) {
  fi_cq_attr attributes{.format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_NONE};
  open_handle(domain_, "fi_domain", [&](auto out) { return fi_domain(fabric_.get(), &info, out, nullptr); });
  open_handle(completions_, "fi_cq_open", [&](auto out) { return fi_cq_open(domain(), &attributes, out, nullptr); });
  open_handle(region_, "fi_mr_reg", [&](auto out) {
    return fi_mr_reg(domain(), buffer_.data(), buffer_.size(), FI_SEND | FI_RECV, 0, 1, 0, out, nullptr);
  });
  open_handle(endpoint_, "fi_endpoint", [&](auto out) { return fi_endpoint(domain(), &info, out, nullptr); });
  check_result(fi_ep_bind(endpoint(), &events_->fid, 0), "fi_ep_bind");
  check_result(fi_ep_bind(endpoint(), &completions_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  check_result(fi_enable(endpoint()), "fi_enable");
}

raw_peer::event raw_peer::wait_for_event(std::uint32_t expected) {
  alignas(fi_eq_cm_entry) std::array<char, sizeof(fi_eq_cm_entry) + 256> bytes{};
  std::uint32_t event_type = 0;
  const ssize_t size = retry_on_eagain([&] {
    if (completions_) fi_cq_read(completions_.get(), nullptr, 0);  // tcp detects a shutdown only here.
    return fi_eq_read(events_.get(), &event_type, bytes.data(), bytes.size(), 0);
  });
  fi_eq_err_entry error_entry{};
  if (size == -FI_EAVAIL && fi_eq_readerr(events_.get(), &error_entry, 0) > 0)
    check_result(-error_entry.err, "connection");
  check_result(size, "fi_eq_read");
  if (event_type != expected)
    throw std::runtime_error(std::string("unexpected ") + fi_tostr(&event_type, FI_TYPE_EQ_EVENT));
  fi_info* info = event_type == FI_CONNREQ ? reinterpret_cast<fi_eq_cm_entry*>(bytes.data())->info : nullptr;
  return {handle<fi_info>(info), std::string(bytes.data() + sizeof(fi_eq_cm_entry), bytes.data() + size)};
}

}  // namespace weft::test
