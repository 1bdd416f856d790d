#pragma once

#include <weft/detail/core/location.hpp>
#include <weft/detail/core/operation.hpp>
#include <weft/remote_access.hpp>

#include <cstdint>
#include <string>
#include <string_view>

namespace weft::detail {

/// Random, so that it cannot be guessed. `none` in a raw ticket.
enum class grant_id : std::uint64_t { none };

/// Distinguishes successive issuers at the same address. `unknown` in a raw ticket.
enum class incarnation : std::uint64_t { unknown };

/// The part of a ticket that an operation needs. Copying it does not allocate.
struct remote_range {
  incarnation issuer = incarnation::unknown;
  grant_id grant = grant_id::none;
  rma_address base;          ///< The address of the grant's first byte, on the issuing connection.
  std::uint64_t offset = 0;  ///< The offset of this slice in the grant.
  std::uint64_t size = 0;
  remote_access rights = remote_access::none;
  std::uint8_t misalignment = 0;  ///< The grant's virtual address modulo 8. `base` may be an offset, which hides it.

  bool operator==(const remote_range&) const = default;
};

/// The representation of a `ticket`. Functions throw `failure` on invalid input.
struct ticket_fields {
  location owner;
  remote_range range;

  static ticket_fields parse(std::string_view text);
  static ticket_fields from_raw(rma_address remote_address, std::uint64_t size);

  [[nodiscard]] ticket_fields slice(std::uint64_t offset, std::uint64_t size) const;
  [[nodiscard]] std::string to_string() const;

  bool operator==(const ticket_fields&) const = default;
};

}  // namespace weft::detail
