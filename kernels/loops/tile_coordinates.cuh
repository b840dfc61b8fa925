// The coordinates of a tile, whether it comes from the grid or from the experts' schedule.
#pragma once

#include "kernels/experts/schedule.cuh"

namespace needlefish::kernels {

template <Operands kOperands, Tiling kTiling>
struct TileCoordinates {
  NEEDLEFISH_DEVICE TileCoordinates(const LinearArguments& args, const Tile& tile)
      : first_band(tile.first_band),
        width(tile.width),
        token(tile.token_tile * kTiling.tokens),
        end(args.m),
        shared_strip(tile.shared_band) {}

  NEEDLEFISH_DEVICE TileCoordinates(const LinearArguments& args, const ExpertTile& tile)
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
  int token;      // This is the first row that is multiplied.
  int begin = 0;  // The rows from here up to `end` are stored.
  int end;
  int expert = 0;
  int shared_strip = -1;
};

}  // namespace needlefish::kernels
