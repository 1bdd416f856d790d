// Restrictions that containers impose on a process.

#pragma once

namespace weft::test {

/// Installs a seccomp filter that fails system call `number` with `EPERM`, in this thread and all that it starts.
void forbid_system_call(long number);

}  // namespace weft::test
