#include "ofi/quirks/region_name.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <utility>

#include "base/assert.hpp"
#include "base/format.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "ofi/library.hpp"

namespace weft::detail::ofi {
namespace {

constexpr const char* shm_directory = "/dev/shm/";
constexpr std::string_view fixed_scheme = "fi_ns://";
constexpr std::string_view generated_name_prefix = "weft-rdm-";
constexpr std::size_t max_name_length = 200;

std::string strip_scheme(const std::string& name) { return name.substr(name.find("://") + 3); }
std::string get_region_path(const std::string& name) { return shm_directory + strip_scheme(name); }
std::string get_backup_path(const std::string& name) { return get_region_path(name) + ".kept"; }
bool is_generated_name(const std::string& name) { return strip_scheme(name).starts_with(generated_name_prefix); }

descriptor open_file(const std::string& path, int flags) {
  return descriptor(::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK));
}

constexpr struct flock whole_file_lock{.l_type = F_WRLCK};

// Returns nullopt if `file` is not open or the query fails.
std::optional<bool> is_locked(const descriptor& file) noexcept {
  struct flock range = whole_file_lock;
  if (::fcntl(file.get(), F_OFD_GETLK, &range) != 0) return std::nullopt;
  return range.l_type != F_UNLCK;
}

// The provider writes its process id to the file at the end of initialization. The offset was checked in the source of
// 1.17 to 2.6. For later versions only the file size is checked: since 2.6 the provider tolerates an uninitialized
// peer.
bool is_initialized(const descriptor& region) noexcept {
  std::uint32_t pid = 0;
  return ::pread(region.get(), &pid, sizeof pid, is_libfabric_at_least(2, 5) ? 40 : 4) == sizeof pid &&
         (pid != 0 || is_libfabric_at_least(2, 7));
}

[[noreturn]] void throw_file_error(int error, std::string_view action, const std::string& name) {
  throw failure(status{error}, format_text("cannot {} {}: {}", action, get_region_path(name), describe(status{error})));
}

}  // namespace

location canonicalize_region_address(const location& requested) {
  // NODE:SERVICE is libfabric's format for a host and a port.
  location address = requested.is_provider_name()
                         ? requested
                         : location{format_text("{}{}:{}", fixed_scheme, requested.host, requested.port)};
  const std::string name = strip_scheme(address.host);
  if (requested.host.empty() || name.size() > max_name_length || name.starts_with('.') || name.contains('/')) {
    throw failure(status::invalid_argument,
                  format_text("{} is not a valid shared-memory endpoint name: expected fi_ns://NAME, with up to {} "
                              "characters, no / and no leading dot",
                              quoted(requested.to_string()), max_name_length));
  }
  return address;
}

bool is_region_alive(const std::string& name) {
  // Without a free descriptor this returns false, but the provider could not map a new peer either.
  const descriptor region = open_file(get_region_path(name), O_RDONLY | O_NOFOLLOW);
  return is_generated_name(name) ? is_locked(region) == true : is_initialized(region);
}

region_mutex::pointer open_region_mutex(const std::string& name) {
  if (!is_generated_name(name)) return nullptr;
  const descriptor region = open_file(get_region_path(name), O_RDWR | O_NOFOLLOW);
  if (region) return region_mutex::open_in_file(region.get());
  if (errno == ENOENT) return nullptr;
  throw_file_error(errno, "open", name);
}

region_name::region_name()
    : native_name_(format_text("{}{}{}-{}", fixed_scheme, generated_name_prefix, ::getpid(), generate_secret())) {
  std::error_code ec;
  for (std::filesystem::directory_iterator entry(shm_directory, ec), end; entry != end; entry.increment(ec)) {
    if (!entry->path().filename().native().starts_with(generated_name_prefix)) continue;
    const descriptor region = open_file(entry->path(), O_RDWR | O_NOFOLLOW);
    // Check the mutex before the file lock, because the owner takes the lock before it creates the mutex.
    const auto mutex = !region ? nullptr : region_mutex::open_in_file(region.get());
    if (mutex && is_locked(region) == false && mutex->pending_connect_count == 0) ::unlink(entry->path().c_str());
  }
}

region_name::~region_name() {
  unpublish();
  if (is_preserved_) std::rename(get_backup_path(native_name_).c_str(), get_region_path(native_name_).c_str());
}

void region_name::publish() {
  WEFT_ASSERT(!mutex_ && !locked_file_);
  descriptor region = open_file(get_region_path(native_name_), O_RDWR);
  if (!region || ::fcntl(region.get(), F_OFD_SETLK, &whole_file_lock) != 0)
    throw_file_error(errno, "lock", native_name_);
  locked_file_ = std::move(region);
  // Map through a second descriptor, because a mapping of `locked_file_` would keep the file lock alive.
  mutex_ =
      region_mutex::create_in_file(open_file(get_region_path(native_name_), O_RDWR).get(), owner_token_.get_identity());
}

void region_name::preserve_file() noexcept {
  is_preserved_ = ::link(get_region_path(native_name_).c_str(), get_backup_path(native_name_).c_str()) == 0;
}

}  // namespace weft::detail::ofi
