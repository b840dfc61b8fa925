// The warpgroup-wide, asynchronous matrix instruction, with A in registers and B in shared memory.
#pragma once

#include "kernels/ptx/mma.cuh"

namespace needlefish::kernels {

// Describes rows of 128 bytes, swizzled, K-major, in a box that is aligned to 1024 bytes.
struct MatrixDescriptor {
  u32 low;  // Bits 0 to 13: the address, in units of 16 bytes.

  NEEDLEFISH_DEVICE static MatrixDescriptor at(SharedAddress address) {
    return {(address & 0x3ffff) / 16};
  }

  NEEDLEFISH_DEVICE MatrixDescriptor operator+(int bytes) const { return {low + bytes / 16}; }

  NEEDLEFISH_DEVICE u64 bits() const {
    constexpr u64 kEightRows = u64{1024 / 16} << 32;
    constexpr u64 kSwizzle128 = u64{1} << 62;
    return kSwizzle128 | kEightRows | low;
  }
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

// The compiler does not know that wgmma is asynchronous. These stop it from moving the arithmetic
// on an operand across a fence or a wait.
NEEDLEFISH_DEVICE void pin(Fragment& a) {
  asm volatile("" : "+r"(a.word[0]), "+r"(a.word[1]), "+r"(a.word[2]), "+r"(a.word[3])::"memory");
}

template <int kChunks>
NEEDLEFISH_DEVICE void pin(Chunk (&sums)[kChunks]) {
#pragma unroll
  for (Chunk& d : sums) asm volatile("" : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)::"memory");
}

// Inline assembly cannot take an array, so the operands of each size extend those of the last.
// clang-format off
#define NEEDLEFISH_CHUNK(i) "+f"(d[i].x), "+f"(d[i].y), "+f"(d[i].z), "+f"(d[i].w)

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

#define NEEDLEFISH_SUMS_16 NEEDLEFISH_CHUNK(0), NEEDLEFISH_CHUNK(1)
#define NEEDLEFISH_SUMS_24 NEEDLEFISH_SUMS_16, NEEDLEFISH_CHUNK(2)
#define NEEDLEFISH_SUMS_32 NEEDLEFISH_SUMS_24, NEEDLEFISH_CHUNK(3)
#define NEEDLEFISH_SUMS_48 NEEDLEFISH_SUMS_32, NEEDLEFISH_CHUNK(4), NEEDLEFISH_CHUNK(5)
#define NEEDLEFISH_SUMS_64 NEEDLEFISH_SUMS_48, NEEDLEFISH_CHUNK(6), NEEDLEFISH_CHUNK(7)
#define NEEDLEFISH_SUMS_80 NEEDLEFISH_SUMS_64, NEEDLEFISH_CHUNK(8), NEEDLEFISH_CHUNK(9)
#define NEEDLEFISH_SUMS_96 NEEDLEFISH_SUMS_80, NEEDLEFISH_CHUNK(10), NEEDLEFISH_CHUNK(11)
#define NEEDLEFISH_SUMS_112 NEEDLEFISH_SUMS_96, NEEDLEFISH_CHUNK(12), NEEDLEFISH_CHUNK(13)
#define NEEDLEFISH_SUMS_128 NEEDLEFISH_SUMS_112, NEEDLEFISH_CHUNK(14), NEEDLEFISH_CHUNK(15)
#define NEEDLEFISH_SUMS_160 NEEDLEFISH_SUMS_128, \
  NEEDLEFISH_CHUNK(16), NEEDLEFISH_CHUNK(17), NEEDLEFISH_CHUNK(18), NEEDLEFISH_CHUNK(19)
#define NEEDLEFISH_SUMS_192 NEEDLEFISH_SUMS_160, \
  NEEDLEFISH_CHUNK(20), NEEDLEFISH_CHUNK(21), NEEDLEFISH_CHUNK(22), NEEDLEFISH_CHUNK(23)

#define NEEDLEFISH_WGMMA_OF(type, n, operands)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                 \
               " {" NEEDLEFISH_TEXT_##n "}, " operands ", 1, 1, 0;"                             \
               : NEEDLEFISH_SUMS_##n                                                           \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]),               \
                 "l"(b.bits()), "n"(kAccumulates ? 1 : 0))

#define NEEDLEFISH_WGMMA(n, operands)                                                          \
  if constexpr (kChunks * 8 == n) {                                                            \
    if constexpr (kType == Element::kFloat16) NEEDLEFISH_WGMMA_OF("f16", n, operands);          \
    else NEEDLEFISH_WGMMA_OF("bf16", n, operands);                                              \
  } else

// d = a b, or d += a b, for 64 rows, 8 * kChunks columns and 16 inputs.
template <Element kType, bool kAccumulates, int kChunks>
NEEDLEFISH_DEVICE void wgmma(Chunk (&d)[kChunks], const Fragment& a, MatrixDescriptor b) {
  NEEDLEFISH_WGMMA(16, "{%8,%9,%10,%11}, %12, %13")
  NEEDLEFISH_WGMMA(24, "{%12,%13,%14,%15}, %16, %17")
  NEEDLEFISH_WGMMA(32, "{%16,%17,%18,%19}, %20, %21")
  NEEDLEFISH_WGMMA(48, "{%24,%25,%26,%27}, %28, %29")
  NEEDLEFISH_WGMMA(64, "{%32,%33,%34,%35}, %36, %37")
  NEEDLEFISH_WGMMA(80, "{%40,%41,%42,%43}, %44, %45")
  NEEDLEFISH_WGMMA(96, "{%48,%49,%50,%51}, %52, %53")
  NEEDLEFISH_WGMMA(112, "{%56,%57,%58,%59}, %60, %61")
  NEEDLEFISH_WGMMA(128, "{%64,%65,%66,%67}, %68, %69")
  NEEDLEFISH_WGMMA(160, "{%80,%81,%82,%83}, %84, %85")
  NEEDLEFISH_WGMMA(192, "{%96,%97,%98,%99}, %100, %101")
  static_assert(kChunks < 0, "no wgmma is written out for this number of tokens");
}
// clang-format on

}  // namespace needlefish::kernels
