#include "stress/strict_nic/provider/hardware_context.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

#include "stress/strict_nic/provider/rules.hpp"

namespace weft::test::strict_nic {
namespace {

const char* get_context_directory() { return std::getenv("WEFT_NIC_CONTEXT_DIRECTORY"); }

int open_context_file(std::uint32_t index, int flags) {
  const std::string path = get_context_directory() + ('/' + std::to_string(index));
  const int file = ::open(path.c_str(), flags | O_CLOEXEC, 0600);
  if (file < 0) report_violation("cannot open the hardware context " + path);
  return file;
}

}  // namespace

bool hardware_context::is_emulated() { return get_context_directory() != nullptr; }

sockaddr_in hardware_context::read_owner(std::uint32_t index) {
  sockaddr_in owner{};
  const int file = open_context_file(index, O_RDONLY);
  if (::read(file, &owner, sizeof owner) != sizeof owner) report_violation("a hardware context has no owner");
  ::close(file);
  return owner;
}

hardware_context::hardware_context(const sockaddr_in& owner) {
  for (;; ++index_) {
    file_ = open_context_file(index_, O_WRONLY | O_CREAT);
    if (file_ < 0 || ::flock(file_, LOCK_EX | LOCK_NB) == 0) break;
    ::close(file_);
  }
  if (::write(file_, &owner, sizeof owner) != sizeof owner) report_violation("cannot write a hardware context");
}

hardware_context::~hardware_context() { ::close(file_); }

}  // namespace weft::test::strict_nic
