// A connectionless peer that uses libfabric directly.

#pragma once

#include <arpa/inet.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <array>
#include <cstring>

#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "ofi/handle.hpp"

namespace weft::test {

namespace ofi = detail::ofi;

/// Busy-polls its completion queue, as a program without weft would.
class raw_libfabric_peer {
 public:
  raw_libfabric_peer(const std::string& provider, const address& peer_address)
      : uses_string_addresses_(provider == "shm") {
    const ofi::info hints = ofi::duplicate_info(nullptr);
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | (provider == "tcp" ? 0 : FI_ATOMIC);
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = ::strdup(provider == "verbs" ? "verbs;ofi_rxm" : provider.c_str());
    const std::string host = get_server_host();
    fi_info* info = nullptr;
    ofi::check_result(
        fi_getinfo(FI_VERSION(1, 17), uses_string_addresses_ ? nullptr : host.c_str(),
                   uses_string_addresses_ ? nullptr : "0", uses_string_addresses_ ? 0 : FI_SOURCE, hints.get(), &info),
        "find the provider");
    info_.reset(info);
    fi_cq_attr cq_attributes{.format = FI_CQ_FORMAT_TAGGED};
    fi_av_attr av_attributes{.type = FI_AV_TABLE};
    fabric_ = ofi::open_fabric(*info);
    domain_ =
        ofi::open_handle<fid_domain>("open", [&](auto out) { return fi_domain(fabric_.get(), info, out, nullptr); });
    queue_ = ofi::open_handle<fid_cq>(
        "open", [&](auto out) { return fi_cq_open(domain_.get(), &cq_attributes, out, nullptr); });
    address_vector_ = ofi::open_handle<fid_av>(
        "open", [&](auto out) { return fi_av_open(domain_.get(), &av_attributes, out, nullptr); });
    endpoint_ =
        ofi::open_handle<fid_ep>("open", [&](auto out) { return fi_endpoint(domain_.get(), info, out, nullptr); });
    ofi::check_result(fi_ep_bind(get_endpoint(), &address_vector_->fid, 0), "bind");
    ofi::check_result(fi_ep_bind(get_endpoint(), &queue_->fid, FI_TRANSMIT | FI_RECV), "bind");
    ofi::check_result(fi_enable(get_endpoint()), "enable");
    region_ = ofi::open_handle<fid_mr>("register", [&](auto out) {
      return fi_mr_reg(domain_.get(), memory.data(), sizeof memory, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 42, 0, out,
                       nullptr);
    });
    sockaddr_in socket{.sin_family = AF_INET, .sin_port = htons(peer_address.port())};
    ::inet_pton(AF_INET, peer_address.host().c_str(), &socket.sin_addr);
    const void* name = uses_string_addresses_ ? static_cast<const void*>(peer_address.host().c_str()) : &socket;
    ofi::check_result(fi_av_insert(address_vector_.get(), name, 1, &peer, 0, nullptr), "insert");
  }

  [[nodiscard]] fid_ep* get_endpoint() const { return endpoint_.get(); }

  /// Returns "ADDRESS RMA_ADDRESS KEY": the endpoint's address, and the address and key of `memory`.
  [[nodiscard]] std::string get_contact_line() const {
    std::array<char, 256> name{};
    std::size_t size = name.size();
    ofi::check_result(fi_getname(&endpoint_->fid, name.data(), &size), "get the name");
    sockaddr_in socket{};
    std::memcpy(&socket, name.data(), sizeof socket);
    const bool is_virtual = (info_->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
    return (uses_string_addresses_ ? std::string(name.data())
                                   : get_server_host() + ':' + std::to_string(ntohs(socket.sin_port))) +
           ' ' + std::to_string(is_virtual ? reinterpret_cast<std::uintptr_t>(memory.data()) : 0) + ' ' +
           std::to_string(fi_mr_key(region_.get()));
  }

  /// Retries `call` until it posts an operation, and waits for the completion.
  template <class Call>
  fi_cq_tagged_entry post_and_wait(Call call) {
    fi_cq_tagged_entry entry{};
    long result = 0;
    while ((result = call()) == -FI_EAGAIN) fi_cq_read(queue_.get(), &entry, 0);
    ofi::check_result(result, "post");
    while ((result = fi_cq_read(queue_.get(), &entry, 1)) == -FI_EAGAIN) ::sched_yield();
    ofi::check_result(result, "complete");
    return entry;
  }

  /// Posts a send and does not wait, because a large message completes only after it has been received.
  void start_send(const std::string& text, std::uint64_t tag) {
    long result = 0;
    while ((result = fi_tsend(get_endpoint(), text.data(), text.size(), nullptr, peer, tag, nullptr)) == -FI_EAGAIN)
      poll();
    ofi::check_result(result, "post");
  }

  void poll() {
    fi_cq_tagged_entry entry{};
    fi_cq_read(queue_.get(), &entry, 1);
    ::sched_yield();
  }

  fi_addr_t peer = 0;
  std::array<std::uint64_t, 4> memory{10, 20, 30, 40};

 private:
  bool uses_string_addresses_;
  ofi::info info_;
  ofi::handle<fid_fabric> fabric_;
  ofi::handle<fid_domain> domain_;
  ofi::handle<fid_cq> queue_;
  ofi::handle<fid_av> address_vector_;
  ofi::handle<fid_ep> endpoint_;
  ofi::handle<fid_mr> region_;
};

}  // namespace weft::test
