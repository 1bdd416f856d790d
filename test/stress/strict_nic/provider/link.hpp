#pragma once

#include <string>
#include <string_view>

#include "stress/strict_nic/provider/post.hpp"

namespace weft::test::strict_nic {

/// An endpoint's side of a connection. If the other end is in this process, matches each message with the receive that
/// a NIC would use.
class link : public boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
 public:
  using list = boost::intrusive::list<link, boost::intrusive::constant_time_size<false>>;

  /// The links that have connected or accepted, oldest first.
  static list& get_all() { return get_singleton<list>(); }

  explicit link(endpoint& owner) : owner_(owner) {}

  void on_connect(const void* address, std::string_view private_data);
  void on_accept(std::string_view private_data);
  void on_receive(post& receive);
  void on_send(std::size_t size);
  void disconnect();

  [[nodiscard]] endpoint& get_owner() const { return owner_; }
  [[nodiscard]] endpoint* get_peer() const { return peer_ ? &peer_->owner_ : nullptr; }
  [[nodiscard]] const std::string& get_local_address() const { return local_; }
  [[nodiscard]] const std::string& get_remote_address() const { return remote_; }
  [[nodiscard]] bool counts_receives() const;

 private:
  void report_send_violation(std::size_t size, const std::string& fault) const;

  endpoint& owner_;
  link* peer_ = nullptr;
  std::string local_;
  std::string remote_;
  bool uses_receive_credit_ = false;
  bool accepted_with_no_receive_ = false;  // Until either end sends.
  post_list<&post::queue_hook> empty_receives_;
  std::size_t early_messages_ = 0;
};

}  // namespace weft::test::strict_nic
