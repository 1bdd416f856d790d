// The provider under test, and its addresses.

#pragma once

#include <array>
#include <string>

namespace weft::test {

std::string get_test_provider();

bool uses_verbs();

/// Whether channels and streams must use shared memory. Their bootstrap connection uses `get_test_provider()`, which is
/// then the best available provider.
bool uses_shared_memory();

/// The provider of the RDM rails that channels and streams must use, or an empty string. Their bootstrap connection
/// then uses tcp. In WEFT_TEST_RDM_RAILS, `rxm` and `rxm-copying` mean ofi_rxm over `get_test_provider()`.
std::string get_rail_provider();

bool uses_rdm_rails();

bool has_opaque_addresses();

/// Whether every fabric has a pre-shared key. WEFT_TEST_TLS is then `encrypt` or `authenticate`.
bool uses_tls();

/// The value for `tls_options::encrypt_data`, and false without credentials.
bool uses_encryption();

/// If `uses_tls()`, sets WEFT_PSK_FILE for this process and the programs that it starts.
void export_test_key();

/// Whether a channel's main rail opens its bulk rails itself, and serves remote access with no registration.
bool uses_link_transport();

/// Whether channels copy their large transfers, through shared memory, a shared endpoint or TLS records.
bool is_zero_copy_disabled();

/// The expected value of a channel's `provider()`.
std::string get_channel_provider();

/// The value for `fabric_options::provider`.
std::string get_provider_option();

/// A server address of this machine, and a client address that reaches it.
struct route {
  std::string server;
  std::string client;
};

/// The two links of test/softroce-vm on verbs; loopback addresses otherwise.
std::array<route, 2> get_routes();

/// The listen address for a test that needs only one.
std::string get_server_host();

}  // namespace weft::test
