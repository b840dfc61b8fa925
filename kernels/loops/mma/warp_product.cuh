// A warp multiplies one record by rows of x, with mma.sync.
#pragma once

#include "kernels/ptx/mma.cuh"
#include "kernels/sources/source.cuh"
#include "layout/shared_plan.h"

namespace needlefish::kernels {

// A warp accumulates kSlabs slabs of one strip by kChunks chunks of tokens.
template <Operands kOperands, Tiling kTiling, int kSlabs, int kChunks>
class WarpProduct {
  static constexpr RecordFormat kFormat = kOperands.format;
  static constexpr Scaling kScaling = scaling_of(kTiling, kOperands);
  static constexpr int kSteps = record_steps(kFormat);
  static constexpr int kRowBytes = padded_row_bytes(kOperands);

  using Accumulator = AccumulatorChunk<kOperands, kScaling>;

  // These views locate a lane's operands in the record.
  struct Views {
    RecordView<kOperands> weights;
    SharedAddress x_row;
    SharedAddress x_scales;
  };

 public:
  // `channel` is the first channel of the warp's first slab.
  NEEDLEFISH_DEVICE void start(const LinearArguments& args, int channel, int expert = 0) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      weights_[slab].start(args, channel + slab * kSlabChannels + lane_channel(lane_index()),
                           expert);
    }
    if constexpr (kScaling == Scaling::kByStrip) folds_ = weights_[0].folds();
  }

  // `view` is of the first slab. `x_rows` and `x_scales` point at the warp's first token.
  NEEDLEFISH_DEVICE void add_record(const RecordView<kOperands>& view, SharedAddress x_rows,
                                    SharedAddress x_scales) {
    // One ldmatrix loads a sparse step of one chunk, a dense step of two chunks, or two steps of a
    // lone chunk. With fewer than 8 tokens, the spare columns repeat them and are never stored.
    static_assert(kChunks == 1 || kChunks % 2 == 0);
    const int lane = lane_index();
    const SharedAddress lane_row =
        x_rows + (kFormat.is_sparse || kChunks == 1
                      ? lane % smaller(kTiling.tokens, kChunkTokens) * kRowBytes + lane / 8 * 16
                      : (lane / 16 * kChunkTokens + lane % 8) * kRowBytes + lane / 8 % 2 * 16);
    const Views views{view, lane_row, x_scales};
    if constexpr (kScaling != Scaling::kByStrip) {
      add_slabs<kScaling, kSlabs>(0, views);
    } else if (folds_) {
      add_slabs<Scaling::kInWeights, kSlabs>(0, views);
    } else {
      // These tiles are sized for folding, and have registers for the products of only one slab.
      // Without a branch between slabs, ptxas would put off scaling the products, and spill.
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (!never(x_scales, slab)) add_slabs<Scaling::kOnAccumulators, 1>(slab, views);
      }
    }
  }

  // Call this after the last record, before reading the accumulators.
  NEEDLEFISH_DEVICE void finish() {
#pragma unroll
    for (auto& slab_accumulators : accumulators) {
      if constexpr (kScaling == Scaling::kByStrip) {
#pragma unroll
        for (Chunk& sum : slab_accumulators)
          sum = folds_ ? to_floats(bit_cast<ChunkOf<int>>(sum)) : sum;
      }
      Source<kOperands>::order_channels(slab_accumulators);
    }
  }

  // Until finish(), the accumulators of a folded strip hold the bits of integers.
  Accumulator accumulators[kSlabs][kChunks] = {};

 private:
  // The record is added to kCount slabs, from `first` on.
  template <Scaling kRoad, int kCount>
  NEEDLEFISH_DEVICE void add_slabs(int first, const Views& views) {
    constexpr int kSlotSteps = ceil_div(kSteps, larger(kFormat.slots, 1));
    const auto weights = [&](int i) -> auto& { return decoder_for<kRoad>(weights_[first + i]); };
    Products<kOperands> slots[kCount][kChunks];
    RecordMetadata<kFormat> metadata[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) metadata[i] = views.weights.metadata(first + i);
    Words<16> x;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // Loads cannot be moved above this. Left alone, ptxas hoists so many that it spills.
      if (kSlabs * kChunks > 16 && step > 0 && step % ceil_div(kSteps, 4) == 0) __syncwarp();
      Fragment a[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) weights(i).load(views.weights, step, first + i);
#pragma unroll
      for (int i = 0; i < kCount; ++i) a[i] = weights(i).decode(step);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int half = kFormat.is_sparse ? 0 : (kChunks == 1 ? step : chunk) % 2;
        if (half == 0) {
          x = load_matrices(views.x_row + chunk * kChunkTokens * kRowBytes +
                            step * step_x_bytes(kFormat));
        }
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const auto plus_product = [&](Products<kOperands> d, const Fragment& fragment) {
            if constexpr (kFormat.is_sparse) {
              mma<kOperands.x>(d, fragment, metadata[i].of_step(step), x);
            } else {
              mma<kOperands.x>(d, fragment, x.word[2 * half], x.word[2 * half + 1]);
            }
            return d;
          };
          Accumulator& sum = accumulators[first + i][chunk];
          if constexpr (kRoad != Scaling::kOnAccumulators) {
            sum = bit_cast<Accumulator>(plus_product(bit_cast<Products<kOperands>>(sum), a[i]));
          } else if constexpr (step_slots(kFormat) > 1) {
#pragma unroll
            for (int slot = 0; slot < 2; ++slot) {
              add_product(sum, plus_product({}, only_half(a[i], slot)),
                          weights(i).accumulator_scales(slot), {1, 1});
            }
          } else {
            if (step % kSlotSteps == 0) slots[i][chunk] = {};
            slots[i][chunk] = plus_product(slots[i][chunk], a[i]);
            if ((step + 1) % kSlotSteps != 0) continue;
            add_product(sum, slots[i][chunk], weights(i).accumulator_scales(),
                        token_scales<kOperands>(views.x_scales, chunk));
          }
        }
      }
    }
  }

  Decoder<kOperands, kScaling> weights_[kSlabs];
  bool folds_ = false;
};

}  // namespace needlefish::kernels
