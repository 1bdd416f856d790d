#include "raw/node.hpp"

#include <rdma/fi_cm.h>

#include <arpa/inet.h>

#include <cstring>
#include <stdexcept>
#include <string>

namespace bench::raw {
namespace {

handle<fi_info> get_info(const settings& options, std::uint64_t port, std::uint64_t flags) {
  const handle<fi_info> hints = make_hints(FI_EP_MSG, FI_MSG | FI_RMA, options.provider);
  hints->addr_format = FI_SOCKADDR_IN;
  fi_info* info = nullptr;
  check(fi_getinfo(FI_VERSION(1, 17), options.host.c_str(), std::to_string(port).c_str(), flags, hints.get(), &info),
        "fi_getinfo");
  return handle<fi_info>(info);
}

}  // namespace

void check(ssize_t result, const char* call) {
  if (result < 0) throw std::runtime_error(std::string(call) + ": " + fi_strerror(static_cast<int>(-result)));
}

handle<fi_info> make_hints(fi_ep_type type, std::uint64_t capabilities, const std::string& provider) {
  handle<fi_info> hints(fi_allocinfo());
  hints->caps = capabilities;
  hints->ep_attr->type = type;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;  // Lets the provider drop its locks.
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  hints->fabric_attr->prov_name = ::strdup(provider.c_str());
  return hints;
}

std::uint64_t get_remote_address(const std::vector<std::byte>& buffer, const fi_info& info) {
  return (info.domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0 ? reinterpret_cast<std::uintptr_t>(buffer.data()) : 0;
}

node::node(session& run, side local_side, fi_wait_obj wait)
    : run_(run),
      sleeps_(wait != FI_WAIT_NONE),
      buffer_(run.size(), std::byte{1}),
      info_(local_side == side::accepting ? get_info(run.options(), 0, FI_SOURCE)
                                          : get_info(run.options(), run.receive_value(), 0)) {
  fi_eq_attr eq_attr{.wait_obj = FI_WAIT_UNSPEC};
  const std::uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
  open(fabric_, "fi_fabric", [&](auto out) { return fi_fabric(info_->fabric_attr, out, nullptr); });
  open(events_, "fi_eq_open", [&](auto out) { return fi_eq_open(fabric_.get(), &eq_attr, out, nullptr); });
  open(domain_, "fi_domain", [&](auto out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });
  open_completion_queue(wait);
  open(region_, "fi_mr_reg",
       [&](auto out) { return fi_mr_reg(domain_.get(), buffer(), size(), access, 0, 1, 0, out, nullptr); });
  descriptor_ = fi_mr_desc(region_.get());
  if (local_side == side::connecting) return;

  open(listener_, "fi_passive_ep", [&](auto out) { return fi_passive_ep(fabric_.get(), info_.get(), out, nullptr); });
  check(fi_pep_bind(listener_.get(), &events_->fid, 0), "fi_pep_bind");
  check(fi_listen(listener_.get()), "fi_listen");
  sockaddr_in bound{};
  std::size_t size = sizeof bound;
  check(fi_getname(&listener_->fid, &bound, &size), "fi_getname");
  run.send_value(ntohs(bound.sin_port));
}

void node::open_completion_queue(fi_wait_obj wait, std::size_t capacity) {
  if (completions_) earlier_completion_queues_.push_back(std::move(completions_));
  fi_cq_attr cq_attr{.size = capacity, .format = FI_CQ_FORMAT_CONTEXT, .wait_obj = wait};
  open(completions_, "fi_cq_open", [&](auto out) { return fi_cq_open(domain_.get(), &cq_attr, out, nullptr); });
}

handle<fid_ep> node::establish_connection() {
  const handle<fi_info> request(listener_ ? wait_for_event(FI_CONNREQ).info : nullptr);
  fi_info* info = request ? request.get() : info_.get();
  handle<fid_ep> endpoint;
  open(endpoint, "fi_endpoint", [&](auto out) { return fi_endpoint(domain_.get(), info, out, nullptr); });
  check(fi_ep_bind(endpoint.get(), &events_->fid, 0), "fi_ep_bind");
  check(fi_ep_bind(endpoint.get(), &completions_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  check(fi_enable(endpoint.get()), "fi_enable");
  if (request) {
    check(fi_accept(endpoint.get(), nullptr, 0), "fi_accept");
  } else {
    check(fi_connect(endpoint.get(), info->dest_addr, nullptr, 0), "fi_connect");
  }
  wait_for_event(FI_CONNECTED);
  return endpoint;
}

fi_eq_cm_entry node::wait_for_event(std::uint32_t expected) {
  std::uint32_t event = 0;
  fi_eq_cm_entry entry{};
  check(fi_eq_sread(events_.get(), &event, &entry, sizeof entry, -1, 0), "connecting");
  if (event != expected) throw std::runtime_error(std::string("unexpected ") + fi_tostr(&event, FI_TYPE_EQ_EVENT));
  return entry;
}

void node::read_error(ssize_t result) {
  if (result != -FI_EAVAIL) check(result, "fi_cq_read");
  fi_cq_err_entry entry{};
  check(fi_cq_readerr(completions_.get(), &entry, 0), "fi_cq_readerr");
  if (!run_.is_finished()) check(-entry.err, "transfer");
}

}  // namespace bench::raw
