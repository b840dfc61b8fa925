// Hopper's main loop.
//
// One producer thread keeps a ring of stages filled: records by bulk copy, x through a tensor map.
// Each consumer warpgroup owns one strip of the tile and one slice of each stage. It decodes a few
// steps into registers while the tensor cores multiply the previous few.
//
// A block that has all of K is persistent: its producer runs on into the next tile while the
// consumers store this one. A block that shares K has one tile, and its sums meet in SplitSum.
#pragma once

#include "kernels/decoder.cuh"
#include "kernels/epilogue.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/split_sum.cuh"
#include "kernels/stage_ring.cuh"
#include "kernels/staged_output.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
class WgmmaLoop {
  static constexpr int kTokens = kTiling.tokens;
  static constexpr int kSlices = kTiling.slices;
  static constexpr int kCluster = kTiling.cluster;
  static constexpr int kChunks = kTokens / kChunkTokens;
  static constexpr int kBoxSteps = kBoxInputs / kStepInputs;
  static constexpr int kSlabBytes = codes_offset(kOperands.format, 1);
  static constexpr int kConsumerWarps = math_warps(kTiling);
  static constexpr bool kSplitsK = k_splits(kTiling) > 1;
  static constexpr bool kStagesOutput = stages_output(kTiling, kOperands);

  // Moved registers come out of what the block was launched with.
  static constexpr bool kMovesRegisters = moves_registers(kTiling, kOperands);
  static constexpr int kConsumers = kConsumerWarps / 4;
  static constexpr int kProducerRegisters = 32;
  static constexpr int kEvenShare = even_share_of_registers(kTiling);
  static constexpr int kConsumerRegisters =
      kEvenShare + (kMovesRegisters ? (kEvenShare - kProducerRegisters) / kConsumers / 8 * 8 : 0);

  // Steps to a commit group. Beside the sums there must be room for three groups' fragments, or
  // ptxas serialises the wgmmas.
  static constexpr int kSpareRegisters = kConsumerRegisters - sum_registers(kTiling, kOperands);
  static constexpr int kBatchSteps = kSpareRegisters >= 64 ? 4 : (kSpareRegisters >= 56 ? 2 : 1);

  using Weights = Decoder<kOperands, kTiling>;
  using Ring = StageRing<kOperands, kTiling>;
  using Sum = SplitSum<kOperands, kTiling>;

 public:
  NEEDLEFISH_DEVICE static void run(const LinearArguments& args, const TensorMaps& maps) {
    const int warp = warp_index();
    if (warp == kConsumerWarps) {
      if (elect_one()) prefetch_map(x_map(args, maps, tile_at(args.grid, first_tile())));
    } else if (warp == 1) {
      if (elect_one()) {
#pragma unroll
        for (int stage = 0; stage < kTiling.stages; ++stage) {
          Ring(shared_base(), stage).full().init(1);
          Ring(shared_base(), stage).empty().init(kConsumerWarps);
        }
        fence_barrier_init();
      }
    } else if (warp == 2) {
      if (elect_one()) {
        Sum::init_barrier(tile_at(args.grid, first_tile()));
        fence_barrier_init();
      }
    }
    __syncthreads();
    Sum::start();
    allow_next_kernel();

    if (warp >= kConsumerWarps) {
      if constexpr (kMovesRegisters) shrink_registers<kProducerRegisters>();
      if (warp == kConsumerWarps && elect_one()) produce(args, maps);
      __syncwarp();
      Sum::wait_for_inboxes(/*is_math_warp=*/false);
    } else {
      if constexpr (kMovesRegisters) grow_registers<kConsumerRegisters>();
      wait_for_previous_kernel();
      if constexpr (kSplitsK) {
        consume_part_of_k(args, warp);
      } else {
        consume_tiles(args, maps.y, warp);
      }
    }
  }

 private:
  NEEDLEFISH_DEVICE static int first_tile() { return blockIdx.x / kCluster; }

  NEEDLEFISH_DEVICE static int rows_of(const LinearArguments& args, const Tile& tile) {
    return min(kTokens, args.m - tile.token_tile * kTokens);
  }

  // Rows beyond M keep what the stage holds, and are never stored.
  NEEDLEFISH_DEVICE static const TensorMap& x_map(const LinearArguments& args,
                                                  const TensorMaps& maps, const Tile& tile) {
    return rows_of(args, tile) == kTokens ? maps.x : maps.last_x;
  }

  NEEDLEFISH_DEVICE static void produce(const LinearArguments& args, const TensorMaps& maps) {
    const auto [begin, end] = share_of_k(args.strip_records, Sum::rank(), kCluster);
    Ring ring(shared_base());
    wait_for_previous_kernel();
    for (int index = first_tile(); index < args.grid.tiles; index += gridDim.x) {
      const Tile tile = tile_at(args.grid, index);
      const TensorMap& map = x_map(args, maps, tile);
      const int slice_bytes =
          tile.width * Ring::kRecordBytes + 2 * rows_of(args, tile) * kSwizzledRowBytes;
      const int absent_warps = (kTiling.width - tile.width) * kSlices * kStripSlabs;
#pragma unroll 1
      for (int record = begin; record < end; record += kSlices) {
        const int slices = kSlices == 1 ? 1 : min(kSlices, end - record);
        ring.wait_until_empty();
        ring.full().arrive_expecting(slices * slice_bytes);
#pragma unroll
        for (int strip = 0; strip < kTiling.width; ++strip) {
          if (strip > 0 && strip >= tile.width) break;
          const i64 first = static_cast<i64>(tile.first_band + strip) * args.strip_records + record;
          stream_bytes(ring.record(strip, 0), args.records + first * Ring::kRecordBytes,
                       slices * Ring::kRecordBytes, ring.full());
        }
#pragma unroll
        for (int box = 0; box < 2 * kSlices; ++box) {
          if (box >= 2 && box >= 2 * slices) break;
          load_box(ring.x_box(box / 2, box % 2), map, tile.token_tile * kTokens,
                   record * kRecordInputs + box * kBoxInputs, ring.full());
        }
        if (absent_warps > 0) ring.empty().arrive(absent_warps);
        ring.advance();
      }
      if constexpr (kSplitsK) break;
    }
  }

  NEEDLEFISH_DEVICE static void consume_tiles(const LinearArguments& args, const TensorMap& y_map,
                                              int warp) {
    const int strip = warp / kStripSlabs;
    const int slab = warp % kStripSlabs;
    const StagedOutput<kOperands, kTiling> staged(strip, slab);
    Ring ring(uniform(shared_base()));
    for (int index = first_tile(); index < args.grid.tiles; index += gridDim.x) {
      const Tile tile = tile_at(args.grid, index);
      if (strip >= tile.width) break;  // Later tiles are no wider.
      const int token = tile.token_tile * kTokens;
      const int channel = (tile.first_band + strip) * kStripChannels;
      ChannelTerms<kOperands, kTiling> terms;
      terms.load(args, channel + slab * kSlabChannels + lane_channel(lane_index()), true);

      Chunk sums[kChunks] = {};
      multiply(sums, ring, args.strip_records, strip, /*slice=*/0, slab);
      terms.apply(sums);

      if constexpr (kStagesOutput) {
        staged.store(y_map, sums, token, channel);
      } else {
        store_chunks<kOperands, kTiling>(args, sums, token, args.m, channel + slab * kSlabChannels);
      }
    }
    if constexpr (kStagesOutput) staged.finish();
  }

  NEEDLEFISH_DEVICE static void consume_part_of_k(const LinearArguments& args, int warp) {
    const int strip = warp / kStripSlabs / kSlices;
    const int slice = warp / kStripSlabs % kSlices;
    const int slab = warp % kStripSlabs;
    const Tile tile = tile_at(args.grid, first_tile());
    if (strip < tile.width) {
      const auto [begin, end] = share_of_k(args.strip_records, Sum::rank(), kCluster);
      const int channel = (tile.first_band + strip) * kStripChannels + slab * kSlabChannels;
      ChannelTerms<kOperands, kTiling> terms;
      terms.load(args, channel + lane_channel(lane_index()), Sum::rank() == 0 && slice == 0);

      Chunk sums[kChunks] = {};
      Ring ring(uniform(shared_base()));
      multiply(sums, ring, ceil_div(end - begin - slice, kSlices), strip, slice, slab);
      terms.apply(sums);

      Sum::wait_for_inboxes();
      Sum::send(sums, strip * kStripSlabs + slab, slice);
    } else {
      Sum::wait_for_inboxes();
    }
    Sum::add_and_store(args, tile, warp);
  }

  // Takes `stages` stages from the ring, and gives each back when its last wgmma has ended.
  NEEDLEFISH_DEVICE static void multiply(Chunk (&sums)[kChunks], Ring& ring, int stages, int strip,
                                         int slice, int slab) {
    const int lane = lane_index();
    Barrier previous{};
    pin(sums);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      const SharedBytes record{ring.record(strip, slice)};
      const RecordPlace place{
          .codes = record + slab * kSlabBytes + lane * kLoadBytes,
          .record = record,
          .channel = static_cast<u32>(slab * kSlabChannels + lane_channel(lane))};
      const MatrixDescriptor x = MatrixDescriptor::at(ring.x_box(slice, 0));
      ring.wait_until_full();
      Weights weights;
      if constexpr (Weights::kScalesSums) {
        Chunk slot[kChunks];
        start_record(slot, weights, place, x, [] {});
        wgmma_wait<0>();
        pin(slot);
        if (lane == 0) ring.empty().arrive();
#pragma unroll
        for (int i = 0; i < kChunks; ++i) weights.add_scaled(sums[i], slot[i]);
      } else {
        start_record(sums, weights, place, x, [&] {
          if (stage > 0 && lane == 0) previous.arrive();
        });
        previous = ring.empty();
      }
      ring.advance();
    }
    if constexpr (!Weights::kScalesSums) {
      wgmma_wait<0>();
      pin(sums);
      if (!kSplitsK && lane == 0) previous.arrive();  // Only a next tile needs the last stage.
    }
  }

  // Returns with the record's last batch in flight. Calls `previous_done` as soon as all that came
  // before the record has ended.
  template <class Callback>
  NEEDLEFISH_DEVICE static void start_record(Chunk (&sums)[kChunks], Weights& weights,
                                             const RecordPlace& place, MatrixDescriptor x,
                                             Callback previous_done) {
#pragma unroll
    for (int first = 0; first < kRecordSteps; first += kBatchSteps) {
      Fragment a[kBatchSteps];
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) {
        weights.load(place, first + i);
        a[i] = weights.decode(first + i);
        pin(a[i]);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0, step = first; i < kBatchSteps; ++i, ++step) {
        const MatrixDescriptor b =
            x + (step / kBoxSteps * Ring::kBoxBytes + step % kBoxSteps * kStepInputs * 2);
        if (Weights::kScalesSums && step == 0) {
          wgmma<kOperands.x, /*kAccumulates=*/false>(sums, a[i], b);
        } else {
          wgmma<kOperands.x, /*kAccumulates=*/true>(sums, a[i], b);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();  // The batch before this one is done, and its fragments are free.
      if (first == 0) previous_done();
    }
  }
};

}  // namespace needlefish::kernels
