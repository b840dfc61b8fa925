// The warpgroup-wide, asynchronous matrix instruction, with B in shared memory and A there too, or
// in registers.
#pragma once

#include "kernels/ptx/mma.cuh"
#include "layout/record.h"

namespace needlefish::kernels {

// A K-major operand in shared memory. Addresses and strides are in units of 16 bytes.
struct MatrixDescriptor {
  u32 low;   // The address, and from bit 16 the stride between runs of 16 bytes in a row.
  u32 high;  // The stride between groups of 8 rows, and from bit 30 the swizzle.

  // Swizzled rows of 64 or 128 bytes, in a box that is aligned to 8 of them.
  NEEDLEFISH_DEVICE static MatrixDescriptor of_box(SharedAddress address, u32 row_bytes) {
    return {(address & 0x3ffff) / 16, 8 * row_bytes / 16 | 128 / row_bytes << 30};
  }

  NEEDLEFISH_DEVICE static MatrixDescriptor of_direct_codes(SharedAddress address,
                                                            RecordFormat format) {
    return {(address & 0x3ffff) / 16 | direct_offset(format, 0, 16) / 16 << 16,
            static_cast<u32>(direct_offset(format, 1, 0) / 16)};
  }

  NEEDLEFISH_DEVICE MatrixDescriptor operator+(int bytes) const { return {low + bytes / 16, high}; }

  NEEDLEFISH_DEVICE u64 bits() const { return u64{high} << 32 | low; }
};

// Orders writes to registers before the wgmmas that read them.
NEEDLEFISH_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

NEEDLEFISH_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
NEEDLEFISH_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// A sparse wgmma reads its metadata late, but ptxas 13.0 frees the metadata's register as soon as
// the wgmma is issued. A store that never happens keeps the register taken until here. `aligned` is
// any address that the compiler cannot know to be even.
NEEDLEFISH_DEVICE void hold_until_here(Words<8> metadata, SharedAddress aligned) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %0, 1; @p st.shared.v2.u32 [%0], {%1, %2}; }" ::"r"(aligned),
      "r"(metadata.word[0]), "r"(metadata.word[1])
      : "memory");
}

// The compiler does not know that wgmma is asynchronous. Pinning its operands stops it from moving
// the arithmetic on them across a fence or a wait.
NEEDLEFISH_DEVICE void pin(Fragment& a) {
  asm volatile("" : "+r"(a.word[0]), "+r"(a.word[1]), "+r"(a.word[2]), "+r"(a.word[3])::"memory");
}

// Inline assembly cannot take an array, so the operands of each size extend those of the last.
// clang-format off
#define NEEDLEFISH_CHUNK(k, i) "+" k(d[i].x), "+" k(d[i].y), "+" k(d[i].z), "+" k(d[i].w)

#define NEEDLEFISH_TEXT_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NEEDLEFISH_TEXT_24 NEEDLEFISH_TEXT_16 ",%8,%9,%10,%11"
#define NEEDLEFISH_TEXT_32 NEEDLEFISH_TEXT_24 ",%12,%13,%14,%15"
#define NEEDLEFISH_TEXT_48 NEEDLEFISH_TEXT_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NEEDLEFISH_TEXT_64 NEEDLEFISH_TEXT_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NEEDLEFISH_TEXT_80 NEEDLEFISH_TEXT_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NEEDLEFISH_TEXT_96 NEEDLEFISH_TEXT_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NEEDLEFISH_TEXT_112 NEEDLEFISH_TEXT_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NEEDLEFISH_TEXT_128 NEEDLEFISH_TEXT_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NEEDLEFISH_TEXT_160 NEEDLEFISH_TEXT_128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define NEEDLEFISH_TEXT_192 NEEDLEFISH_TEXT_160 \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NEEDLEFISH_TEXT_256 NEEDLEFISH_TEXT_192 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define NEEDLEFISH_SUMS_16(k) NEEDLEFISH_CHUNK(k, 0), NEEDLEFISH_CHUNK(k, 1)
#define NEEDLEFISH_SUMS_24(k) NEEDLEFISH_SUMS_16(k), NEEDLEFISH_CHUNK(k, 2)
#define NEEDLEFISH_SUMS_32(k) NEEDLEFISH_SUMS_24(k), NEEDLEFISH_CHUNK(k, 3)
#define NEEDLEFISH_SUMS_48(k) NEEDLEFISH_SUMS_32(k), NEEDLEFISH_CHUNK(k, 4), NEEDLEFISH_CHUNK(k, 5)
#define NEEDLEFISH_SUMS_64(k) NEEDLEFISH_SUMS_48(k), NEEDLEFISH_CHUNK(k, 6), NEEDLEFISH_CHUNK(k, 7)
#define NEEDLEFISH_SUMS_80(k) NEEDLEFISH_SUMS_64(k), NEEDLEFISH_CHUNK(k, 8), NEEDLEFISH_CHUNK(k, 9)
#define NEEDLEFISH_SUMS_96(k) NEEDLEFISH_SUMS_80(k), \
  NEEDLEFISH_CHUNK(k, 10), NEEDLEFISH_CHUNK(k, 11)
#define NEEDLEFISH_SUMS_112(k) NEEDLEFISH_SUMS_96(k), \
  NEEDLEFISH_CHUNK(k, 12), NEEDLEFISH_CHUNK(k, 13)
#define NEEDLEFISH_SUMS_128(k) NEEDLEFISH_SUMS_112(k), \
  NEEDLEFISH_CHUNK(k, 14), NEEDLEFISH_CHUNK(k, 15)
#define NEEDLEFISH_SUMS_160(k) NEEDLEFISH_SUMS_128(k), \
  NEEDLEFISH_CHUNK(k, 16), NEEDLEFISH_CHUNK(k, 17), NEEDLEFISH_CHUNK(k, 18), NEEDLEFISH_CHUNK(k, 19)
#define NEEDLEFISH_SUMS_192(k) NEEDLEFISH_SUMS_160(k), \
  NEEDLEFISH_CHUNK(k, 20), NEEDLEFISH_CHUNK(k, 21), NEEDLEFISH_CHUNK(k, 22), NEEDLEFISH_CHUNK(k, 23)
#define NEEDLEFISH_SUMS_256(k) NEEDLEFISH_SUMS_192(k), \
  NEEDLEFISH_CHUNK(k, 24), NEEDLEFISH_CHUNK(k, 25), NEEDLEFISH_CHUNK(k, 26), \
  NEEDLEFISH_CHUNK(k, 27), NEEDLEFISH_CHUNK(k, 28), NEEDLEFISH_CHUNK(k, 29), \
  NEEDLEFISH_CHUNK(k, 30), NEEDLEFISH_CHUNK(k, 31)

#define NEEDLEFISH_ISSUE(n, sparse, form, kind, operands, flag, a_operands)                      \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " flag ", 0;\n"                                   \
               "wgmma.mma_async" sparse ".sync.aligned.m64n" #n form                             \
               " {" NEEDLEFISH_TEXT_##n "}, " operands "; }"                                     \
               : NEEDLEFISH_SUMS_##n(kind)                                                       \
               : "l"(b.bits()), "r"(u32{accumulates}), "r"(metadata), "n"(kLanePair), a_operands())

#define NEEDLEFISH_IN_SHARED() "l"(a.bits())
#define NEEDLEFISH_IN_REGISTERS() "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3])

#define NEEDLEFISH_OF_TYPE(n, sparse, k16, k8, operands, flag, a)                                \
  if constexpr (kType == Element::kInt8)                                                         \
    NEEDLEFISH_ISSUE(n, sparse, k8 ".s32.s8.s8", "r", operands ", p", flag, a);                  \
  else if constexpr (kType == Element::kFloat8E4M3)                                              \
    NEEDLEFISH_ISSUE(n, sparse, k8 ".f32.e4m3.e4m3", "f", operands ", p, 1, 1", flag, a);        \
  else if constexpr (kType == Element::kFloat16)                                                 \
    NEEDLEFISH_ISSUE(n, sparse, k16 ".f32.f16.f16", "f", operands ", p, 1, 1, 0", flag, a);      \
  else                                                                                           \
    NEEDLEFISH_ISSUE(n, sparse, k16 ".f32.bf16.bf16", "f", operands ", p, 1, 1, 0", flag, a)

#define NEEDLEFISH_OF_DENSITY(n, a_and_b, metadata_text, flag, a)                                \
  if constexpr (kIsSparse) {                                                                     \
    NEEDLEFISH_OF_TYPE(n, ".sp", "k32", "k64", a_and_b metadata_text, flag, a);                  \
  } else {                                                                                       \
    NEEDLEFISH_OF_TYPE(n, "", "k16", "k32", a_and_b, flag, a);                                   \
  }

// The numbers are those of the operands that follow the accumulators.
#define NEEDLEFISH_WGMMA(n, b, flag, bits, pair, a0, a1, a2, a3)                                 \
  if constexpr (kChunks * 8 == n && sizeof(A) == sizeof(MatrixDescriptor)) {                     \
    NEEDLEFISH_OF_DENSITY(n, "%" #a0 ", %" #b, ", %" #bits ", %" #pair, "%" #flag,               \
                          NEEDLEFISH_IN_SHARED)                                                  \
  } else if constexpr (kChunks * 8 == n) {                                                       \
    NEEDLEFISH_OF_DENSITY(n, "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b,                      \
                          ", %" #bits ", %" #pair, "%" #flag, NEEDLEFISH_IN_REGISTERS)           \
  } else

template <Element kType, bool kIsSparse, int kLanePair, class A, int kChunks>
NEEDLEFISH_DEVICE void issue_wgmma(ChunkOf<Product<kType>> (&d)[kChunks], const A& a, u32 metadata,
                                   MatrixDescriptor b, bool accumulates) {
  NEEDLEFISH_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
  NEEDLEFISH_WGMMA(24, 12, 13, 14, 15, 16, 17, 18, 19)
  NEEDLEFISH_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
  NEEDLEFISH_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
  NEEDLEFISH_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
  NEEDLEFISH_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
  NEEDLEFISH_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
  NEEDLEFISH_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
  NEEDLEFISH_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
  NEEDLEFISH_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
  NEEDLEFISH_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
  NEEDLEFISH_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)
  static_assert(kChunks < 0, "no wgmma is written out for this number of tokens");
}
// clang-format on

// d = a b, or d += a b, for 64 rows, 8 * kChunks columns and one step. `a` is a Fragment or, for
// 8-bit types, a MatrixDescriptor.
template <Element kType, class A, int kChunks>
NEEDLEFISH_DEVICE void wgmma(ChunkOf<Product<kType>> (&d)[kChunks], const A& a, Dense,
                             MatrixDescriptor b, bool accumulates) {
  issue_wgmma<kType, false, 0>(d, a, 0, b, accumulates);
}

// wgmma_wait<0>() and hold_until_here() must follow the batch.
template <Element kType, class A, int kChunks>
NEEDLEFISH_DEVICE void wgmma(ChunkOf<Product<kType>> (&d)[kChunks], const A& a, Metadata metadata,
                             MatrixDescriptor b, bool accumulates) {
  if constexpr (bytes_of(kType) == 2) {
    if (metadata.lane_pair == 1)
      return issue_wgmma<kType, true, 1>(d, a, metadata.bits, b, accumulates);
  }
  issue_wgmma<kType, true, 0>(d, a, metadata.bits, b, accumulates);
}

}  // namespace needlefish::kernels
