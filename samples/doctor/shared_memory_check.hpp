#pragma once

#include "report.hpp"

namespace doctor {

/// Connects a channel to this process over loopback, and sends a large message.
shared_memory_check check_shared_memory();

}  // namespace doctor
