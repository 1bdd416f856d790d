#pragma once

#include <weft/address.hpp>
#include <weft/detail/contact_operations.hpp>
#include <weft/error.hpp>

#include <boost/asio/any_io_executor.hpp>
#include <boost/asio/compose.hpp>
#include <boost/asio/deferred.hpp>
#include <boost/asio/steady_timer.hpp>

#include <filesystem>
#include <memory>
#include <utility>
#include <vector>

namespace weft {

/// Writes a contact file, which publishes server `addresses` to clients through a shared file system, one per line.
/// `file` is replaced atomically, so a reader sees either the old or the new contents.
/// @throws setup_error The code is one of these:
/// - `invalid_argument`: there is no address, or an address is a wildcard or has port 0.
/// - The file system's error: the file cannot be written.
inline void write_contact_file(const std::filesystem::path& file, const std::vector<address>& addresses) {
  detail::invoke_or_throw([&] { detail::write_addresses(file, addresses); });
}

/// Writes a contact file, which publishes server `addresses` to clients through a shared file system, one per line.
/// `file` is replaced atomically, so a reader sees either the old or the new contents.
/// @param[out] ec On a failure, `ec` is one of these:
/// - `invalid_argument`: there is no address, or an address is a wildcard or has port 0.
/// - The file system's error: the file cannot be written.
inline void write_contact_file(const std::filesystem::path& file, const std::vector<address>& addresses,
                               error_code& ec) {
  detail::invoke_or_set_error(ec, [&] { detail::write_addresses(file, addresses); });
}

/// Returns the server addresses in a contact file (see `write_contact_file`), in file order. The file may have blank
/// lines, comments, whitespace, any line terminator and a byte-order mark.
/// @throws setup_error For a malformed line, `what()` gives the line's number. The code is one of these:
/// - `invalid_argument`: a line is malformed, or the file has no address.
/// - The file system's error: the file cannot be read.
inline std::vector<address> read_contact_file(const std::filesystem::path& file) {
  return detail::invoke_or_throw([&] { return detail::read_addresses(file); });
}

/// Returns the server addresses in a contact file (see `write_contact_file`), in file order. The file may have blank
/// lines, comments, whitespace, any line terminator and a byte-order mark.
/// @param[out] ec On a failure, the result is empty, and `ec` is one of these:
/// - `invalid_argument`: a line is malformed, or the file has no address.
/// - The file system's error: the file cannot be read.
inline std::vector<address> read_contact_file(const std::filesystem::path& file, error_code& ec) {
  return detail::invoke_or_set_error(ec, [&] { return detail::read_addresses(file); });
}

/// Waits until a contact file, which a server writes with `write_contact_file`, exists and is not empty.
///
/// @par Completion signature
/// `void(error_code)`
/// @par Errors
/// If `file` or its directory is missing, the wait continues. Any other file system error completes the operation with
/// that error.
/// @par Cancellation
/// All cancellation types work.
template <class Token = boost::asio::deferred_t>
auto async_wait_for_contact_file(const boost::asio::any_io_executor& executor, std::filesystem::path file,
                                 Token&& token = {}) {
  return boost::asio::async_compose<Token, void(error_code)>(
      detail::contact_file_wait_op{std::move(file), std::make_shared<boost::asio::steady_timer>(executor)}, token,
      executor);
}

}  // namespace weft
