// What lanes do to a foreign record's parts that they need not do to a native one's.
#pragma once

#include "kernels/ptx/mma.cuh"
#include "layout/foreign.h"

namespace needlefish::kernels {

// Sparse instructions need two positions in order. A pattern of zero, which CUTLASS gives an empty
// quad and a box has beyond K, becomes quad_pattern(0, 1).
NEEDLEFISH_DEVICE u32 with_valid_patterns(u32 bits) { return bits | (~(bits >> 1) & 0x44444444); }

// After the main loop, gives each lane the adjacent channels that every epilogue expects.
template <RecordFormat kFormat, class T, int kChunks>
NEEDLEFISH_DEVICE void trade_channels(ChunkOf<T> (&sums)[kChunks]) {
  if constexpr (is_foreign(kFormat) && !transposes_output(kFormat)) {
    const bool trades_first = trades_first_channel(kFormat, lane_index());
    const auto trade = [&](T& first, T& second) {
      const T other =
          __shfl_xor_sync(~0u, trades_first ? first : second, 2 * lane_channel_gap(kFormat));
      first = trades_first ? other : first;
      second = trades_first ? second : other;
    };
#pragma unroll
    for (ChunkOf<T>& chunk : sums) {
      trade(chunk.x, chunk.z);
      trade(chunk.y, chunk.w);
    }
  }
}

}  // namespace needlefish::kernels
