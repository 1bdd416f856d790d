#include "stress/faults/matrix_rows.hpp"

#include <rdma/fabric.h>

#include <algorithm>
#include <cstdlib>

#include "support/provider.hpp"

namespace weft::test::faults {
namespace {

struct operation_row {
  std::string name;
  operation_type operation;
  std::size_t size = 96;
};
using operation_rows = std::vector<operation_row>;

struct kind_row {
  std::string name;
  object_type object;
  std::vector<operation_rows> operations;
};

std::vector<kind_row> make_table() {
  // Exceeds every window and copy limit. Smaller on verbs, which is emulated slowly and has no socket buffers to fill.
  const std::size_t large = uses_verbs() ? 100'000 : 1'500'000;
  // Just below the maximum message size on ofi_rxm without introductions.
  const std::size_t medium = 16'000;

  const operation_rows open{{"open", operation_type::open}};
  const operation_rows listening{{"open", operation_type::open}, {"accept", operation_type::accept}};
  const operation_rows connecting{{"connect", operation_type::connect}, {"shutdown", operation_type::shutdown, large}};
  const operation_rows small{{"send small", operation_type::send}, {"receive small", operation_type::receive}};
  const operation_rows copied{{"send medium", operation_type::send, medium},
                              {"receive medium", operation_type::receive, medium}};
  const operation_rows bulk{{"send large", operation_type::send, large},
                            {"receive large", operation_type::receive, large}};
  const operation_rows access{{"put", operation_type::put, large}, {"get", operation_type::get, large}};
  const operation_rows scattered{{"put extents", operation_type::put_extents, large},
                                 {"get extents", operation_type::get_extents, large}};
  const operation_rows fenced{{"fence", operation_type::fence, large}};
  const operation_rows atomics{{"fetch_add", operation_type::fetch_add},
                               {"compare_swap", operation_type::compare_swap}};
  const operation_rows granting{{"expose", operation_type::expose}, {"revoke", operation_type::revoke, large}};
  const operation_rows messages{{"receive small message", operation_type::receive_message},
                                {"receive large message", operation_type::receive_message, large}};
  const operation_rows sizes{{"next_size", operation_type::next_size}};
  const operation_rows introduced{{"flush", operation_type::flush}, {"next_event", operation_type::next_event}};

  // From 1.18 on, tcp has native connectionless endpoints, which have no atomics.
  const bool has_plain_atomics = get_test_provider() != "tcp" || FI_VERSION_LT(fi_version(), FI_VERSION(1, 18));
  const operation_rows plain_atomics = has_plain_atomics ? atomics : operation_rows();
  // A msg_endpoint has atomics only on verbs from libfabric 2.2 on, where they share the code path of a get.
  return {
      {"msg_listener", object_type::msg_endpoint, {listening, {{"next_request", operation_type::next_request}}}},
      {"channel_listener", object_type::channel, {listening}},
      {"stream_listener", object_type::stream, {listening}},
      {"connection_request", object_type::msg_endpoint, {{{"accept", operation_type::accept_request}}}},
      {"msg_endpoint", object_type::msg_endpoint, {connecting, small, bulk, access, scattered}},
      {"channel",
       object_type::channel,
       {connecting, small, copied, bulk, messages, sizes, access, scattered, fenced, atomics}},
      {"stream", object_type::stream, {connecting, small, bulk, access, scattered, fenced, atomics}},
      {"publisher and subscriber", object_type::pubsub, {open, small, bulk, {{"publish lease", operation_type::put}}}},
      {"grant of msg_endpoint", object_type::msg_endpoint, {granting}},
      {"grant of channel", object_type::channel, {granting}},
      {"grant of stream", object_type::stream, {granting}},
      {"buffer_pool", object_type::buffer_pool, {open, {{"acquire", operation_type::acquire}}}},
      {"rdm_endpoint", object_type::rdm, {open, small, copied, bulk, messages, introduced, access, scattered, atomics}},
      {"grant of rdm_endpoint", object_type::rdm, {granting}},
      {"plain rdm_endpoint", object_type::plain_rdm, {open, small, copied, access, plain_atomics}},
      {"plain zero-copy rdm_endpoint", object_type::plain_rdm_zero_copy, {copied, access}},
  };
}

}  // namespace

bool matrix_row::is_one_of(std::initializer_list<operation_type> verbs) const {
  return std::ranges::count(verbs, operation) > 0;
}

operation_type matrix_row::get_peer_operation() const {
  if (is_one_of({operation_type::accept, operation_type::next_request, operation_type::accept_request}))
    return operation_type::connect;
  if (is_one_of({operation_type::receive, operation_type::receive_message, operation_type::next_size,
                 operation_type::next_event}))
    return operation_type::send;
  if (operation == operation_type::connect) return operation_type::accept;
  return operation == operation_type::revoke ? operation_type::put : operation_type::receive;
}

bool matrix_row::is_repeatable() const {
  return is_asynchronous() &&
         !is_one_of({operation_type::accept_request, operation_type::next_size, operation_type::shutdown,
                     operation_type::next_event, operation_type::revoke});
}

std::vector<matrix_row> get_matrix_rows() {
  const char* name_filter = std::getenv("WEFT_FAULT_CELLS");
  std::vector<matrix_row> rows;
  for (const kind_row& row : make_table()) {
    const bool uses_channels = row.object >= object_type::channel && row.object <= object_type::rdm;
    if (uses_link_transport() && !uses_channels) continue;
    for (const operation_rows& group : row.operations) {
      for (const auto& [name, operation, size] : group) {
        const matrix_row candidate{row.name + ": " + name, row.object, operation, size};
        if (!name_filter || candidate.name.contains(name_filter)) rows.push_back(candidate);
      }
    }
  }
  return rows;
}

}  // namespace weft::test::faults
