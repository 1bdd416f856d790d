#include "raw/rdm.hpp"

#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <string>

#include "raw/node.hpp"

namespace bench::raw {
namespace {

constexpr std::uint64_t tag = 1;

/// An endpoint with the other process in its address vector.
class rdm_node {
 public:
  rdm_node(session& run, rdm_provider provider, fi_wait_obj wait = FI_WAIT_NONE)
      : run_(run), buffer(run.size(), std::byte{1}) {
    const bool uses_ip = provider == rdm_provider::rxm;
    const char* const name = provider == rdm_provider::shm ? "shm" : "psm3";
    const handle<fi_info> hints =
        make_hints(FI_EP_RDM, FI_TAGGED | FI_RMA, uses_ip ? run.options().provider + ";ofi_rxm" : name);
    if (provider == rdm_provider::psm3) hints->mode = FI_CONTEXT;
    open(info_, "fi_getinfo", [&](auto out) {
      return fi_getinfo(FI_VERSION(1, 17), uses_ip ? run.options().host.c_str() : nullptr, uses_ip ? "0" : nullptr,
                        uses_ip ? FI_SOURCE : 0, hints.get(), out);
    });
    fi_cq_attr queue{.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = wait};
    fi_av_attr table{.type = FI_AV_TABLE};
    open(fabric_, "fi_fabric", [&](auto out) { return fi_fabric(info_->fabric_attr, out, nullptr); });
    open(domain_, "fi_domain", [&](auto out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });
    open(queue_, "fi_cq_open", [&](auto out) { return fi_cq_open(domain_.get(), &queue, out, nullptr); });
    open(table_, "fi_av_open", [&](auto out) { return fi_av_open(domain_.get(), &table, out, nullptr); });
    open(region, "fi_mr_reg", [&](auto out) {
      return fi_mr_reg(domain_.get(), buffer.data(), buffer.size(), FI_SEND | FI_RECV | FI_READ | FI_REMOTE_READ, 0, 1,
                       0, out, nullptr);
    });
    open(endpoint, "fi_endpoint", [&](auto out) { return fi_endpoint(domain_.get(), info_.get(), out, nullptr); });
    check(fi_ep_bind(endpoint.get(), &table_->fid, 0), "fi_ep_bind");
    check(fi_ep_bind(endpoint.get(), &queue_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
    check(fi_enable(endpoint.get()), "fi_enable");

    std::string local_name(256, '\0');
    std::size_t length = local_name.size();
    check(fi_getname(&endpoint->fid, local_name.data(), &length), "fi_getname");
    run.send_text(local_name.substr(0, length));
    check(fi_av_insert(table_.get(), run.receive_text().c_str(), 1, &peer, 0, nullptr), "fi_av_insert");
  }

  void post(const auto& call) {
    ssize_t result = 0;
    while ((result = call()) == -FI_EAGAIN) fi_cq_read(queue_.get(), nullptr, 0);
    check(result, "posting");
  }

  void inject() {
    post([&] { return fi_tinject(endpoint.get(), buffer.data(), buffer.size(), peer, tag); });
  }

  void post_receive() {
    post([&] {
      return fi_trecv(endpoint.get(), buffer.data(), buffer.size(), fi_mr_desc(region.get()), FI_ADDR_UNSPEC, tag, 0,
                      next_context());
    });
  }

  void post_send() {
    post([&] {
      return fi_tsend(endpoint.get(), buffer.data(), buffer.size(), fi_mr_desc(region.get()), peer, tag,
                      next_context());
    });
  }

  /// Spins until the next completion. Returns false if the run finishes first.
  bool wait_for_completion() {
    fi_cq_entry entry{};
    ssize_t result = 0;
    while ((result = fi_cq_read(queue_.get(), &entry, 1)) < 0) {
      if (run_.is_finished()) return false;
      if (result != -FI_EAGAIN) check(result, "fi_cq_read");
    }
    return true;
  }

  [[nodiscard]] std::uint64_t remote_address() const { return get_remote_address(buffer, *info_); }

 private:
  fi_context* next_context() { return &contexts_[post_count_++ % contexts_.size()]; }

  const session& run_;
  std::array<fi_context, 256> contexts_{};
  std::size_t post_count_ = 0;
  handle<fi_info> info_;
  handle<fid_fabric> fabric_;
  handle<fid_domain> domain_;
  handle<fid_cq> queue_;
  handle<fid_av> table_;

 public:
  std::vector<std::byte> buffer;
  handle<fid_mr> region;
  handle<fid_ep> endpoint;
  fi_addr_t peer = 0;
};

// Each side reposts its receive after sending, while the message is in flight.
void echo(session& run, rdm_provider provider, fi_wait_obj wait = FI_WAIT_NONE) {
  rdm_node node(run, provider, wait);
  for (node.post_receive(); node.wait_for_completion(); node.post_receive()) node.inject();
}

void ping(session& run, rdm_provider provider, fi_wait_obj wait = FI_WAIT_NONE) {
  rdm_node node(run, provider, wait);
  const std::size_t batch = get_batch_size(run.size());
  while (run.next_batch(batch)) {
    for (std::size_t i = 0; i < batch; ++i) {
      node.inject();
      node.post_receive();
      node.wait_for_completion();
    }
  }
}

void send_all(session& run, rdm_provider provider) {
  rdm_node node(run, provider);
  for (std::size_t i = 1; i < get_pipeline_depth(run.size()); ++i) node.post_send();
  do {
    node.post_send();
  } while (node.wait_for_completion() && !run.is_finished());
}

void receive_all(session& run, rdm_provider provider) {
  rdm_node node(run, provider);
  for (std::size_t i = 0; i < get_pipeline_depth(run.size()); ++i) node.post_receive();
  while (run.next_batch(1)) {
    node.wait_for_completion();
    node.post_receive();
  }
}

void expose_memory(session& run, rdm_provider provider) {
  rdm_node node(run, provider);
  run.send_value(node.remote_address());
  run.send_value(fi_mr_key(node.region.get()));
  node.wait_for_completion();  // Nothing completes: polling drives the remote accesses.
}

void read_memory(session& run, rdm_provider provider) {
  rdm_node node(run, provider);
  const std::uint64_t address = run.receive_value();
  const std::uint64_t key = run.receive_value();
  while (run.next_batch(1)) {
    node.post([&] {
      return fi_read(node.endpoint.get(), node.buffer.data(), node.buffer.size(), fi_mr_desc(node.region.get()),
                     node.peer, address, key, nullptr);
    });
    node.wait_for_completion();
  }
}

}  // namespace

implementation rdm_round_trips(rdm_provider provider) {
  return {"libfabric", [=](session& run) { echo(run, provider); }, [=](session& run) { ping(run, provider); }};
}

implementation rdm_round_trips_with_descriptor() {
  return {"libfabric, with a wait fd", [](session& run) { echo(run, rdm_provider::rxm, FI_WAIT_FD); },
          [](session& run) { ping(run, rdm_provider::rxm, FI_WAIT_FD); }};
}

implementation rdm_messages(rdm_provider provider) {
  return {"libfabric", [=](session& run) { send_all(run, provider); },
          [=](session& run) { receive_all(run, provider); }};
}

implementation rdm_gets(rdm_provider provider) {
  return {"libfabric", [=](session& run) { expose_memory(run, provider); },
          [=](session& run) { read_memory(run, provider); }};
}

}  // namespace bench::raw
