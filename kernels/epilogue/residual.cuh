// The residual has y's shape and alignment, and is added to it after the activation.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "layout/arguments.h"

namespace needlefish::kernels {

// A Residual reads the values for a lane's two adjacent channels, in the rows from `token` on.
template <Operands kOperands>
class Residual {
 public:
  NEEDLEFISH_DEVICE Residual(const LinearArguments& args, int token, int channel)
      : pitch_(output_column(kOperands, args.n)),
        first_(args.residual + i64{token} * pitch_ + output_column(kOperands, channel)),
        rows_(channel < args.n ? args.m - token : 0),
        has_odd_(channel + 1 < args.n) {}

  // The result has two values or, if they are gated, one. It is zero outside y.
  NEEDLEFISH_DEVICE u32 of_row(int row) const {
    const u16* const place = first_ + u64{pitch_} * row;
    if constexpr (!kOperands.adds_residual) {
      return 0;
    } else if constexpr (is_gated(kOperands)) {
      return load_constant_if(row < rows_, place);
    } else if constexpr (kOperands.y_alignment >= 4) {
      return load_constant_if(row < rows_, reinterpret_cast<const u32*>(place));
    } else {
      return load_constant_if(row < rows_, place) |
             load_constant_if(row < rows_ && has_odd_, place + 1) << 16;
    }
  }

 private:
  u32 pitch_;
  const u16* first_;
  int rows_;
  bool has_odd_;
};

// A short kernel would otherwise end by waiting for its residual. kThreads threads share a tile of
// kTokens by kChannels, which starts at that token and channel.
template <Operands kOperands, int kTokens, int kChannels, int kThreads>
NEEDLEFISH_DEVICE void prefetch_residual(const LinearArguments& args, int token, int channel) {
  if constexpr (kOperands.adds_residual) {
    constexpr int kSlabs = kChannels / kSlabChannels;  // A slab's values fill at most one sector.
#pragma unroll 1
    for (int i = threadIdx.x; i < min(kTokens, args.m - token) * kSlabs; i += kThreads) {
      const int own = channel + i % kSlabs * kSlabChannels;
      const i64 row = i64{token + i / kSlabs} * output_column(kOperands, args.n);
      if (own < args.n) prefetch_line(args.residual + row + output_column(kOperands, own));
    }
  }
}

}  // namespace needlefish::kernels
