// Publish and subscribe.

#pragma once

#include <weft/detail/check_toolchain.hpp>

#ifndef WEFT_UNSUPPORTED_TOOLCHAIN
#include <weft/pubsub/publisher.hpp>
#include <weft/pubsub/subscriber.hpp>
#include <weft/with_timeout.hpp>
#endif
