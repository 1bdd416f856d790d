// Names of shm endpoints, which are files in /dev/shm.
//
// The provider crashes if a peer's file is missing, or if a peer restarts under a name that it has seen. So each
// endpoint's file has a unique name, and the owner holds a lock on the file.
//
// shm, 1.17 to 2.6; the crash on a missing file is fixed in 2.6. No upstream report is known.

#pragma once

#include <weft/detail/core/location.hpp>

#include <string>

#include "base/descriptor.hpp"
#include "ofi/quirks/region_mutex.hpp"

namespace weft::detail::ofi {

/// Whether `local` is the address of an shm endpoint.
inline bool is_region_address(const location& local) noexcept {
  return local.host.starts_with("fi_ns://") || local.host.starts_with("fi_shm://");
}

/// The canonical form of `requested`: `fi_ns://NAME`, or `fi_shm://NAME` if the provider generated it. Throws
/// `failure`.
location canonicalize_region_address(const location& requested);

/// Whether the endpoint still exists.
bool is_region_alive(const std::string& name);

/// Returns null if the endpoint no longer exists or is not a weft endpoint. Throws `failure`.
region_mutex::pointer open_region_mutex(const std::string& name);

/// The name and the file of a local endpoint.
class region_name {
 public:
  /// Also removes the files of dead endpoints, except those that a peer may still open.
  region_name();
  /// The endpoint must be closed first.
  ~region_name();

  [[nodiscard]] const std::string& get_native_name() const noexcept { return native_name_; }

  /// Makes the endpoint discoverable by peers. It must be enabled first. Throws `failure`.
  void publish();
  void unpublish() noexcept { locked_file_ = {}; }

  /// Null before `publish`.
  [[nodiscard]] region_mutex* get_mutex() const noexcept { return mutex_.get(); }

  /// Makes the file outlive the endpoint, for a peer that has not opened it yet.
  void preserve_file() noexcept;

 private:
  std::string native_name_;
  owner_token owner_token_;
  region_mutex::pointer mutex_;
  descriptor locked_file_;
  bool is_preserved_ = false;
};

}  // namespace weft::detail::ofi
