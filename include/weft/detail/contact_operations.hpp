#pragma once

#include <weft/address.hpp>
#include <weft/detail/core/contact_core.hpp>
#include <weft/error.hpp>

#include <boost/asio/cancellation_state.hpp>
#include <boost/asio/steady_timer.hpp>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <memory>
#include <utility>
#include <vector>

namespace weft::detail {

inline void write_addresses(const std::filesystem::path& file, const std::vector<address>& addresses) {
  std::vector<location> values;
  values.reserve(addresses.size());
  for (const address& entry : addresses) values.push_back(access::value(entry));
  write_contacts(file, values);
}

inline std::vector<address> read_addresses(const std::filesystem::path& file) {
  std::vector<address> addresses;
  for (location& entry : read_contacts(file)) addresses.push_back(access::make<address>(std::move(entry)));
  return addresses;
}

// Polls with exponential backoff, because network file systems deliver no change notifications.
struct contact_file_wait_op {
  void operator()(auto& self) {
    self.reset_cancellation_state(boost::asio::enable_total_cancellation());
    start_timer(self);
  }

  void operator()(auto& self, error_code ec) {
    if (ec || self.cancelled() != boost::asio::cancellation_type::none) {
      return self.complete(boost::asio::error::operation_aborted);
    }
    if (const auto result = probe_contact_file(file)) return self.complete(to_error_code(*result));
    delay = std::min(2 * delay + std::chrono::milliseconds(1), std::chrono::milliseconds(200));
    start_timer(self);
  }

  void start_timer(auto& self) {
    boost::asio::steady_timer& poll_timer = *timer;
    poll_timer.expires_after(delay);
    poll_timer.async_wait(std::move(self));
  }

  std::filesystem::path file;
  std::shared_ptr<boost::asio::steady_timer> timer;
  std::chrono::milliseconds delay{0};
};

}  // namespace weft::detail
