// Ten times the work must cost about ten times the instructions. The margin covers logarithmic tree lookups, and
// operations that exceed the free lists. A linear search would give a ratio of nearly 10.

#include "harness/callgrind.hpp"
#include "on_asio/calls.hpp"
#include "on_asio/queues.hpp"

namespace bench {
namespace {

using on_asio::queue_work;
using on_asio::transport;

scenario make_growth_scenario(const std::string& name, const std::string& title, on_asio::configuration config,
                              queue_work work, std::size_t length) {
  const auto with_length = [&](std::size_t count) {
    config.name = std::to_string(count);
    return callgrind::with_instruction_count(on_asio::queue_workload(config, work, count), 1);
  };
  return {
      .name = "growth/" + name,
      .title = "per item, for N " + title,
      .reported_metric = instructions_excluding_provider(),
      .entries = {{with_length(length)}, {with_length(10 * length), at_most(1.5)}},
      .comparison_mode = comparison::growth,
  };
}

scenario make_cancellation_scenario(const std::string& layer, const on_asio::configuration& config) {
  return make_growth_scenario(layer + "-receives", "receives that are cancelled, newest first, among as many sends",
                              config, queue_work::cancel_receives, 1500);
}

const registration channel_receives(make_cancellation_scenario("channel", {transport::channel}));
const registration stream_receives(make_cancellation_scenario("stream", {transport::stream}));
const registration msg_receives(make_cancellation_scenario("msg", {transport::msg_endpoint}));
const registration rdm_receives(make_cancellation_scenario("rdm", {transport::rdm}));
const registration rdm_sends(make_growth_scenario("rdm-sends", "sends that are cancelled, newest first",
                                                  {transport::rdm}, queue_work::cancel_sends, 1500));
const registration rdm_tags(make_growth_scenario("rdm-tags", "tags that are matched in reverse order", {transport::rdm},
                                                 queue_work::match_in_reverse, 500));
const registration rdm_peers(make_growth_scenario("rdm-peers", "peers that are added, named by a receive and removed",
                                                  {transport::rdm}, queue_work::add_peers, 500));
const registration channel_segments(make_growth_scenario("channel-segments", "segments of one message",
                                                         {transport::channel}, queue_work::gather, 100'000));
const registration rdm_segments(make_growth_scenario("rdm-segments", "segments of one message", {transport::rdm},
                                                     queue_work::gather, 100'000));

const registration cancelled_calls({
    .name = "growth/calls",
    .title = "per item, for N calls that are cancelled, newest first",
    .reported_metric = instructions_excluding_provider(),
    .entries = {{callgrind::with_instruction_count(on_asio::cancelled_calls(10'000), 1)},
                {callgrind::with_instruction_count(on_asio::cancelled_calls(100'000), 1), at_most(1.5)}},
    .comparison_mode = comparison::growth,
});

}  // namespace
}  // namespace bench
