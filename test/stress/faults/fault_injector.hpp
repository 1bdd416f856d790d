// Interposes between weft and the real provider: makes selected calls fail, and tracks the objects and memory that the
// provider holds. Each object must be used by one thread at a time.

#pragma once

#include <cstddef>
#include <span>
#include <string_view>

namespace weft::test::fault_injector {

enum class call {
  getinfo,
  open_fabric,
  open_domain,
  open_listener,
  open_event_queue,
  open_completion_queue,
  open_address_vector,
  open_endpoint,
  get_descriptor,
  bind,
  enable,
  listen,
  connect,
  accept,
  reject,
  insert_address,
  register_memory,
  post,
  connected_event,  ///< Replaced by an error entry.
  completion,       ///< Replaced by an error entry.
};
inline constexpr std::size_t call_count = static_cast<std::size_t>(call::completion) + 1;

std::string_view get_call_name(call call_type);

struct failure_plan {
  call call_type;
  int error;           ///< An `errno` value.
  int skip_count = 0;  ///< Calls that succeed first.
  int failure_count = 1;
};

/// Disables interposition for fabrics that this process opens after the call.
void bypass();

/// Both reset the call and failure counts.
void arm(const failure_plan& plan);
void disarm();

/// The number of calls made, and of failures injected.
int get_call_count(call call_type);
int get_failure_count();

/// Counts every type of object, including registrations.
std::size_t get_open_object_count();
std::size_t get_open_endpoint_count();

/// Whether any byte of `memory` is registered or belongs to an outstanding post.
bool is_used_by_provider(std::span<const std::byte> memory);

/// Shuts down the oldest open connection without notifying weft.
void break_oldest_connection();

}  // namespace weft::test::fault_injector
