// This library's fi_getinfo and fi_fabric override libfabric's. From the fabric down, each opened object has its
// operation tables replaced by copies in which some entries point to this library.

#pragma once

#include <rdma/fabric.h>

#include <dlfcn.h>

#include <algorithm>
#include <memory>
#include <mutex>

namespace weft::test::strict_nic {

/// One of an object's operation tables, and the copy that replaces it.
template <class Table>
struct table_patch {
  Table& apply(Table*& table) {
    real = table;
    copy = *table;
    copy.size = std::min(copy.size, sizeof copy);  // A newer libfabric has longer tables.
    table = &copy;
    return copy;
  }

  Table copy{};
  const Table* real = nullptr;
};

/// State attached to a libfabric object. The object's `fi_ops` pointer points into it, so no call needs a lookup.
template <class Self>
class interposer {
 public:
  interposer() = default;
  interposer(const interposer&) = delete;
  interposer& operator=(const interposer&) = delete;

  static Self& from_fid(const fid* object) { return *static_cast<Self*>(reinterpret_cast<interposer*>(object->ops)); }
  static Self& from_fid(const auto* object) { return from_fid(&object->fid); }

  /// The default close: closes the real object and deletes this state.
  static int close(fid* object) {
    Self& self = from_fid(object);
    const int result = self.base_ops.real->close(object);
    if (result == 0) delete &self;
    return result;
  }

  table_patch<fi_ops> base_ops;
};

/// Holds the lock that guards all of the library's state. It is recursive, because providers make calls through the
/// same tables.
class global_lock {
 public:
  global_lock() {
    if (depth++ == 0) mutex.lock();
  }
  global_lock(const global_lock&) = delete;
  global_lock& operator=(const global_lock&) = delete;
  ~global_lock() {
    if (--depth == 0) mutex.unlock();
  }

  [[nodiscard]] static bool is_nested() { return depth > 1; }

  /// Runs a blocking `call` with the lock released. The provider's nested calls also run without it.
  static auto call_unlocked(const auto& call) {
    mutex.unlock();
    const auto result = call();
    mutex.lock();
    return result;
  }

 private:
  static inline std::mutex mutex;
  static inline thread_local int depth = 0;
};

/// A per-process instance. It is never destroyed, because a program may close its fabrics during exit.
template <class T>
T& get_singleton() {
  static T& instance = *new T;
  return instance;
}

/// The library does not link libfabric, which would slow down every program that inherits LD_PRELOAD.
template <class Function>
Function* get_real_function(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

}  // namespace weft::test::strict_nic
