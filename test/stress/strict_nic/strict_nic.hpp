// Makes the real tcp provider behave like an RDMA NIC, and reports usage that would fail on hardware.
//
// A program enables it by linking libstrict-nic.so ahead of libfabric, or through LD_PRELOAD. The provider is still
// named tcp, but its FI_EP_MSG entries have the protocol and the mr_mode of verbs. All other entries are unchanged.
//
// These are violations:
// - a buffer without its registration or its access bit, or a post beyond the advertised limits;
// - closing a registration before the completions of its posts have been read, or their endpoint shut down or closed;
// - a send with no posted receive, or one that is too short, if both ends are in this process and the private data of
//   both the request and the acceptance begins with a channel hello, other than that of a TLS handshake, which uses TCP
//   on hardware. On such a connection, a client that sends first also needs a receive that was posted before fi_accept;
// - FI_DELIVERY_COMPLETE on a write;
// - device memory that is injected, or registered without FI_HMEM_CUDA;
// - more unread completions than a queue's size. A completion counts from when a NIC could have written it.
//
// Error codes are those of verbs. A post returns FI_EAGAIN once the endpoint's unread posts fill its queue size.
//
// Hints with both FI_HMEM and FI_MR_HMEM get both. fi_mr_regattr then accepts the memory of the test CUDA driver,
// unless its `rejects_registration` is set, and fails with FI_EINVAL for a real driver's.
//
// With WEFT_NIC_EMULATED_PROVIDER, tcp is unchanged, and tcp;ofi_rxm on loopback appears as the named provider, with
// two NICs and opaque addresses. This needs libfabric 1.22 or later. Each emulation follows the provider's man page
// and source:
// - efa: the memory rules of verbs, no wait fd, no ordering of remote accesses, API 1.18, and at most 256 peers with
//   FI_LOCAL_COMM;
// - cxi: memory that is bound to endpoints, cached keys, 48-bit tags, and a wait fd that is never signalled;
// - opx: the mr_mode of a GPU build, FI_CONTEXT2 and FI_ASYNC_IOV, 16-bit keys, no wait fd, no ordering, no completion
//   for a failed post, and the format of FI_OPX_UUID. Processes that share WEFT_NIC_CONTEXT_DIRECTORY reuse addresses,
//   and an endpoint cannot reach the successor of a peer that it has known. An access with a stale key is a violation
//   if its target is an open endpoint of this process.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)

namespace weft::test::strict_nic {

/// At startup, a setting is enabled if its environment variable is 1.
struct settings {
  /// WEFT_NIC_LATE_WRITES. Within this process a write completes immediately, but reaches memory only when its endpoint
  /// posts a send or a read, its connection ends, or its target is deregistered.
  bool late_writes = false;
  /// WEFT_NIC_COUNT_ALL_RECEIVES. Every send needs a posted receive, regardless of the connection's private data.
  bool count_all_receives = false;
  /// WEFT_NIC_IWARP. The protocol is FI_PROTO_IWARP, and a rejection's status is an errno.
  bool iwarp = false;
  /// The entries of verbs report FI_PROTO_IWARP, and cannot be used to open an endpoint.
  bool verbs_is_iwarp = false;
};

/// Call before opening the fabrics to which `nic_settings` should apply.
void emulate_nic(const settings& nic_settings = {});

struct memory_requirements {
  int mr_mode = 0;
  bool legacy_local = false;  ///< The FI_LOCAL_MR mode bit, which goes with FI_MR_BASIC.
  bool async_iov = false;     ///< The FI_ASYNC_IOV mode bit.
  std::size_t key_size = 8;
  std::size_t iov_limit = 4;
  std::size_t max_message_size = 1 << 30;
  int taken_keys = 0;  ///< This many requested keys fail with FI_ENOKEY.
};

/// Disables NIC emulation: tcp, or ofi_rxm on it, advertises and checks only `requirements`. Both ends of a connection
/// must be in this process. Call while no fabric is open.
void set_requirements(const memory_requirements& requirements);

/// Runs inside the violating call, and must call neither libfabric nor the functions of this header.
using violation_handler = std::function<void(std::string_view description)>;

/// Returns the previous handler. With an empty handler, the default, a violation prints "strict NIC: ..." and aborts.
violation_handler set_violation_handler(violation_handler handler);

/// One end of a connection. The addresses use weft's text format.
struct connection {
  std::string local;
  std::string remote;
  bool counts_receives = false;  ///< Whether a send from this end needs a posted receive.
  std::size_t late_bytes = 0;    ///< Bytes written from this end that have not reached memory.
};

/// The ends in this process that have called fi_connect or fi_accept and are still open, oldest first.
std::vector<connection> get_connections();

enum class verb { send, read, write, receive };

/// From enum ibv_wc_status.
namespace verbs_status {
inline constexpr int local_length_error = 1;
inline constexpr int local_protection_error = 4;
inline constexpr int flushed = 5;
inline constexpr int remote_access_error = 10;
inline constexpr int retry_exceeded = 12;
}  // namespace verbs_status

/// Makes the next completion of `kind` at `end` fail with FI_EIO and `prov_errno`. The connection then breaks, and its
/// other posts get FI_ECANCELED. If the post is made after this call, none of its data arrives. fi_inject has no
/// completion, so it is skipped. Throws `std::invalid_argument` if no endpoint has the two addresses of `end`.
void fail_next(const connection& end, verb kind, int prov_errno);

/// The sizes of the NIC's open completion queues, oldest first.
std::vector<std::size_t> get_queue_sizes();

/// The keys that the application has requested since `set_requirements`.
std::vector<std::uint64_t> get_requested_keys();

std::size_t get_open_registration_count();
/// The registrations so far, open or closed, that have allowed remote access.
std::size_t get_remote_registration_count();

/// The number of endpoint closes that could have blocked for seconds on the emulated provider.
std::size_t get_blocking_close_count();

}  // namespace weft::test::strict_nic

#pragma GCC visibility pop
