#pragma once

#include <weft/detail/check_toolchain.hpp>
#include <weft/detail/core/device_core.hpp>
#include <weft/detail/launch.hpp>
#include <weft/fabric.hpp>
#include <weft/remote_access.hpp>

#include <boost/asio/buffer.hpp>

#include <memory>

namespace weft {

/// Where memory resides.
enum class memory_type {
  host,  ///< The CPU can access it. That includes pinned and managed CUDA memory.
  cuda,  ///< On a GPU.
};

/// Registers memory once, on all of a fabric's NIC ports, so that transfers from and into it need no registration.
///
/// The memory must be writable, and stay mapped until the region and the operations on it have ended. It is registered
/// at once on the ports that have connections, and on any other port when it is first used there. If that later
/// registration fails, transfers on that port copy or register as they would without a region, and
/// `fabric_options::log` gets the reason.
///
/// @par CUDA memory
/// A region finds out whether its memory is on a GPU. A buffer inside such a region then works wherever a host buffer
/// does, on this fabric: see docs/gpu.md. Destroy the region before you free the memory.
///
/// @par Remote rights
/// Without remote rights, peers cannot access the region. A channel then still registers each large message that it
/// sends from the region, because the receiver reads it in place, and each grant registers its own memory.
///
/// With `remote_access::read`, large sends from the region need no registration. Neither does a grant inside the
/// region, if the region has all of the grant's rights. However, such a send or grant gives the peer the remote key of
/// the whole region. That peer can access all of it, with the region's rights, until the region and its grants and
/// sends have ended. Only weft in the peer's process, not the provider, enforces the grant's bounds, rights and
/// revocation.
class memory_region {
 public:
  /// Constructs an empty region, which holds no memory.
  memory_region() = default;

  /// Registers `memory`, with `rights` for peers. The memory must be writable, and stay mapped until the region and the
  /// operations on it have ended.
  /// @throws setup_error The code is one of these:
  /// - `invalid_argument`: `memory` is empty.
  /// - `fault`: `memory` is not mapped with the access that `rights` needs.
  /// - `no_memory`: the memory cannot be registered. `what()` names the limit.
  memory_region(const fabric& fabric, boost::asio::mutable_buffer memory, remote_access rights = remote_access::none)
      : memory_(memory), core_(detail::invoke_or_throw([&] { return make_core(fabric, rights); })) {}

  /// Registers `memory`, with `rights` for peers. The memory must be writable, and stay mapped until the region and the
  /// operations on it have ended.
  /// @param[out] ec On a failure, the region holds no memory, and `ec` is one of these:
  /// - `invalid_argument`: `memory` is empty.
  /// - `fault`: `memory` is not mapped with the access that `rights` needs.
  /// - `no_memory`: the memory cannot be registered.
  memory_region(const fabric& fabric, boost::asio::mutable_buffer memory, remote_access rights, error_code& ec)
      : memory_(memory), core_(detail::invoke_or_set_error(ec, [&] { return make_core(fabric, rights); })) {}

  /// Registers `memory`, with no rights for peers. The memory must be writable, and stay mapped until the region and
  /// the operations on it have ended.
  /// @param[out] ec On a failure, the region holds no memory, and `ec` is one of these:
  /// - `invalid_argument`: `memory` is empty.
  /// - `fault`: `memory` is not mapped with the access that `rights` needs.
  /// - `no_memory`: the memory cannot be registered.
  memory_region(const fabric& fabric, boost::asio::mutable_buffer memory, error_code& ec)
      : memory_region(fabric, memory, remote_access::none, ec) {}

  /// Returns the memory that is registered. If the region holds none, the buffer is empty.
  [[nodiscard]] boost::asio::mutable_buffer buffer() const noexcept {
    return core_ ? memory_ : boost::asio::mutable_buffer();
  }

  /// Returns where the memory resides. If the region holds none, the result is `host`.
  [[nodiscard]] memory_type get_memory_type() const noexcept {
    return core_ && detail::is_device_region(*core_) ? memory_type::cuda : memory_type::host;
  }

 private:
  [[nodiscard]] std::unique_ptr<detail::region_core> make_core(const fabric& fabric, remote_access rights) const {
    return detail::make_region_core(detail::access::core(fabric), detail::to_segment(memory_), rights);
  }

  boost::asio::mutable_buffer memory_;
  std::unique_ptr<detail::region_core> core_;
};

}  // namespace weft
