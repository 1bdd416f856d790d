// Includes all of weft, except <weft/beast.hpp> and <weft/rpc.hpp>.

#pragma once

#include <weft/detail/check_toolchain.hpp>

#ifndef WEFT_UNSUPPORTED_TOOLCHAIN
#include <weft/address.hpp>
#include <weft/buffer_pool.hpp>
#include <weft/channel.hpp>
#include <weft/channel_listener.hpp>
#include <weft/connection_request.hpp>
#include <weft/contact_file.hpp>
#include <weft/cuda.hpp>
#include <weft/diagnosis.hpp>
#include <weft/error.hpp>
#include <weft/extent.hpp>
#include <weft/fabric.hpp>
#include <weft/grant.hpp>
#include <weft/memory_region.hpp>
#include <weft/msg_endpoint.hpp>
#include <weft/msg_listener.hpp>
#include <weft/printable.hpp>
#include <weft/prometheus.hpp>
#include <weft/put_notification.hpp>
#include <weft/queue_waiter.hpp>
#include <weft/rdm_endpoint.hpp>
#include <weft/stream.hpp>
#include <weft/stream_listener.hpp>
#include <weft/survey.hpp>
#include <weft/ticket.hpp>
#include <weft/with_timeout.hpp>
#endif
