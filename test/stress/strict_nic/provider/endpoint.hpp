#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_tagged.h>

#include <optional>

#include "stress/strict_nic/provider/completion_queue.hpp"
#include "stress/strict_nic/provider/hardware_context.hpp"
#include "stress/strict_nic/provider/late_writes.hpp"
#include "stress/strict_nic/provider/link.hpp"
#include "stress/strict_nic/provider/post.hpp"

namespace weft::test::strict_nic {

struct endpoint : interposer<endpoint> {
  /// The state of the transmit or the receive direction.
  struct direction_state {
    std::size_t size = 0;
    std::uint64_t default_flags = 0;
    completion_queue* queue = nullptr;
    bool is_selective = false;
    std::size_t outstanding = 0;
  };

  struct fault {
    verb kind;
    int status;
  };

  direction_state& get_direction(verb kind) { return kind == verb::receive ? rx : tx; }

  /// Completes a post that the provider has released.
  void complete_post(post& done, int status);

  /// Breaks the connection, and completes `failed_post`, unless it is null, with `status`.
  void fail(post* failed_post, int status);

  /// Updates both completion queues outside a read.
  void collect_completions() const;

  table_patch<fi_ops_ep> ep_ops;
  table_patch<fi_ops_cm> cm_ops;
  table_patch<fi_ops_msg> msg_ops;
  table_patch<fi_ops_tagged> tagged_ops;
  table_patch<fi_ops_rma> rma_ops;

  fid_ep* handle = nullptr;
  const domain* owner_domain = nullptr;
  std::size_t inject_size = 0;
  direction_state tx;
  direction_state rx;
  std::optional<hardware_context> context;  ///< Only on the emulated opx.
  fid_av* address_vector = nullptr;         ///< Only on an emulated provider.

  // These are used only on a NIC.
  post_list<&post::endpoint_hook> posts;
  link wire{*this};
  late_writes writes;
  std::optional<fault> next_fault;
  bool has_failed = false;
  std::size_t reads_in_flight = 0;
};

int open_endpoint(fid_domain* parent, fi_info* info, fid_ep** opened, void* context);

}  // namespace weft::test::strict_nic
