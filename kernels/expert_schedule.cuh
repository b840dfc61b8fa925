// The tiles of a grouped call. Only the device knows how many rows each expert has, so a warp
// works out which tile an index stands for. They go by expert, then by run of rows, then by column.
#pragma once

#include "kernels/epilogue.cuh"
#include "layout/shared_plan.h"

namespace needlefish::kernels {

struct ExpertTile {
  int begin;  // The rows to store. After the last tile, the first that no expert takes.
  int end;
  int first_band;
  u16 width;  // Zero after the last tile.
  u16 expert;
};

static_assert(sizeof(ExpertTile) == kExpertTileBytes);

template <Operands kOperands, Tiling kTiling>
class ExpertSchedule {
  static constexpr u32 kTokens = kTiling.tokens;
  static constexpr int kLaneExperts = 4;
  // Copies of x's tails start at a multiple of 16 bytes.
  static constexpr u32 kRowStep = x_tail_bytes(kTiling, kOperands) > 0 ? x_tails_pitch(1) : 1;

 public:
  // The first row that a tile multiplies. It moves back from the end of x, beyond which the copy
  // engine is slow.
  NEEDLEFISH_DEVICE static int first_token(const LinearArguments& args, const ExpertTile& tile) {
    return min(round_down(tile.begin), round_up<u32>(max(args.m - kTiling.tokens, 0), kRowStep));
  }

  // A whole warp calls this, with indices that never decrease. An offset is held between the one
  // before it and the end of x.
  NEEDLEFISH_DEVICE ExpertTile tile_at(const LinearArguments& args, u32 index) {
    const u32 run = index / args.grid.columns;
#pragma unroll 1
    for (; first_expert_ < args.experts.count; first_expert_ += kLanes * kLaneExperts) {
      const int first = first_expert_ + lane_index() * kLaneExperts;
      int bounds[kLaneExperts + 1] = {rows_before_};
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) {
        const int offset = first + i < args.experts.count ? args.experts.offsets[first + i] : 0;
        bounds[i + 1] = max(bounds[i], min(offset, args.m));
      }
      bounds[0] = over_earlier_lanes(bounds[kLaneExperts], rows_before_, larger<int>);
      int runs = 0;
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) {
        bounds[i + 1] = max(bounds[i], bounds[i + 1]);
        runs += runs_of(bounds[i], bounds[i + 1]);
      }
      const auto add = [](int a, int b) { return a + b; };
      const int runs_before = runs_before_ + over_earlier_lanes(runs, 0, add);

      // The first lane whose experts have the run, or else the last lane, tells the others.
      const u32 owners = __ballot_sync(~0u, run < runs_before + runs);
      const int owner = owners != 0 ? __ffs(owners) - 1 : kLanes - 1;
      int before = __shfl_sync(~0u, runs_before, owner);
      int begin = __shfl_sync(~0u, bounds[0], owner);
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) {
        const int end = __shfl_sync(~0u, bounds[i + 1], owner);
        if (run - before < runs_of(begin, end)) {
          const int row = round_down(begin) + (run - before) * kTokens;
          const Tile column = tile_in(args.grid, 0, index - run * args.grid.columns);
          return {max(row, begin), min(row + kTiling.tokens, end), column.first_band,
                  static_cast<u16>(column.width),
                  static_cast<u16>(first_expert_ + owner * kLaneExperts + i)};
        }
        before += runs_of(begin, end);
        begin = end;
      }
      rows_before_ = begin;
      runs_before_ = before;
    }
    return {.begin = rows_before_};
  }

  // Once tile_at() has run out.
  NEEDLEFISH_DEVICE u32 tiles(const LinearArguments& args) const {
    return runs_before_ * args.grid.columns;
  }

 private:
  NEEDLEFISH_DEVICE static u32 round_down(u32 row) { return row / kRowStep * kRowStep; }

  NEEDLEFISH_DEVICE static u32 runs_of(int begin, int end) {
    return begin == end ? 0 : ceil_div(end - round_down(begin), kTokens);
  }

  // The experts that the last tile was among, and what came before them.
  int first_expert_ = 0;
  int rows_before_ = 0;
  int runs_before_ = 0;
};

// The first kThreads of each of `blocks` share the work.
template <Operands kOperands, int kThreads>
NEEDLEFISH_DEVICE void zero_rows_from(const LinearArguments& args, int row, u32 block, u32 blocks) {
  using Unit = Choose<kOperands.y_alignment == 16, uint4, u16>;
  auto* unit = reinterpret_cast<Unit*>(output_at<kOperands>(args, row, 0));
  auto* const end = reinterpret_cast<Unit*>(output_at<kOperands>(args, args.m, 0));
#pragma unroll 1
  for (unit += u64{block} * kThreads + threadIdx.x; unit < end; unit += u64{blocks} * kThreads) {
    *unit = {};
  }
}

}  // namespace needlefish::kernels
