// The warp-wide matrix instruction.
#pragma once

#include "kernels/ptx/fp8.cuh"
#include "kernels/ptx/memory.cuh"

namespace needlefish::kernels {

// A lane's part of an A operand of 16 rows by 32 bytes: register i has row i % 2, and four bytes of
// half i / 2.
using Fragment = Words<16>;

// A lane's part of 16 x 8 sums: x and y are two columns of its first row, z and w of its second.
template <class T>
struct ChunkOf {
  T x, y, z, w;

  NEEDLEFISH_DEVICE friend ChunkOf operator+(ChunkOf a, ChunkOf b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  }
};

using Chunk = ChunkOf<float>;

// What the tensor cores add up products of this type in.
template <Element kType>
using Product = Choose<kType == Element::kInt8, int, float>;

// sm_100 has FP8 only in another instruction, and what ptxas makes of mma.sync there spills.
inline constexpr bool kMultipliesFp8 = kHasFp8 && __CUDA_ARCH__ / 100 != 10;

// Without FP8 tensor cores, the operands are widened to fp16. That leaves each 2^8 too small.
NEEDLEFISH_DEVICE constexpr int product_exponent(Element type) {
  return type == Element::kFloat8E4M3 && !kMultipliesFp8
             ? 2 * kWidenedFp8Exponent<Element::kFloat16>
             : 0;
}

#define NEEDLEFISH_MMA(form, kind)                                                                \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+" kind(d.x), "+" kind(d.y), "+" kind(d.z), "+" kind(d.w)                                \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))

template <Element kType>
NEEDLEFISH_DEVICE void mma(ChunkOf<Product<kType>>& d, const Fragment& a, u32 b0, u32 b1) {
  if constexpr (kType == Element::kFloat16) {
    NEEDLEFISH_MMA("m16n8k16.row.col.f32.f16.f16.f32", "f");
  } else if constexpr (kType == Element::kBFloat16) {
    NEEDLEFISH_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "f");
  } else if constexpr (kType == Element::kInt8) {
    NEEDLEFISH_MMA("m16n8k32.row.col.s32.s8.s8.s32", "r");
  } else if constexpr (kMultipliesFp8) {
    NEEDLEFISH_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "f");
  } else {
#pragma unroll
    for (int byte = 0; byte < 4; byte += 2) {  // Any order of inputs will do, if both share it.
      const auto wide = [&](u32 word) {
        return widen_fp8<Element::kFloat16>(word, byte, byte + 1).bits;
      };
      mma<Element::kFloat16>(d,
                             {wide(a.word[0]), wide(a.word[1]), wide(a.word[2]), wide(a.word[3])},
                             wide(b0), wide(b1));
    }
  }
}

#undef NEEDLEFISH_MMA

}  // namespace needlefish::kernels
