// A table in shared memory that turns a byte of two 4-bit codes into a pair of x's type.
//
// It takes two instructions for a pair, where looking the codes up in registers takes over five.
// Each lane has a copy of the table in a bank of its own, so no lookup meets a bank conflict.
#pragma once

#include "kernels/decode/codecs.cuh"
#include "kernels/ptx/memory.cuh"
#include "layout/shared_plan.h"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class PairTable {
  static constexpr int kOffset = plan_shared(kTiling, kOperands).pair_table;
  static constexpr int kThreads = math_warps(kTiling) * kLanes;
  static constexpr u32 kEntryBytes = kPairTableBytes / 256;
  static constexpr int kEntryThreads = kEntryBytes / 16;
  static constexpr int kNamedBarrier = 1;  // Its other uses all come later.

  using Codes = Codec<kOperands.format.code, kOperands.x, kOperands.format.table>;

 public:
  // All the math warps call this, before any of them looks up a pair. A thread decodes a word of
  // four consecutive bytes, and stores four lanes' copies of each.
  NEEDLEFISH_DEVICE static void fill() {
#pragma unroll 1
    for (u32 part = threadIdx.x; part < 256 / 4 * kEntryThreads; part += kThreads) {
      const u32 first = part / kEntryThreads * 4;
      const u32 bytes = first * 0x01010101 + 0x03020100;
      const SharedAddress place =
          shared_base() + kOffset + first * kEntryBytes + part % kEntryThreads * 16;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 pair = Codes::pair(&bytes, i).bits;
        store_shared(place + i * kEntryBytes, Words<16>{pair, pair, pair, pair});
      }
    }
    sync_named(kNamedBarrier, kThreads);
  }

  // This stands in for Codec::pair(). One dot product picks out the byte and makes its address.
  NEEDLEFISH_DEVICE static Pair<kOperands.x> pair(const u32* words, int i) {
    const SharedAddress lane_copy = shared_base() + kOffset + 4 * lane_index();
    return {load_shared<u32>(__dp4a(words[0], kEntryBytes << 8 * i, lane_copy))};
  }
};

}  // namespace needlefish::kernels
