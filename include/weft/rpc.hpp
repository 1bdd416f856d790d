// Remote calls and streams over channels. This header needs protozero, so link the CMake target `weft::rpc`.

#pragma once

#include <weft/detail/check_toolchain.hpp>

#ifndef WEFT_UNSUPPORTED_TOOLCHAIN
#include <weft/rpc/call.hpp>
#include <weft/rpc/call_options.hpp>
#include <weft/rpc/call_record.hpp>
#include <weft/rpc/client.hpp>
#include <weft/rpc/client_stream.hpp>
#include <weft/rpc/codec.hpp>
#include <weft/rpc/error.hpp>
#include <weft/rpc/memory.hpp>
#include <weft/rpc/method.hpp>
#include <weft/rpc/reader.hpp>
#include <weft/rpc/server.hpp>
#include <weft/rpc/writer.hpp>
#include <weft/weft.hpp>
#endif
