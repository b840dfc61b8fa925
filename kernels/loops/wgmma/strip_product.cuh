// The loop over K of a warpgroup whose A operand is one strip of weights. It decodes a few steps
// into registers while the tensor cores multiply the previous few. Codes that form a tile need no
// decoding, and stay in shared memory.
#pragma once

#include "kernels/loops/wgmma/sparse_product.cuh"
#include "kernels/loops/wgmma/stage_ring.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/sources/source.cuh"

namespace needlefish::kernels {

// A consumer warp's part of the tile.
struct Seat {
  int strip;
  int slice;
  int slab;
};

template <Operands kOperands, Tiling kTiling, Scaling kScaling>
class StripProduct {
  static constexpr RecordFormat kFormat = kOperands.format;
  static constexpr bool kScalesSums = kScaling == Scaling::kOnSums;
  static constexpr int kChunks = kTiling.tokens / kChunkTokens;
  static constexpr int kPassChunks = pass_columns(kTiling, kOperands) / kChunkTokens;
  static constexpr int kProductSets = overlaps_passes(kTiling, kOperands) ? 2 : 1;
  static constexpr int kSteps = record_steps(kFormat);
  static constexpr int kSlotSteps = kScalesSums ? ceil_div(kSteps, kFormat.slots) : kSteps;
  static constexpr int kXStepBytes = step_x_bytes(kFormat);
  static constexpr int kBoxSteps = kSwizzledRowBytes / kXStepBytes;

  // Steps to a commit group. Beside the sums there must be room for three groups' fragments, or
  // ptxas serialises the wgmmas. A sparse record, or a slot of 8-bit x that must drain anyway, is
  // one group.
  static constexpr int kLookUpRegisters = looks_up_groups(kFormat) ? 40 : 0;
  static constexpr int kSpareRegisters = consumer_registers(kTiling, kOperands) -
                                         4 * (kChunks + (kScalesSums ? kPassChunks : 0)) -
                                         kLookUpRegisters;
  static constexpr int kBatchSteps =
      kFormat.is_sparse || is_tile(kFormat.code) || (kScalesSums && bytes_of(kOperands.x) == 1)
          ? kSlotSteps
          : smaller(kSteps / 2, kSpareRegisters >= 64 ? 4 : (kSpareRegisters >= 56 ? 2 : 1));

  using Weights = Decoder<kOperands, kScaling>;
  using Batch = Choose<is_tile(kFormat.code), MatrixDescriptor, Fragment>[kBatchSteps];
  using PassProducts = Products<kOperands>[kPassChunks];
  using Sum = Sums<kOperands, kScaling>;
  using Ring = StageRing<kOperands, kTiling>;

 public:
  // Takes `stages` stages from the ring, and gives each back when its last wgmma has ended. Loops
  // count down: ptxas would load their bound again each time, and wait for it between two wgmmas.
  NEEDLEFISH_DEVICE static void multiply(Sum (&sums)[kChunks], Weights& weights, Ring& ring,
                                         int stages, Seat seat) {
    if constexpr (has_sparse_tiles(kTiling, kOperands)) {
      multiply_sparse_tiles(sums, ring, stages, seat);
    } else if constexpr (kScalesSums && (kPassChunks < kChunks || kFormat.slots > 1)) {
      multiply_in_passes(sums, weights, ring, stages, seat);
    } else if constexpr (kScalesSums) {
      // This one counts up, which makes int4 to FP8 6% quicker on three strips.
#pragma unroll 1
      for (int stage = 0; stage < stages; ++stage, ring.advance()) {
        add_scaled_record(sums, weights, ring, seat);
      }
    } else if constexpr (kFormat.is_sparse) {
      pin(sums);
#pragma unroll 1
      for (; stages > 0; --stages, ring.advance()) {
        start_record(sums, weights, ring, seat, [] {});
        pin(sums);
        Ring::release(ring.empty());
      }
    } else {
      multiply_without_draining(sums, weights, ring, stages, seat);
    }
  }

 private:
  NEEDLEFISH_DEVICE static void multiply_sparse_tiles(Sum (&sums)[kChunks], Ring& ring, int stages,
                                                      Seat seat) {
    using Tiles = SparseTiles<kOperands, kTiling, Source<kOperands>::kStepOffset, kXStepBytes>;
    Tiles::template multiply<kChunks>(sums, ring, stages, [&](const Ring& stage) -> SparseRecord {
      return {Source<kOperands>::descriptor(stage.record(seat.strip, seat.slice)),
              x_of(stage, seat), place_of(stage, seat).patterns(0).bits};
    });
  }

  // The tensor cores keep the sums, and run on from one record into the next.
  NEEDLEFISH_DEVICE static void multiply_without_draining(Sum (&sums)[kChunks], Weights& weights,
                                                          Ring& ring, int stages, Seat seat) {
    pin(sums);
    Barrier previous{};
#pragma unroll 1
    for (bool is_first = true; stages > 0; is_first = false, --stages, ring.advance()) {
      start_record(sums, weights, ring, seat, [&] {
        if (!is_first) Ring::release(previous);
      });
      previous = ring.empty();
    }
    wgmma_wait<0>();
    pin(sums);
    if constexpr (k_splits(kTiling) == 1) Ring::release(previous);  // Only a next tile needs it.
  }

  // The record is one slot, and there are registers for all of its products.
  NEEDLEFISH_DEVICE static void add_scaled_record(Sum (&sums)[kChunks], Weights& weights,
                                                  const Ring& ring, Seat seat) {
    constexpr bool kHasXScales = kOperands.token_terms == TokenTerms::kScaleForEachRecord;
    Products<kOperands> products[kChunks];
    start_record(products, weights, ring, seat, [] {});
    if constexpr (!kFormat.is_sparse) wgmma_wait<0>();
    pin(products);
    if constexpr (!kHasXScales) Ring::release(ring.empty());
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      add_product(sums[i], products[i], weights.sum_scales(),
                  token_scales<kOperands>(ring.x_tails(seat.slice), i));
    }
    if constexpr (kHasXScales) {
      fence_for_copy_engine();  // No wgmma has waited for these loads.
      Ring::release(ring.empty());
    }
  }

  // For a record of several slots, or a tile with no registers for all of its products. Each batch
  // is decoded once, and multiplied in passes.
  NEEDLEFISH_DEVICE static void multiply_in_passes(Sum (&sums)[kChunks], Weights& weights,
                                                   Ring& ring, int stages, Seat seat) {
    static_assert(kBatchSteps == kSlotSteps);
    PassProducts products[kProductSets] = {};
#pragma unroll 1
    for (; stages > 0; --stages, ring.advance()) {
      const RecordView<kOperands> place = place_of(ring, seat);
      ring.wait_until_full();
#pragma unroll 1
      for (int step = 0; step < kSteps; step += kSlotSteps) {
        auto patterns = place.patterns(0);
        if (step > 0) patterns.bits.word[0] = patterns.bits.word[1];
        Batch a;
        if constexpr (kSlotSteps == 1) {
          weights.load_one_step(place, step);
          pin(a[0] = weights.decode(0));
        } else {
          decode_batch(a, 0, weights, ring.record(seat.strip, seat.slice), place.from_step(step));
        }
        add_passes(sums, products, a, patterns, weights, x_of(ring, seat) + step * kXStepBytes,
                   ring);
      }
      if constexpr (kFormat.slots > 1) Ring::release(ring.empty());
    }
  }

  // Each pass takes some of the tokens and, if the batch's step spans two slots, one of those.
  NEEDLEFISH_DEVICE static void add_passes(Sum (&sums)[kChunks],
                                           PassProducts (&products)[kProductSets], const Batch& a,
                                           const RecordPatterns<kFormat>& patterns,
                                           const Weights& weights, MatrixDescriptor x,
                                           const Ring& ring) {
    constexpr int kSlotPasses = ceil_div(kChunks, kPassChunks);
    constexpr int kPasses = kSlotPasses * step_slots(kFormat);
    constexpr int kLastChunks = kChunks - (kSlotPasses - 1) * kPassChunks;
    constexpr int kAhead = kProductSets - 1;
    // If ptxas knew that a pass drops the last products, it would give it other registers, put off
    // scaling those, and spill.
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
          start_batch(into, own, 0, patterns, tokens, accumulates);
        } else {
          auto& fewer = reinterpret_cast<Products<kOperands>(&)[kLastChunks]>(into);
          start_batch(fewer, own, 0, patterns, tokens, accumulates);
        }
        if (pass < 0) continue;
        wgmma_wait<kAhead>();
      } else {
        wgmma_wait<0>();
      }

      PassProducts& finished = products[pass % kProductSets];
      pin(finished);
      if (pass + 1 == kPasses) {
        if constexpr (kFormat.is_sparse) hold_until_here(patterns.bits, ring.base());
        if constexpr (kFormat.slots == 1) Ring::release(ring.empty());
      }
      const int first = pass % kSlotPasses * kPassChunks;
#pragma unroll
      for (int i = 0; i < kPassChunks; ++i) {
        if (first + i >= kChunks) break;
        add_product(sums[first + i], finished[i], weights.sum_scales(pass / kSlotPasses), {1, 1});
        pin(sums[first + i]);
      }
    }
  }

  // Leaves the last batch of a dense record under way.
  template <class Callback>
  NEEDLEFISH_DEVICE static void start_record(Products<kOperands> (&sums)[kChunks], Weights& weights,
                                             const Ring& ring, Seat seat,
                                             Callback previous_record_ended) {
    const SharedAddress record = ring.record(seat.strip, seat.slice);
    const RecordView<kOperands> place = place_of(ring, seat);
    const MatrixDescriptor x = x_of(ring, seat);
    ring.wait_until_full();
    const auto patterns = place.patterns(0);
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatchSteps) {
      Batch a;
      decode_batch(a, first, weights, record, place);
      start_batch(sums, a, first, patterns, x, /*accumulates=*/!kScalesSums);
      if constexpr (kFormat.is_sparse) {
        wgmma_wait<0>();
        return hold_until_here(patterns.bits, ring.base());
      }
      wgmma_wait<1>();  // The batch before this one is done, and its fragments are free.
      if (first == 0) previous_record_ended();
    }
  }

  // The A operands of the steps from `first` on.
  NEEDLEFISH_DEVICE static void decode_batch(Batch& a, int first, Weights& weights,
                                             SharedAddress record,
                                             const RecordView<kOperands>& place) {
#pragma unroll
    for (int i = 0, step = first; i < kBatchSteps; ++i, ++step) {
      if constexpr (is_tile(kFormat.code)) {
        weights.load_scales(place, step);
        a[i] = Source<kOperands>::descriptor(record) + step * Source<kOperands>::kStepOffset;
      } else {
        weights.load(place, step);
        a[i] = weights.decode(step);
        pin(a[i]);
      }
    }
  }

  template <int kCount>
  NEEDLEFISH_DEVICE static void start_batch(Products<kOperands> (&sums)[kCount], const Batch& a,
                                            int first, const RecordPatterns<kFormat>& patterns,
                                            MatrixDescriptor x, bool accumulates) {
    wgmma_fence();
#pragma unroll
    for (int i = 0, step = first; i < kBatchSteps; ++i, ++step) {
      wgmma<kOperands.x>(sums, a[i], patterns.of_step(step),
                         x + (step / kBoxSteps * Ring::kBoxBytes + step % kBoxSteps * kXStepBytes),
                         accumulates || step > 0);
    }
    wgmma_commit();
  }

  NEEDLEFISH_DEVICE static RecordView<kOperands> place_of(const Ring& ring, Seat seat) {
    const SharedAddress record = ring.record(seat.strip, seat.slice);
    return RecordView<kOperands>(record + seat.slab * slab_bytes(kFormat), record,
                                 seat.slab * kSlabChannels);
  }

  NEEDLEFISH_DEVICE static MatrixDescriptor x_of(const Ring& ring, Seat seat) {
    return MatrixDescriptor::of_box(ring.x_box(seat.slice, 0), Ring::kBoxRowBytes);
  }
};

}  // namespace needlefish::kernels
