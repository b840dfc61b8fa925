// The warp-wide matrix instruction.
#pragma once

#include "kernels/ptx/memory.cuh"

namespace needlefish::kernels {

// A lane's part of a 16 x 16 A operand: register i has row i % 2 and the (i / 2)th pair of columns.
using Fragment = Words<16>;

// A lane's part of 16 x 8 sums: x and y are two columns of its first row, z and w of its second.
using Chunk = float4;

#define NEEDLEFISH_MMA(type)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)                           \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))

template <Element kType>
NEEDLEFISH_DEVICE void mma(Chunk& d, const Fragment& a, u32 b0, u32 b1) {
  if constexpr (kType == Element::kFloat16) {
    NEEDLEFISH_MMA("f16");
  } else {
    NEEDLEFISH_MMA("bf16");
  }
}

#undef NEEDLEFISH_MMA

}  // namespace needlefish::kernels
