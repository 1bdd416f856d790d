// Setup and polling for the hand-written libfabric loops that weft is compared with.

#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_eq.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "harness/session.hpp"
#include "workloads.hpp"

namespace bench::raw {

struct closer {
  void operator()(fi_info* info) const { fi_freeinfo(info); }
  void operator()(auto* object) const { fi_close(&object->fid); }
};
template <class T>
using handle = std::unique_ptr<T, closer>;

/// Throws if a libfabric call returned an error.
void check(ssize_t result, const char* call);

/// Stores the object that `call(T**)` opens in `owner`.
template <class T>
void open(handle<T>& owner, const char* name, const auto& call) {
  T* object = nullptr;
  check(call(&object), name);
  owner.reset(object);
}

/// The minimal hints that every loop uses.
handle<fi_info> make_hints(fi_ep_type type, std::uint64_t capabilities, const std::string& provider);

/// The address of `buffer` in a peer's remote access.
std::uint64_t get_remote_address(const std::vector<std::byte>& buffer, const fi_info& info);

/// One process's fabric, domain, queues and registered buffer, for connected endpoints.
class node {
 public:
  /// The accepting side listens and sends its port to the connecting side. With a wait object, polling sleeps in
  /// `fi_cq_sread` instead of spinning.
  node(session& run, side local_side, fi_wait_obj wait = FI_WAIT_NONE);

  /// Opens the CQ that later connections use and `poll` reads.
  void open_completion_queue(fi_wait_obj wait, std::size_t capacity = 0);

  /// Connects or accepts, and blocks until the connection is up.
  handle<fid_ep> establish_connection();

  std::byte* buffer() { return buffer_.data(); }
  std::size_t size() const { return buffer_.size(); }
  void* descriptor() const { return descriptor_; }
  std::size_t inject_size() const { return info_->tx_attr->inject_size; }

  /// The RMA address and key of the buffer.
  std::uint64_t remote_address() const { return get_remote_address(buffer_, *info_); }
  std::uint64_t remote_key() const { return fi_mr_key(region_.get()); }

  /// Reads the completion queue once, and updates `send_count` and `receive_count`.
  void poll() {
    std::array<fi_cq_entry, 64> entries;
    const ssize_t count = sleeps_ ? fi_cq_sread(completions_.get(), entries.data(), entries.size(), nullptr, -1)
                                  : fi_cq_read(completions_.get(), entries.data(), entries.size());
    if (count == -FI_EAGAIN) return;
    if (count < 0) return read_error(count);
    for (const fi_cq_entry& entry : std::span(entries.data(), static_cast<std::size_t>(count))) {
      ++*static_cast<std::uint64_t*>(entry.op_context);
    }
  }

  /// Retries `call` until the provider accepts it or the run is finished.
  void post(const auto& call) {
    ssize_t result = 0;
    while ((result = call()) == -FI_EAGAIN && !run_.is_finished()) poll();
    if (result != 0 && !run_.is_finished()) check(result, "posting");
  }

  /// Polls until `counter` reaches `value`. Returns false if the run finishes first.
  bool poll_until(const std::uint64_t& counter, std::uint64_t value) {
    while (counter < value && !run_.is_finished()) poll();
    return counter >= value;
  }

  /// An operation's context is the address of one of these counters.
  std::uint64_t send_count = 0;
  std::uint64_t receive_count = 0;

 private:
  fi_eq_cm_entry wait_for_event(std::uint32_t expected);
  void read_error(ssize_t result);

  const session& run_;
  bool sleeps_;
  std::vector<std::byte> buffer_;
  handle<fi_info> info_;
  handle<fid_fabric> fabric_;
  handle<fid_eq> events_;
  handle<fid_domain> domain_;
  std::vector<handle<fid_cq>> earlier_completion_queues_;
  handle<fid_cq> completions_;
  handle<fid_mr> region_;
  handle<fid_pep> listener_;
  void* descriptor_ = nullptr;
};

}  // namespace bench::raw
