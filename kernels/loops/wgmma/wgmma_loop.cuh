// Hopper's main loop.
//
// A producer warp keeps a ring of stages filled, and warpgroups of one of two kinds consume them.
// A block that has all of K is persistent: its producer runs on into the next tile while the
// consumers store this one. With split-K, a block has one tile, which ends in SplitKReduction.
// A block that shares a strip with its neighbour also has only one tile.
#pragma once

#include "kernels/loops/wgmma/stage_producer.cuh"
#include "kernels/loops/wgmma/strip_consumer.cuh"
#include "kernels/loops/wgmma/token_consumer.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class WgmmaLoop {
  static constexpr int kConsumerWarps = math_warps(kTiling);
  static constexpr bool kMovesRegisters = moves_registers(kTiling, kOperands);
  static_assert(kTiling.multicast == 1 || is_persistent(kTiling));

  using Ring = StageRing<kOperands, kTiling>;
  using Producer = StageProducer<kOperands, kTiling>;
  using Consumer =
      Choose<kTiling.swaps, TokenConsumer<kOperands, kTiling>, StripConsumer<kOperands, kTiling>>;
  using Reduction = SplitKReduction<kOperands, kTiling>;
  using Pairs = PairTable<kOperands, kTiling>;

 public:
  NEEDLEFISH_DEVICE static void run(const LinearArguments& args,
                                    const typename Source<kOperands>::Maps& maps) {
    const int warp = warp_index();
    if (warp >= kConsumerWarps) {
      const auto first_tile = Producer::look_ahead(args, maps, warp == kConsumerWarps);
      meet();
      if constexpr (kMovesRegisters) shrink_registers<producer_registers(kTiling, kOperands)>();
      if (warp == kConsumerWarps) Producer::run(args, maps, first_tile);
      __syncwarp();
      Reduction::wait_for_buffers(/*is_math_warp=*/false);
    } else {
      init_barriers(warp);
      meet();
      if constexpr (kMovesRegisters) grow_registers<consumer_registers(kTiling, kOperands)>();
      if constexpr (has_pair_table(kTiling, kOperands.format)) Pairs::fill();
      wait_for_previous_kernel();
      Consumer::run(args, maps.y, warp);
    }
  }

 private:
  // The first copy waits for the barriers, so three warps share their set-up.
  NEEDLEFISH_DEVICE static void init_barriers(int warp) {
    const auto init_in_warp = [&](int chosen, auto init) {
      if (warp == chosen && elect_one()) {
        init();
        fence_barrier_init();
      }
    };
    init_in_warp(0, [] { Ring::init_full(shared_base()); });
    init_in_warp(1, [] { Ring::init_empty(shared_base(), kConsumerWarps); });
    init_in_warp(2, [] {
      Reduction::init_barrier();
      if constexpr (kTiling.shares_strip) SharedStrip<kOperands, kTiling>::init_barrier();
    });
  }

  // After this, all the barriers that a warp will use are ready.
  NEEDLEFISH_DEVICE static void meet() {
    sync_block_from_any_path();
    __syncwarp();
    if constexpr (kTiling.multicast > 1 || kTiling.shares_strip) cluster_arrive();
    if constexpr (kTiling.multicast > 1) cluster_wait();
    Reduction::start();
    allow_next_kernel();
  }
};

}  // namespace needlefish::kernels
