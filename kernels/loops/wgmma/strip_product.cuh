// The loop over K of a warpgroup whose A operand is one strip of weights. It decodes a few steps
// into registers while the tensor cores multiply the previous few. Codes that need no decoding stay
// in shared memory.
#pragma once

#include "kernels/loops/wgmma/sparse_product.cuh"
#include "kernels/loops/wgmma/stage_ring.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/sources/source.cuh"

namespace needlefish::kernels {

// A consumer warp works on one slab of one strip, in one slice of K.
struct WarpPosition {
  int strip;
  int slice;
  int slab;
};

template <Operands kOperands, Tiling kTiling, Scaling kScaling>
class StripProduct {
  static constexpr RecordFormat kFormat = kOperands.format;
  static constexpr bool kScalesAccumulators = kScaling == Scaling::kOnAccumulators;
  static constexpr int kChunks = kTiling.tokens / kChunkTokens;
  static constexpr int kPassChunks = pass_columns(kTiling, kOperands) / kChunkTokens;
  static constexpr int kProductSets = overlaps_passes(kTiling, kOperands) ? 2 : 1;
  static constexpr int kSteps = record_steps(kFormat);
  static constexpr int kSlotSteps = kScalesAccumulators ? ceil_div(kSteps, kFormat.slots) : kSteps;
  static constexpr int kXStepBytes = step_x_bytes(kFormat);
  static constexpr int kBoxSteps = kSwizzledRowBytes / kXStepBytes;

  // A batch is the steps of one commit group. Beside the accumulators there must be room for three
  // batches' fragments, or ptxas serialises the wgmmas. A slot of 8-bit x is one batch, as its
  // wgmmas must drain anyway. A sparse record for 16-bit x starts each step once it is decoded.
  static constexpr int kLookUpRegisters = looks_up_groups(kFormat) ? 40 : 0;
  static constexpr int kSpareRegisters =
      consumer_registers(kTiling, kOperands) - kTiling.tokens / 2 -
      (kScalesAccumulators ? 4 * kPassChunks : 0) - kLookUpRegisters;
  static constexpr int kDenseBatchSteps =
      smaller(kSteps / 2, kSpareRegisters >= 64 ? 4 : (kSpareRegisters >= 56 ? 2 : 1));
  static constexpr bool kBatchesSlots =
      is_direct(kFormat.code) ||
      (bytes_of(kOperands.x) == 1 && (kScalesAccumulators || kFormat.is_sparse));
  static constexpr int kBatchSteps =
      kBatchesSlots ? kSlotSteps : (kFormat.is_sparse ? 1 : kDenseBatchSteps);

  using Weights = Decoder<kOperands, kScaling>;
  using Batch = Choose<is_direct(kFormat.code), MatrixDescriptor, Fragment>[kBatchSteps];
  using PassProducts = Products<kOperands>[kPassChunks];
  using Accumulator = AccumulatorChunk<kOperands, kScaling>;
  using Ring = StageRing<kOperands, kTiling>;

 public:
  // This takes `stages` stages from the ring, and releases each when its last wgmma has ended. The
  // loops count down, or ptxas would reload their bound between two wgmmas, and stall on it.
  NEEDLEFISH_DEVICE static void multiply(Accumulator (&accumulators)[kChunks], Weights& weights,
                                         Ring& ring, int stages, WarpPosition position) {
    if constexpr (has_direct_sparse_a(kTiling, kOperands)) {
      multiply_sparse(accumulators, ring, stages, position);
    } else if constexpr (kScalesAccumulators && (kPassChunks < kChunks || kFormat.slots > 1)) {
      multiply_in_passes(accumulators, weights, ring, stages, position);
    } else if constexpr (kScalesAccumulators) {
      multiply_and_scale(accumulators, weights, ring, stages, position);
    } else if constexpr (kFormat.is_sparse) {
      multiply_and_drain(accumulators, weights, ring, stages, position);
    } else {
      multiply_without_draining(accumulators, weights, ring, stages, position);
    }
  }

 private:
  NEEDLEFISH_DEVICE static void multiply_sparse(Accumulator (&accumulators)[kChunks], Ring& ring,
                                                int stages, WarpPosition position) {
    using Sparse = SparseProduct<kOperands, kTiling, Source<kOperands>::kStepOffset, kXStepBytes>;
    Sparse::template multiply<kChunks>(
        accumulators, ring, stages, [&](const Ring& stage) -> SparseRecord {
          return {Source<kOperands>::descriptor(stage.record(position.strip, position.slice)),
                  x_of(stage, position), view_of(stage, position).metadata(0).bits};
        });
  }

  // The tensor cores keep the accumulators, and run on from one record into the next.
  NEEDLEFISH_DEVICE static void multiply_without_draining(Accumulator (&accumulators)[kChunks],
                                                          Weights& weights, Ring& ring, int stages,
                                                          WarpPosition position) {
    pin(accumulators);
    Barrier previous{};
#pragma unroll 1
    for (bool is_first = true; stages > 0; is_first = false, --stages, ring.advance()) {
      start_record(accumulators, weights, ring, position, [&] {
        if (!is_first) Ring::release(previous);
      });
      previous = ring.empty();
    }
    wgmma_wait<0>();
    pin(accumulators);
    // Only a persistent block has a next tile, which needs the last stage back.
    if constexpr (k_splits(kTiling) == 1) Ring::release(previous);
  }

  // A sparse wgmma must end before its metadata's registers are reused, so each record drains.
  NEEDLEFISH_DEVICE static void multiply_and_drain(Accumulator (&accumulators)[kChunks],
                                                   Weights& weights, Ring& ring, int stages,
                                                   WarpPosition position) {
    pin(accumulators);
#pragma unroll 1
    for (; stages > 0; --stages, ring.advance()) {
      start_record(accumulators, weights, ring, position, [] {});
      pin(accumulators);
      Ring::release(ring.empty());
    }
  }

  // This loop counts up, which makes int4 to FP8 6% quicker on three strips.
  NEEDLEFISH_DEVICE static void multiply_and_scale(Accumulator (&accumulators)[kChunks],
                                                   Weights& weights, Ring& ring, int stages,
                                                   WarpPosition position) {
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      add_scaled_record(accumulators, weights, ring, position);
    }
  }

  // The record is one slot, and there are registers for all of its products.
  NEEDLEFISH_DEVICE static void add_scaled_record(Accumulator (&accumulators)[kChunks],
                                                  Weights& weights, const Ring& ring,
                                                  WarpPosition position) {
    constexpr bool kHasXScales = kOperands.token_parameters == TokenParameters::kScaleForEachRecord;
    Products<kOperands> products[kChunks];
    start_record(products, weights, ring, position, [] {});
    if constexpr (!kFormat.is_sparse) wgmma_wait<0>();
    pin(products);
    if constexpr (!kHasXScales) Ring::release(ring.empty());
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      add_product(accumulators[i], products[i], weights.accumulator_scales(),
                  token_scales<kOperands>(ring.x_tails(position.slice), i));
    }
    if constexpr (kHasXScales) {
      fence_for_tma();  // No wgmma has waited for these loads.
      Ring::release(ring.empty());
    }
  }

  // This pipeline is for a record of several slots, or a tile with no registers for all of its
  // products. Each batch is decoded once, and multiplied in passes.
  NEEDLEFISH_DEVICE static void multiply_in_passes(Accumulator (&accumulators)[kChunks],
                                                   Weights& weights, Ring& ring, int stages,
                                                   WarpPosition position) {
    static_assert(kBatchSteps == kSlotSteps);
    PassProducts products[kProductSets] = {};
#pragma unroll 1
    for (; stages > 0; --stages, ring.advance()) {
      const RecordView<kOperands> view = view_of(ring, position);
      ring.wait_until_full();
#pragma unroll 1
      for (int step = 0; step < kSteps; step += kSlotSteps) {
        auto metadata = view.metadata(0);
        if (step > 0) metadata.bits.word[0] = metadata.bits.word[1];
        Batch a;
        if constexpr (kSlotSteps == 1) {
          weights.load_one_step(view, step);
          pin(a[0] = weights.decode(0));
        } else {
          decode_batch(a, 0, weights, ring.record(position.strip, position.slice),
                       view.from_step(step));
        }
        add_passes(accumulators, products, a, metadata, weights,
                   x_of(ring, position) + step * kXStepBytes, ring);
      }
      if constexpr (kFormat.slots > 1) Ring::release(ring.empty());
    }
  }

  // Each pass takes some of the tokens. If the batch's step spans two slots, a pass also takes only
  // one of them.
  NEEDLEFISH_DEVICE static void add_passes(Accumulator (&accumulators)[kChunks],
                                           PassProducts (&products)[kProductSets], const Batch& a,
                                           const RecordMetadata<kFormat>& metadata,
                                           const Weights& weights, MatrixDescriptor x,
                                           const Ring& ring) {
    constexpr int kSlotPasses = ceil_div(kChunks, kPassChunks);
    constexpr int kPasses = kSlotPasses * step_slots(kFormat);
    constexpr int kLastChunks = kChunks - (kSlotPasses - 1) * kPassChunks;
    constexpr int kAhead = kProductSets - 1;
    // If ptxas knew that a pass overwrites the last products, it would give the pass other
    // registers, put off scaling those products, and spill.
    const bool accumulates = never(ring.base());
#pragma unroll
    for (int pass = -kAhead; pass < kPasses; ++pass) {
      if (const int next = pass + kAhead; next < kPasses) {
        Batch own;
#pragma unroll
        for (int i = 0; i < kBatchSteps; ++i) own[i] = a[i];
        if constexpr (step_slots(kFormat) > 1) pin(own[0] = only_half(a[0], next / kSlotPasses));
        const auto tokens =
            x + next % kSlotPasses * kPassChunks * kChunkTokens * Ring::kBoxRowBytes;
        PassProducts& into = products[next % kProductSets];
        if ((next + 1) % kSlotPasses != 0) {
          start_batch(into, own, 0, metadata, tokens, accumulates);
        } else {
          auto& fewer = reinterpret_cast<Products<kOperands>(&)[kLastChunks]>(into);
          start_batch(fewer, own, 0, metadata, tokens, accumulates);
        }
        if (pass < 0) continue;
        wgmma_wait<kAhead>();
      } else {
        wgmma_wait<0>();
      }

      PassProducts& finished = products[pass % kProductSets];
      pin(finished);
      if (pass + 1 == kPasses) {
        if constexpr (kFormat.is_sparse) hold_until_here(metadata.bits, ring.base());
        if constexpr (kFormat.slots == 1) Ring::release(ring.empty());
      }
      const int first = pass % kSlotPasses * kPassChunks;
#pragma unroll
      for (int i = 0; i < kPassChunks; ++i) {
        if (first + i >= kChunks) break;
        add_product(accumulators[first + i], finished[i],
                    weights.accumulator_scales(pass / kSlotPasses), {1, 1});
        pin(accumulators[first + i]);
      }
    }
  }

  // On return, the last batch of a dense record is still running.
  template <class Callback>
  NEEDLEFISH_DEVICE static void start_record(Products<kOperands> (&accumulators)[kChunks],
                                             Weights& weights, const Ring& ring,
                                             WarpPosition position,
                                             Callback previous_record_ended) {
    const SharedAddress record = ring.record(position.strip, position.slice);
    const RecordView<kOperands> view = view_of(ring, position);
    const MatrixDescriptor x = x_of(ring, position);
    ring.wait_until_full();
    const auto metadata = view.metadata(0);
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatchSteps) {
      Batch a;
      decode_batch(a, first, weights, record, view);
      start_batch(accumulators, a, first, metadata, x, /*accumulates=*/!kScalesAccumulators);
      if constexpr (!kFormat.is_sparse) {
        wgmma_wait<1>();  // The batch before this one is done, and its fragments are free.
        if (first == 0) previous_record_ended();
      }
    }
    if constexpr (kFormat.is_sparse) {
      wgmma_wait<0>();
      hold_until_here(metadata.bits, ring.base());
    }
  }

  // The batch receives the A operands of the steps from `first` on.
  NEEDLEFISH_DEVICE static void decode_batch(Batch& a, int first, Weights& weights,
                                             SharedAddress record,
                                             const RecordView<kOperands>& view) {
#pragma unroll
    for (int i = 0, step = first; i < kBatchSteps; ++i, ++step) {
      if constexpr (is_direct(kFormat.code)) {
        weights.load_scales(view, step);
        a[i] = Source<kOperands>::descriptor(record) + step * Source<kOperands>::kStepOffset;
      } else {
        weights.load(view, step);
        if constexpr (has_pair_table(kTiling, kFormat)) {
          a[i] = weights.template decode<PairTable<kOperands, kTiling>>(step);
        } else {
          a[i] = weights.decode(step);
        }
        pin(a[i]);
      }
    }
  }

  template <int kCount>
  NEEDLEFISH_DEVICE static void start_batch(Products<kOperands> (&accumulators)[kCount],
                                            const Batch& a, int first,
                                            const RecordMetadata<kFormat>& metadata,
                                            MatrixDescriptor x, bool accumulates) {
    wgmma_fence();
#pragma unroll
    for (int i = 0, step = first; i < kBatchSteps; ++i, ++step) {
      wgmma<kOperands.x>(accumulators, a[i], metadata.of_step(step),
                         x + (step / kBoxSteps * Ring::kBoxBytes + step % kBoxSteps * kXStepBytes),
                         accumulates || step > 0);
    }
    wgmma_commit();
  }

  NEEDLEFISH_DEVICE static RecordView<kOperands> view_of(const Ring& ring, WarpPosition position) {
    const SharedAddress record = ring.record(position.strip, position.slice);
    return RecordView<kOperands>(record + position.slab * slab_bytes(kFormat), record,
                                 position.slab * kSlabChannels);
  }

  NEEDLEFISH_DEVICE static MatrixDescriptor x_of(const Ring& ring, WarpPosition position) {
    return MatrixDescriptor::of_box(ring.x_box(position.slice, 0), Ring::kBoxRowBytes);
  }
};

}  // namespace needlefish::kernels
