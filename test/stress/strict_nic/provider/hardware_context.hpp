// opx's addresses. An endpoint gets the host's lowest free hardware context, so it may have its predecessor's address.

#pragma once

#include <netinet/in.h>

#include <cstdint>

namespace weft::test::strict_nic {

/// A locked file in WEFT_NIC_CONTEXT_DIRECTORY, which holds the socket address of the endpoint that owns the context.
class hardware_context {
 public:
  [[nodiscard]] static bool is_emulated();
  /// The socket address of the latest owner of context `index`.
  [[nodiscard]] static sockaddr_in read_owner(std::uint32_t index);

  explicit hardware_context(const sockaddr_in& owner);
  hardware_context(const hardware_context&) = delete;
  hardware_context& operator=(const hardware_context&) = delete;
  ~hardware_context();

  [[nodiscard]] std::uint32_t get_index() const { return index_; }

 private:
  std::uint32_t index_ = 0;
  int file_ = -1;
};

}  // namespace weft::test::strict_nic
