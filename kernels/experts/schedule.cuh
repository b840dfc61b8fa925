// The schedule of a grouped call. Only the device knows how many rows each expert has, so a warp
// works out which tile an index stands for. Tiles are ordered by expert, and within
// each as tile_of_expert() has them.
#pragma once

#include "kernels/epilogue/store.cuh"
#include "layout/shared_plan.h"

namespace needlefish::kernels {

struct ExpertTile {
  // The rows from here to `end` are stored. After the last tile, this is the first unused row.
  int begin;
  int end;
  int first_band;
  u16 width;   // The width is zero after the last tile.
  u16 expert;  // After the last tile, this holds the bits that the unused rows are filled with.
};

static_assert(sizeof(ExpertTile) == kExpertTileBytes);

template <Operands kOperands, Tiling kTiling>
class ExpertSchedule {
  static constexpr u32 kTokens = kTiling.tokens;
  static constexpr int kLaneExperts = 4;
  // As first_expert_, this value ends every search at once.
  static constexpr int kBadOffsets = 1 << 30;
  // A tile's first row is a multiple of this, because TMA copies x's scales in units of 16 bytes.
  static constexpr u32 kRowStep = x_tail_bytes(kTiling, kOperands) > 0 ? x_tails_pitch(1) : 1;

 public:
  // The result is the first row that a tile multiplies. A tile moves back from the end of x,
  // because TMA is slow beyond it.
  NEEDLEFISH_DEVICE static int first_token(const LinearArguments& args, const ExpertTile& tile) {
    return min(round_down(tile.begin), round_up<u32>(max(args.m - kTiling.tokens, 0), kRowStep));
  }

  // A whole warp constructs the schedule, once the offsets are ready. If any offset decreases or
  // lies outside x, there are no tiles, and all of y becomes NaN.
  NEEDLEFISH_DEVICE explicit ExpertSchedule(const LinearArguments& args) {
    const int* const offsets = args.experts.offsets;
    bool is_bad = false;
#pragma unroll 4
    for (int expert = lane_index(); expert < args.experts.count; expert += kLanes) {
      const int begin = expert > 0 ? offsets[expert - 1] : 0;
      is_bad |= offsets[expert] < begin || offsets[expert] > args.m;
    }
    if (__any_sync(~0u, is_bad)) first_expert_ = kBadOffsets;
  }

  // A whole warp calls this, with indices that never decrease.
  NEEDLEFISH_DEVICE ExpertTile tile_at(const LinearArguments& args, u32 index) {
    const u32 run = index / args.grid.columns;
#pragma unroll 1
    for (; first_expert_ < args.experts.count; first_expert_ += kLanes * kLaneExperts) {
      const int first = first_expert_ + lane_index() * kLaneExperts;
      int bounds[kLaneExperts + 1];
#pragma unroll
      for (int i = 0; i <= kLaneExperts; ++i) {
        const int before = min(first + i, args.experts.count) - 1;
        bounds[i] = before >= 0 ? args.experts.offsets[before] : 0;
      }
      int runs = 0;
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) runs += runs_of(bounds[i], bounds[i + 1]);
      const int runs_before = runs_before_ + sum_of_earlier_lanes(runs);

      // The first lane whose experts have the run, or else the last lane, tells the others.
      const u32 owners = __ballot_sync(~0u, run < runs_before + runs);
      const int owner = owners != 0 ? __ffs(owners) - 1 : kLanes - 1;
      int before = __shfl_sync(~0u, runs_before, owner);
      int begin = __shfl_sync(~0u, bounds[0], owner);
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) {
        const int end = __shfl_sync(~0u, bounds[i + 1], owner);
        if (run - before < runs_of(begin, end)) {
          const Tile tile =
              tile_of_expert(args.grid, index - before * args.grid.columns, runs_of(begin, end));
          const int row = round_down(begin) + tile.token_tile * kTokens;
          return {max(row, begin), min(row + kTiling.tokens, end), tile.first_band,
                  static_cast<u16>(tile.width),
                  static_cast<u16>(first_expert_ + owner * kLaneExperts + i)};
        }
        before += runs_of(begin, end);
        begin = end;
      }
      rows_before_ = begin;
      runs_before_ = before;
    }
    return {.begin = rows_before_,
            .expert = first_expert_ == kBadOffsets ? kNanInEitherType : u16{0}};
  }

  // The number of tiles is known once tile_at() has passed the last one.
  NEEDLEFISH_DEVICE u32 tiles(const LinearArguments& args) const {
    return runs_before_ * args.grid.columns;
  }

 private:
  NEEDLEFISH_DEVICE static u32 round_down(u32 row) { return row / kRowStep * kRowStep; }

  NEEDLEFISH_DEVICE static u32 runs_of(int begin, int end) {
    return begin == end ? 0 : ceil_div(end - round_down(begin), kTokens);
  }

  // The search resumes from here: the first of the experts searched last, and the rows and runs
  // before it.
  int first_expert_ = 0;
  int rows_before_ = 0;
  int runs_before_ = 0;
};

// This fills the rows that no expert takes with `bits`. The first kThreads of each of `blocks`
// share the work.
template <Operands kOperands, int kThreads>
NEEDLEFISH_DEVICE void fill_rows_from(const LinearArguments& args, int row, u16 bits, u32 block,
                                      u32 blocks) {
  using Unit = Choose<kOperands.y_alignment == 16, uint4, u16>;
  auto* unit = reinterpret_cast<Unit*>(output_at<kOperands>(args, row, 0));
  auto* const end = reinterpret_cast<Unit*>(output_at<kOperands>(args, args.m, 0));
  const u32 pair = bits * 0x10001u;
  const uint4 vector{pair, pair, pair, pair};
#pragma unroll 1
  for (unit += u64{block} * kThreads + threadIdx.x; unit < end; unit += u64{blocks} * kThreads) {
    *unit = *reinterpret_cast<const Unit*>(&vector);
  }
}

}  // namespace needlefish::kernels
