// The kernel that copies a list of ranges. The driver compiles it at run time, for any GPU from Maxwell on.

#pragma once

#include "memory/cuda/driver.hpp"

namespace weft::detail::cuda {

/// The kernel's only parameter is the device address of an array of these. Each thread block copies one.
struct kernel_entry {
  device_address source;
  device_address destination;
  std::uint64_t size;
};

inline constexpr const char* copy_kernel_name = "weft_copy_ranges";
inline constexpr unsigned copy_kernel_thread_count = 256;

/// Copies 16 bytes for each thread and iteration if both addresses are aligned for that, and the rest byte by byte.
inline constexpr const char* copy_kernel_ptx = R"(
.version 6.0
.target sm_50
.address_size 64

.visible .entry weft_copy_ranges(.param .u64 entries)
{
  .reg .pred %done;
  .reg .b32 %index, %word<4>;
  .reg .b64 %entry, %source, %destination, %size, %vector_size, %thread, %stride, %offset, %address;

  ld.param.u64 %entry, [entries];
  mov.u32 %index, %ctaid.x;
  mad.wide.u32 %entry, %index, 24, %entry;
  ld.global.u64 %source, [%entry];
  ld.global.u64 %destination, [%entry+8];
  ld.global.u64 %size, [%entry+16];
  mov.u32 %index, %tid.x;
  cvt.u64.u32 %thread, %index;
  mov.u32 %index, %ntid.x;
  cvt.u64.u32 %stride, %index;

  or.b64 %address, %source, %destination;
  and.b64 %address, %address, 15;
  setp.ne.u64 %done, %address, 0;
  and.b64 %vector_size, %size, -16;
  selp.b64 %vector_size, 0, %vector_size, %done;
  shl.b64 %offset, %thread, 4;

copy_vector:
  setp.ge.u64 %done, %offset, %vector_size;
  @%done bra copy_remainder;
  add.u64 %address, %source, %offset;
  ld.global.cg.v4.u32 {%word0, %word1, %word2, %word3}, [%address];
  add.u64 %address, %destination, %offset;
  st.global.v4.u32 [%address], {%word0, %word1, %word2, %word3};
  mad.lo.u64 %offset, %stride, 16, %offset;
  bra copy_vector;

copy_remainder:
  add.u64 %offset, %vector_size, %thread;
copy_byte:
  setp.ge.u64 %done, %offset, %size;
  @%done ret;
  add.u64 %address, %source, %offset;
  ld.global.cg.u8 %word0, [%address];
  add.u64 %address, %destination, %offset;
  st.global.u8 [%address], %word0;
  add.u64 %offset, %offset, %stride;
  bra copy_byte;
}
)";

}  // namespace weft::detail::cuda
