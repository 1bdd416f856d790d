#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace weft {

/// The severity of a line that is passed to `fabric_options::log`.
enum class log_level { info, warning, error };

/// The credentials of a fabric: a pre-shared key, or else all three files for mutual certificates. Each new connection
/// uses the current contents of the files. docs/security.md has the threat model, and how to make the files.
struct tls_options {
  /// A file of 64 to 512 hexadecimal digits, as `openssl rand -hex 32` writes. Only its owner may have access to it. If
  /// this and the three other paths are empty, weft reads the path from `WEFT_PSK_FILE`.
  std::filesystem::path pre_shared_key_file{};

  /// This side's certificate in PEM format, followed by any intermediate certificates.
  std::filesystem::path certificate_file{};

  /// That certificate's private key in PEM format, without a passphrase. Only its owner may have access to it.
  std::filesystem::path private_key_file{};

  /// The root certificates in PEM format, one of which a peer's certificate must chain to.
  std::filesystem::path ca_file{};

  /// The name that a server's certificate must have. If it is empty, that is the host or IP address that was dialled.
  std::string server_name{};

  /// If false on both sides, a connection is only authenticated, and remote access stays zero-copy.
  bool encrypt_data = true;

  friend bool operator==(const tls_options&, const tls_options&) = default;
};

/// The options with which a `fabric` is set up.
struct fabric_options {
  /// The libfabric provider name, such as `verbs` or `tcp`. If it is empty, weft reads `WEFT_PROVIDER`. If that is not
  /// set either, weft selects the best provider, and a `channel` or `stream` whose peer is on this host uses shared
  /// memory. With `shm`, a `channel` or `stream` can use only shared memory. With a connectionless provider, such as
  /// `psm3` or `efa`, a `channel` or `stream` bootstraps over TCP and then uses that provider. docs/fabrics.md has the
  /// details.
  std::string provider{};

  /// The NIC ports to use, each named by interface (`ib0`), RDMA device (`mlx5_0`) or IP address. If the list is empty,
  /// weft reads a comma-separated list from `WEFT_INTERFACES`. If that is not set either, weft uses all ports.
  std::vector<std::string> interfaces{};

  /// How long weft polls after activity before it sleeps. If the time is zero, weft always sleeps.
  std::chrono::microseconds busy_poll{100};

  /// If true, weft sets defaults for the few `FI_*` environment variables that tune its providers. A variable that
  /// is already set is not changed. docs/providers.md lists the variables.
  bool set_environment = true;

  /// If true, and no provider is named, a connect or an `rdm_endpoint` may fall back to the next provider when the best
  /// one fails.
  bool allow_fallback = true;

  /// The callback for events that no operation reports: failed handshakes, fallbacks and lost connections. It runs in
  /// the `io_context`.
  std::function<void(log_level, std::string_view)> log{};

  /// If false, and no provider is named, a `channel` or `stream` stays on the network even if its peer is on this host.
  bool shared_memory = true;

  /// The key that the processes of one job share on `psm3`, `opx` or `cxi`, in hexadecimal digits. It is a UUID for
  /// `psm3` and `opx`, and the bytes of the `auth_key` for `cxi`. If it is empty, the provider uses its default.
  std::string job_key{};

  /// The maximum number of channels with a dedicated libfabric endpoint for zero-copy transfers, on a connectionless
  /// provider. The other channels copy their puts, gets and large messages through one shared endpoint.
  std::size_t zero_copy_channels = 16;

  /// The credentials for every channel, stream, call, subscription and `rdm_endpoint` of the fabric. A fabric that has
  /// credentials refuses `msg_endpoint`, `msg_listener`, and an `rdm_endpoint` without introductions.
  tls_options tls{};
};

}  // namespace weft
