#pragma once

#include <weft/detail/core/status.hpp>

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <string>
#include <string_view>

namespace weft::detail::ofi {

struct handle_deleter {
  void operator()(fi_info* list) const noexcept { fi_freeinfo(list); }
  void operator()(auto* object) const noexcept { fi_close(&object->fid); }
};

/// Owns a libfabric object.
template <class T>
using handle = std::unique_ptr<T, handle_deleter>;

using info = handle<fi_info>;

/// Copies one entry of a list. Allocates an empty entry if `entry` is null.
inline info duplicate_info(const fi_info* entry) {
  info duplicate(fi_dupinfo(entry));
  if (!duplicate) throw std::bad_alloc();
  return duplicate;
}

/// Copies `name` for a field of an `fi_info`, which frees it. Throws instead of returning null, which would mean "any".
inline char* duplicate_name(const std::string& name) {
  char* duplicate = ::strdup(name.c_str());
  if (!duplicate) throw std::bad_alloc();
  return duplicate;
}

/// Hints that match only provider `name`, or every provider if `name` is empty.
inline info make_provider_hints(const std::string& name) {
  info hints = duplicate_info(nullptr);
  if (!name.empty()) hints->fabric_attr->prov_name = duplicate_name(name);
  return hints;
}

/// Replaces a binary field of an `fi_info` with a copy of `size` bytes, or with null if `size` is 0.
template <class T>
void replace_field(T*& field, std::size_t& field_size, const void* bytes, std::size_t size) {
  void* const copy = size == 0 ? nullptr : std::malloc(size);  // fi_freeinfo calls free.
  if (size != 0 && !copy) throw std::bad_alloc();
  std::free(field);
  field = static_cast<T*>(copy ? std::memcpy(copy, bytes, size) : nullptr);
  field_size = size;
}

/// Accepts either sign of `error`, because providers are inconsistent.
inline status to_status(long error) noexcept {
  const auto code = static_cast<int>(std::labs(error));
  if (code == FI_ETRUNC) return status::message_size;
  if (code == FI_ENOSYS) return status::not_supported;
  if (code == FI_ENODATA) return status::no_provider;
  return code < FI_ERRNO_OFFSET ? status{code} : status::io_error;
}

/// Call before each read of an event or completion queue. Any read may advance a handshake, and if the peer has
/// disconnected, tcp reports the current value of `errno` as the cause.
inline void clear_errno() noexcept { errno = 0; }

/// Throws `failure` if `result` is negative. The text begins with "cannot " + `action`.
void check_result(long result, std::string_view action);

/// Calls `function(T**)` and takes ownership of the object that it opens.
template <class T, class Function>
handle<T> open_handle(std::string_view action, Function function) {
  T* object = nullptr;
  check_result(function(&object), action);
  return handle<T>(object);
}

inline handle<fid_fabric> open_fabric(const fi_info& entry) {
  return open_handle<fid_fabric>("open the fabric",
                                 [&](auto out) { return fi_fabric(entry.fabric_attr, out, nullptr); });
}

}  // namespace weft::detail::ofi
