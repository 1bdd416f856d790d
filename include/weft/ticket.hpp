#pragma once

#include <weft/address.hpp>
#include <weft/detail/access.hpp>
#include <weft/detail/core/ticket_fields.hpp>
#include <weft/error.hpp>
#include <weft/remote_access.hpp>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace weft {

/// A description of remote memory in libfabric's own terms, for a peer that does not use weft.
struct raw_ticket {
  std::uint64_t address = 0;  ///< The address as `fi_write` takes it: a virtual address or an offset.
  std::uint64_t key = 0;      ///< The remote key of the memory's registration.
  std::uint64_t size = 0;     ///< The length of the memory, in bytes.
};

/// A reference to a peer's memory, for a put, a get or an atomic. It is a value type and a bearer token: any holder may
/// use it.
class ticket {
 public:
  /// Constructs a ticket with no rights.
  ticket() = default;

  /// Parses the output of `to_string`. Surrounding whitespace is ignored.
  /// @throws setup_error `invalid_argument`: `text` is corrupt, truncated, too long or of a later version. `what()`
  /// gives the reason.
  static ticket parse(std::string_view text) {
    return ticket(detail::invoke_or_throw([&] { return detail::ticket_fields::parse(text); }));
  }

  /// Parses the output of `to_string`. Surrounding whitespace is ignored.
  /// @param[out] ec `invalid_argument` if `text` is corrupt, truncated, too long or of a later version. The result then
  /// has no rights.
  static ticket parse(std::string_view text, error_code& ec) {
    return ticket(detail::invoke_or_set_error(ec, [&] { return detail::ticket_fields::parse(text); }));
  }

  /// Creates a ticket for memory that a peer registered without weft. The ticket has read and write rights, and only
  /// the owner of the memory checks the actual rights.
  /// @throws setup_error `invalid_argument`: `address + size` overflows the address space.
  static ticket from_raw(std::uint64_t address, std::uint64_t key, std::uint64_t size) {
    return ticket(detail::invoke_or_throw([&] { return detail::ticket_fields::from_raw({address, key}, size); }));
  }

  /// Creates a ticket for memory that a peer registered without weft. The ticket has read and write rights, and only
  /// the owner of the memory checks the actual rights.
  /// @param[out] ec `invalid_argument` if `address + size` overflows the address space. The result then has no rights.
  static ticket from_raw(std::uint64_t address, std::uint64_t key, std::uint64_t size, error_code& ec) {
    return ticket(
        detail::invoke_or_set_error(ec, [&] { return detail::ticket_fields::from_raw({address, key}, size); }));
  }

  /// Returns the length of the memory that the ticket names, in bytes.
  [[nodiscard]] std::uint64_t size() const noexcept { return value_.range.size; }

  /// Returns the rights of the ticket: read, write or both.
  [[nodiscard]] remote_access rights() const noexcept { return value_.range.rights; }

  /// Returns the address of the object that issued the ticket. If the ticket came from `from_raw`, the address is
  /// empty.
  [[nodiscard]] address owner() const { return detail::access::make<address>(value_.owner); }

  /// Returns a ticket for `size` bytes at `offset`. A slice guards against mistakes only: the owner of the memory still
  /// allows access to all that it has exposed.
  /// @throws setup_error `invalid_argument`: the range is not within this ticket.
  [[nodiscard]] ticket slice(std::uint64_t offset, std::uint64_t size) const {
    return ticket(detail::invoke_or_throw([&] { return value_.slice(offset, size); }));
  }

  /// Returns a ticket for `size` bytes at `offset`. A slice guards against mistakes only: the owner of the memory still
  /// allows access to all that it has exposed.
  /// @param[out] ec `invalid_argument` if the range is not within this ticket. The result then has no rights.
  [[nodiscard]] ticket slice(std::uint64_t offset, std::uint64_t size, error_code& ec) const {
    return ticket(detail::invoke_or_set_error(ec, [&] { return value_.slice(offset, size); }));
  }

  /// Returns the ticket as versioned ASCII text of at most 512 characters. The text is safe in an HTTP header or a URL.
  [[nodiscard]] std::string to_string() const { return value_.to_string(); }

  /// Returns the ticket in libfabric's own terms. The result is valid on the NIC port of the connection that issued the
  /// ticket.
  [[nodiscard]] raw_ticket raw() const noexcept {
    const auto& range = value_.range;
    return {range.base.address + range.offset, range.base.key, range.size};
  }

  bool operator==(const ticket&) const = default;

 private:
  friend detail::access;
  explicit ticket(detail::ticket_fields value) : value_(std::move(value)) {}

  detail::ticket_fields value_;
};

}  // namespace weft
