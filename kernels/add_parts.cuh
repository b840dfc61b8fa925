// Finishes a call whose K was split between blocks without a cluster: adds their parts from scratch
// memory in a fixed order, and stores y.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/ptx/sync.cuh"

namespace needlefish::kernels {

// Each thread takes two channels of one token.
template <Operands kOperands>
NEEDLEFISH_DEVICE void add_parts(const LinearArguments& args) {
  const u32 row_pairs = ceil_div(args.n, 2);
  const u32 pairs = args.m * row_pairs;
  const u32 index = blockIdx.x * kHelperThreads + threadIdx.x;
  const u32 token = index / row_pairs;
  const u32 channel = index % row_pairs * 2;
  allow_next_kernel();
  wait_for_previous_kernel();
  if (index >= pairs) return;

  float2 total{};
#pragma unroll
  for (int part = 0; part < kMostParts; ++part) {
    if (part >= args.parts) continue;
    const float2 next = reinterpret_cast<const float2*>(args.part_sums)[part * pairs + index];
    total = {total.x + next.x, total.y + next.y};
  }
  store_pair<kOperands>(args.y + token * args.n + channel,
                        finished_pair<kOperands>(total.x, total.y),
                        /*has_odd=*/channel + 1 < args.n);
}

}  // namespace needlefish::kernels
