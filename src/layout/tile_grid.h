// The grid of the output's tiles, and the order in which blocks take them.
#pragma once

#include "layout/base.h"
#include "layout/divisor.h"

namespace needlefish::layout {

// A tile is a block of the output. Its channels are counted in bands, the narrowest tile that a
// main loop can take.
struct Tile {
  int token_tile;
  int first_band;
  int width;             // The width counts bands.
  int shared_band = -1;  // Counted from the first. See half_of().
};

// Neighbouring tiles span this many token tiles, so that a wave shares both operands in L2.
inline constexpr int kTokenTilesTogether = 8;

// The bands are dealt into columns of two widths, so that the host can ask for as many columns as
// fill whole waves of blocks. A tile is one column of one run of tokens.
struct TileGrid {
  int token_tiles;
  int columns;
  int narrow_width;
  int wide_columns;  // The first this many columns are a band wider.
  int tiles;         // This product is stored, so that it costs a kernel no register.
  int wide_tiles;
  Divisor by_wide_columns;
  Divisor by_narrow_columns;
  Divisor by_last_rows;  // This divides by the token tiles of the last, partial group.
};

constexpr TileGrid make_tile_grid(int token_tiles, int bands, int columns) {
  const int wide_columns = bands % columns;
  return {.token_tiles = token_tiles,
          .columns = columns,
          .narrow_width = bands / columns,
          .wide_columns = wide_columns,
          .tiles = token_tiles * columns,
          .wide_tiles = token_tiles * wide_columns,
          .by_wide_columns = divisor_of(larger(wide_columns, 1)),
          .by_narrow_columns = divisor_of(columns - wide_columns),
          .by_last_rows = divisor_of((token_tiles - 1) % kTokenTilesTogether + 1)};
}

constexpr Tile tile_in(const TileGrid& grid, int token_tile, int column) {
  return {token_tile, column * grid.narrow_width + smaller(column, grid.wide_columns),
          grid.narrow_width + (column < grid.wide_columns ? 1 : 0)};
}

// Wide tiles come first. Blocks that take tiles in turn therefore end within a band of each other,
// and a block's tiles never get wider.
constexpr Tile tile_at(const TileGrid& grid, int index) {
  int token_tile = 0;
  int column = index;
  if (grid.token_tiles > 1) {
    // One token tile needs no swizzling, and such calls last only microseconds.
    const bool wide = index < grid.wide_tiles;
    const u32 position = wide ? index : index - grid.wide_tiles;
    const u32 columns = wide ? grid.wide_columns : grid.columns - grid.wide_columns;
    const u32 row = wide ? position / grid.by_wide_columns : position / grid.by_narrow_columns;
    const u32 first_row = row / kTokenTilesTogether * kTokenTilesTogether;
    const u32 rows = smaller<u32>(kTokenTilesTogether, grid.token_tiles - first_row);
    const u32 within = position - first_row * columns;
    const u32 place =
        rows == kTokenTilesTogether ? within / kTokenTilesTogether : within / grid.by_last_rows;
    token_tile = static_cast<int>(first_row + within - place * rows);
    column = static_cast<int>(place) + (wide ? 0 : grid.wide_columns);
  }
  return tile_in(grid, token_tile, column);
}

// `index` counts the tiles of an expert that has `runs` token tiles. As in tile_at(), tiles that
// read the same weights are neighbours.
constexpr Tile tile_of_expert(const TileGrid& grid, u32 index, u32 runs) {
  const u32 first_run = index / grid.columns / kTokenTilesTogether * kTokenTilesTogether;
  const u32 together = smaller<u32>(kTokenTilesTogether, runs - first_run);
  const u32 within = index - first_run * grid.columns;
  return tile_in(grid, static_cast<int>(first_run + within % together),
                 static_cast<int>(within / together));
}

// The result is one block's half of a pair's tile. If the width is odd, the two share the middle
// band, so that neither ends a whole band after the other.
constexpr Tile half_of(Tile tile, int rank) {
  const int width = ceil_div(tile.width, 2);
  const int middle = rank == 0 ? width - 1 : 0;
  return {tile.token_tile, tile.first_band + rank * (tile.width - width), width,
          tile.width % 2 == 1 ? middle : -1};
}

struct RecordRange {
  int begin;
  int end;
};

// With split-K, each of the blocks that share a tile takes such a range. It may be empty.
constexpr RecordRange share_of_k(int records, int rank, int blocks) {
  return {records * rank / blocks, records * (rank + 1) / blocks};
}

}  // namespace needlefish::layout
