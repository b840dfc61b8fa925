// This kernel finishes split-K on GPUs without clusters. It adds the blocks' partial results from
// scratch memory in a fixed order, and stores y.
#pragma once

#include "kernels/epilogue/parameters.cuh"
#include "kernels/epilogue/store.cuh"
#include "kernels/ptx/sync.cuh"

namespace needlefish::kernels {

// Each thread takes two channels of one token.
template <Operands kOperands, Scaling kScaling>
NEEDLEFISH_DEVICE void add_parts(const LinearArguments& args) {
  const u32 row_pairs = ceil_div(args.n, 2);
  const u32 pairs = args.m * row_pairs;
  const u32 index = blockIdx.x * kHelperThreads + threadIdx.x;
  const u32 token = index / row_pairs;
  const u32 channel = index % row_pairs * 2;
  allow_next_kernel();
  wait_for_previous_kernel();
  if (index >= pairs) return;

  ChannelParameters<kOperands, kScaling> parameters;
  parameters.load(args, channel);
  constexpr bool kHasZeroPoints = kOperands.token_parameters == TokenParameters::kScaleAndZeroPoint;
  constexpr bool kHasScales =
      kHasZeroPoints || kOperands.token_parameters == TokenParameters::kScale;
  const float scale = kHasScales ? args.x_scales[token] : 1;
  const int zero_point = kHasZeroPoints ? args.x_zero_points[token] : 0;

  const u32 residual = Residual<kOperands>(args, token, channel).of_row(0);

  using Accumulator = ChannelPair<decltype(AccumulatorChunk<kOperands, kScaling>::x)>;
  Accumulator total{};
#pragma unroll
  for (int part = 0; part < kMostParts; ++part) {
    if (part >= args.parts) continue;
    const Accumulator next =
        static_cast<const Accumulator*>(args.partial_results)[part * pairs + index];
    total = {total.even + next.even, total.odd + next.odd};
  }
  parameters.arrive();
  store_pair<kOperands>(
      output_at<kOperands>(args, token, channel),
      finished_pair<kOperands>(parameters.apply(total.even, 0, scale, zero_point),
                               parameters.apply(total.odd, 1, scale, zero_point), residual),
      /*is_inside=*/true, /*has_odd=*/channel + 1 < args.n);
}

}  // namespace needlefish::kernels
