// The operations of `publisher` and `subscriber`.

#pragma once

#include <weft/detail/channel_operations.hpp>
#include <weft/detail/core/pubsub_core.hpp>
#include <weft/pubsub/publication.hpp>

#include <memory>
#include <tuple>
#include <utility>
#include <vector>

namespace weft::detail::pubsub {

inline publication to_publication(delivery&& source) noexcept {
  return {source.topic,
          {source.payload.data(), source.payload.size()},
          source.dropped_count,
          source.follows_gap,
          std::move(source.owner)};
}

/// A receive, which dequeues its publication only when its handler is about to run.
struct publication_op : operation {
  using signature = void(error_code, publication);

  ~publication_op() {
    if (core) core->abandon(*this);
  }

  std::tuple<error_code, publication> make_arguments() noexcept {
    delivery taken;
    if (core) std::exchange(core, nullptr)->take_result(*this, taken);
    return {to_error_code(result), to_publication(std::move(taken))};
  }

  std::shared_ptr<subscriber_core> core;
};

template <class Token>
auto launch_subscription_change(io_handle<subscriber_core>& handle, topic_range range, bool is_subscribed,
                                Token&& token) {
  return handle.launch<status_op<count_operation>>(
      std::forward<Token>(token),
      [=](subscriber_core& core, count_operation& op) { core.change_subscription(op, range, is_subscribed); });
}

}  // namespace weft::detail::pubsub
