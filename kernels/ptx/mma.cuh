// The warp-wide matrix instruction.
#pragma once

#include "kernels/ptx/fp8.cuh"
#include "kernels/ptx/memory.cuh"

namespace needlefish::kernels {

// A lane's part of an A operand of 16 rows by 32 bytes: register i has row i % 2, and four bytes of
// half i / 2.
using Fragment = Words<16>;

// A chunk is a lane's part of 16 x 8 accumulators: x and y are two columns of its first row, and z
// and w of its second.
template <class T>
struct ChunkOf {
  T x, y, z, w;

  NEEDLEFISH_DEVICE friend ChunkOf operator+(ChunkOf a, ChunkOf b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  }
};

using Chunk = ChunkOf<float>;

// These stop the compiler from moving arithmetic on the accumulators across this point.
NEEDLEFISH_DEVICE void pin(Chunk& d) {
  asm volatile("" : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)::"memory");
}

NEEDLEFISH_DEVICE void pin(ChunkOf<int>& d) {
  asm volatile("" : "+r"(d.x), "+r"(d.y), "+r"(d.z), "+r"(d.w)::"memory");
}

template <class T, int kChunks>
NEEDLEFISH_DEVICE void pin(ChunkOf<T> (&accumulators)[kChunks]) {
#pragma unroll
  for (ChunkOf<T>& d : accumulators) pin(d);
}

// The sparsity metadata goes with a sparse A, whose fragment has the kept values of twice the
// inputs. 16-bit types read the metadata of two lanes in four, the first pair or the second.
struct Metadata {
  u32 bits;
  int lane_pair;
};

struct Dense {};

// The tensor cores accumulate products of kType in this type.
template <Element kType>
using Product = Choose<kType == Element::kInt8, int, float>;

// sm_100 has FP8 only in another instruction, and ptxas's emulation of mma.sync there spills.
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
        return widen_fp8<Element::kFloat16>(word, byte, byte + 1);
      };
      const auto of_a = [&](int i) { return wide(a.word[i]).bits; };
      // Packing has refused NaNs among the weights, but a caller's own codes of x may have them.
      mma<Element::kFloat16>(d, {of_a(0), of_a(1), of_a(2), of_a(3)}, keeping_nans(wide(b0)).bits,
                             keeping_nans(wide(b1)).bits);
    }
  }
}

#define NEEDLEFISH_SPARSE_MMA(form, kind, lane_pair)                                    \
  asm("mma.sp::ordered_metadata.sync.aligned." form                                     \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, "     \
      "%12, " #lane_pair ";"                                                            \
      : "+" kind(d.x), "+" kind(d.y), "+" kind(d.z), "+" kind(d.w)                      \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]), \
        "r"(b.word[1]), "r"(b.word[2]), "r"(b.word[3]), "r"(metadata.bits))

// The word of the lane whose index differs in its lowest bit. Unlike the built-in shuffle, it is
// done once where several multiplications need it.
NEEDLEFISH_DEVICE u32 of_neighbour(u32 word) {
  asm("shfl.sync.bfly.b32 %0, %0, 1, 31, -1;" : "+r"(word));
  return word;
}

// `b` is what two dense steps would take.
template <Element kType>
NEEDLEFISH_DEVICE void mma(ChunkOf<Product<kType>>& d, const Fragment& a, Metadata metadata,
                           const Words<16>& b) {
  if constexpr (kType == Element::kFloat16) {
    if (metadata.lane_pair == 0) NEEDLEFISH_SPARSE_MMA("m16n8k32.row.col.f32.f16.f16.f32", "f", 0);
    if (metadata.lane_pair == 1) NEEDLEFISH_SPARSE_MMA("m16n8k32.row.col.f32.f16.f16.f32", "f", 1);
  } else if constexpr (kType == Element::kBFloat16) {
    if (metadata.lane_pair == 0)
      NEEDLEFISH_SPARSE_MMA("m16n8k32.row.col.f32.bf16.bf16.f32", "f", 0);
    if (metadata.lane_pair == 1)
      NEEDLEFISH_SPARSE_MMA("m16n8k32.row.col.f32.bf16.bf16.f32", "f", 1);
  } else if constexpr (kType == Element::kInt8) {
    NEEDLEFISH_SPARSE_MMA("m16n8k64.row.col.s32.s8.s8.s32", "r", 0);
  } else if constexpr (kMultipliesFp8) {
    NEEDLEFISH_SPARSE_MMA("m16n8k64.row.col.f32.e4m3.e4m3.f32", "f", 0);
  } else {
    // A's values stay in their lanes, so each instruction has four even quads and then four odd
    // ones. Neighbouring lanes trade metadata, and halves of quads of B, to match.
    const int odd = lane_index() % 2;
    const u32 own = metadata.bits >> 4 * odd & 0x0f0f0f0f;
    const u32 other = of_neighbour(metadata.bits) >> 4 * odd & 0x0f0f0f0f;
    const u32 bits = permute_bytes(own | own >> 4, other | other >> 4, odd ? 0x2064 : 0x6420);
    const auto wide = [](u32 word, int half) {  // The raw sparse GEMMs check neither operand.
      return keeping_nans(widen_fp8<Element::kFloat16>(word, 2 * half, 2 * half + 1)).bits;
    };
    const auto traded = [&](u32 quad) {
      return permute_bytes(quad, of_neighbour(quad), odd ? 0x3276 : 0x5410);
    };
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const u32 b0 = traded(b.word[i]);
      const u32 b1 = traded(b.word[i + 1]);
      mma<Element::kFloat16>(
          d,
          {wide(a.word[i], 0), wide(a.word[i + 1], 0), wide(a.word[i], 1), wide(a.word[i + 1], 1)},
          Metadata{bits, i / 2}, {wide(b0, 0), wide(b1, 0), wide(b0, 1), wide(b1, 1)});
    }
  }
}

#undef NEEDLEFISH_MMA
#undef NEEDLEFISH_SPARSE_MMA

}  // namespace needlefish::kernels
