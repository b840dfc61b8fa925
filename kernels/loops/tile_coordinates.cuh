// A tile of either schedule, as the producer, the consumers and the mma loop take it.
#pragma once

#include "kernels/experts/schedule.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
struct Placement {
  NEEDLEFISH_DEVICE Placement(const LinearArguments& args, const Tile& tile)
      : first_band(tile.first_band),
        width(tile.width),
        token(tile.token_tile * kTiling.tokens),
        end(args.m) {}

  NEEDLEFISH_DEVICE Placement(const LinearArguments& args, const ExpertTile& tile)
      : first_band(tile.first_band),
        width(tile.width),
        token(ExpertSchedule<kOperands, kTiling>::first_token(args, tile)),
        begin(tile.begin),
        end(tile.end),
        expert(tile.expert) {}

  // `strip` counts from the tile's first.
  NEEDLEFISH_DEVICE RecordIndex record(int strip, int index) const {
    return {first_band + strip, index, expert};
  }

  int first_band;
  int width;
  int token;      // The first row that is multiplied.
  int begin = 0;  // Of the rows, those from here up to `end` are stored.
  int end;
  int expert = 0;
};

}  // namespace needlefish::kernels
