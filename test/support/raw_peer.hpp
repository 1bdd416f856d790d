#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace weft::test {

/// One connected endpoint that uses only libfabric, on the provider under test.
///
/// Every call blocks, so use it through `loop::run_blocking` or in a child process. Errors and timeouts throw.
class raw_peer {
 public:
  static constexpr std::size_t max_message_size = 1 << 20;

  raw_peer() = default;

  /// Returns the port.
  std::uint16_t listen(const std::string& host);

  /// Both return the peer's private data.
  std::string accept(std::string_view reply = {});
  std::string connect(const std::string& host, std::uint16_t port, std::string_view private_data = {});

  void send(std::string_view message);
  std::string receive();

  /// Returns when the peer has closed the connection.
  void wait_for_shutdown();
  void close() { endpoint_.reset(); }

  /// For calls that this class does not offer.
  [[nodiscard]] fid_domain* domain() const { return domain_.get(); }
  [[nodiscard]] fid_ep* endpoint() const { return endpoint_.get(); }
  fi_cq_msg_entry wait_for_completion();

 private:
  struct deleter {
    void operator()(fi_info* info) const { fi_freeinfo(info); }
    void operator()(auto* object) const { fi_close(&object->fid); }
  };
  template <class T>
  using handle = std::unique_ptr<T, deleter>;

  struct event {
    handle<fi_info> info;
    std::string data;
  };

  void open_fabric(const std::string& host, std::uint16_t port, std::uint64_t flags);
  void open_endpoint(fi_info& info);
  event wait_for_event(std::uint32_t expected);

  std::vector<char> buffer_ = std::vector<char>(max_message_size);
  handle<fi_info> info_;
  handle<fid_fabric> fabric_;
  handle<fid_eq> events_;
  handle<fid_domain> domain_;
  handle<fid_cq> completions_;
  handle<fid_mr> region_;
  handle<fid_pep> listener_;
  handle<fid_ep> endpoint_;
};

}  // namespace weft::test
