#pragma once

namespace bench {

/// Makes CLOCK_MONOTONIC in this process advance by 250 ns per read, independently of real time. Otherwise every
/// polling slice would expire immediately under callgrind, and counts would depend on the machine's speed.
void enable_virtual_clock();

}  // namespace bench
