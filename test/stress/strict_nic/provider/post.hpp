// A transfer as the application requests it (`request`), and as the NIC tracks it (`post`).

#pragma once

#include <rdma/fi_eq.h>
#include <rdma/fi_rma.h>

#include <boost/intrusive/list.hpp>

#include <array>
#include <span>

#include "stress/strict_nic/provider/memory.hpp"
#include "stress/strict_nic/strict_nic.hpp"

namespace weft::test::strict_nic {

struct endpoint;

/// The normalized arguments of every post function.
struct request {
  [[nodiscard]] std::size_t size() const {
    std::size_t total = 0;
    for (const iovec& segment : segments) total += segment.iov_len;
    return total;
  }

  verb kind;
  std::span<const iovec> segments;
  void** descriptors = nullptr;
  fi_addr_t peer = 0;
  void* context = nullptr;
  std::uint64_t flags = 0;
  std::uint64_t data = 0;
  std::span<const fi_rma_iov> remote_iovs;
  bool is_inject_call = false;  ///< fi_inject or a variant, which has no completion.
};

/// One per buffer. tcp accepts at most four.
using region_references = std::array<region_reference, 4>;

/// Lives until the application has read its completion. The provider receives it as the operation context.
struct post {
  using hook = boost::intrusive::list_member_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;

  hook endpoint_hook;
  hook queue_hook;            ///< In the list of unmatched receives, unread completions or free records.
  endpoint* owner = nullptr;  ///< Null once the endpoint has closed.
  verb kind = verb::send;
  std::size_t size = 0;
  region_references memory;
  bool is_in_flight = false;
  bool is_silent = false;   ///< Under FI_SELECTIVE_COMPLETION, only its failure is reported.
  bool is_counted = false;  ///< Included in its queue's unread completion count.
  fi_cq_tagged_entry entry{};
  int error = 0;
  int status = 0;
};

template <post::hook post::* Hook>
using post_list = boost::intrusive::list<post, boost::intrusive::member_hook<post, post::hook, Hook>,
                                         boost::intrusive::constant_time_size<false>>;

}  // namespace weft::test::strict_nic
