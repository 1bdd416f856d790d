// Runs an implementation's client under callgrind, to count its instructions and system calls.

#pragma once

#include <cstddef>

#include "harness/scenario.hpp"

namespace bench::callgrind {

/// Returns `base` with its client's `profile` added to the result. Only for scenarios at namespace scope: the process
/// that callgrind starts must register the same implementations in the same order.
implementation with_instruction_count(const implementation& base, std::size_t batch_count = 32);

/// The option that selects the client in that process. Its value is passed to `resume`.
inline constexpr const char* resume_option = "--resume-under-callgrind";
void resume(const std::string& state, settings options);

/// The phases of a run. They have no effect outside callgrind.
void warm_up();
void start();
void stop();

}  // namespace bench::callgrind
