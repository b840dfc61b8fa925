// Hopper's main loop.
//
// A producer thread keeps a ring of stages filled, and warpgroups of one of two kinds consume them.
// A block that has all of K is persistent: its producer runs on into the next tile while the
// consumers store this one. A block that shares K has one tile, and its sums meet in SplitSum.
#pragma once

#include "kernels/stage_producer.cuh"
#include "kernels/strip_consumer.cuh"
#include "kernels/token_consumer.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class WgmmaLoop {
  static constexpr int kConsumerWarps = math_warps(kTiling);
  static constexpr bool kMovesRegisters = moves_registers(kTiling, kOperands);
  static_assert(kTiling.sharers == 1 || is_persistent(kTiling));

  using Ring = StageRing<kOperands, kTiling>;
  using Producer = StageProducer<kOperands, kTiling>;
  using Consumer =
      Choose<kTiling.swaps, TokenConsumer<kOperands, kTiling>, StripConsumer<kOperands, kTiling>>;
  using Split = SplitSum<kOperands, kTiling>;

 public:
  NEEDLEFISH_DEVICE static void run(const LinearArguments& args, const MapsOf<kOperands>& maps) {
    const int warp = warp_index();
    if (warp == kConsumerWarps) {
      if (elect_one()) Producer::prefetch(args, maps);
    } else if (warp == 1) {
      if (elect_one()) {
#pragma unroll
        for (int stage = 0; stage < kTiling.stages; ++stage) {
          Ring(shared_base(), stage).full().init(1);
          Ring(shared_base(), stage).empty().init(kConsumerWarps * kTiling.sharers);
        }
        fence_barrier_init();
      }
    } else if (warp == 2) {
      if (elect_one()) {
        Split::init_barrier(tile_at(args.grid, BlockWork<kTiling>::first_tile()));
        fence_barrier_init();
      }
    }
    __syncthreads();
    if constexpr (kTiling.sharers > 1) {
      cluster_arrive();
      cluster_wait();
    }
    Split::start();
    allow_next_kernel();

    if (warp >= kConsumerWarps) {
      if constexpr (kMovesRegisters) shrink_registers<producer_registers(kTiling, kOperands)>();
      if (warp == kConsumerWarps) Producer::run(args, maps);
      __syncwarp();
      Split::wait_for_inboxes(/*is_math_warp=*/false);
    } else {
      if constexpr (kMovesRegisters) grow_registers<consumer_registers(kTiling, kOperands)>();
      wait_for_previous_kernel();
      Consumer::run(args, maps.y, warp);
    }
  }
};

}  // namespace needlefish::kernels
