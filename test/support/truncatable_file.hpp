#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "base/mapped_pages.hpp"
#include "support/check_syscall.hpp"
#include "support/loop.hpp"

namespace weft::test {

/// A shared mapping of an anonymous file that contains zeros.
class truncatable_file {
 public:
  explicit truncatable_file(std::size_t size) : pages_(file_, size) { resize_file(size); }

  void resize_file(std::size_t size) { check_syscall(::ftruncate(file_.get(), static_cast<off_t>(size)), "ftruncate"); }
  void truncate_last_page() { resize_file(get_buffer().size() - static_cast<std::size_t>(::getpagesize())); }
  [[nodiscard]] asio::mutable_buffer get_buffer() const {
    return {pages_.get_bytes().data(), pages_.get_bytes().size()};
  }

 private:
  detail::descriptor file_{check_syscall(::memfd_create("truncated", MFD_CLOEXEC), "memfd_create")};
  detail::mapped_pages pages_;
};

}  // namespace weft::test
