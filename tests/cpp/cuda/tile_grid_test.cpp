// The arithmetic that deals tiles to blocks, which the kernels share with the host.
#include "layout/tile_grid.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

namespace needlefish {
namespace {

TEST(TileGrid, AnExpertsTilesCoverItOnceWithTheSameWeightsSideBySide) {
  const layout::TileGrid grid = layout::make_tile_grid(1, 22, 6);
  for (const int runs : {1, 3, 8, 19}) {
    std::vector<int> visits(22UL * runs);
    for (int index = 0; index < runs * grid.columns; ++index) {
      const layout::Tile tile = tile_of_expert(grid, index, runs);
      for (int i = 0; i < tile.width; ++i) ++visits.at(tile.token_tile * 22 + tile.first_band + i);
    }
    EXPECT_EQ(std::ranges::count(visits, 1), 22 * runs);
    EXPECT_EQ(tile_of_expert(grid, std::min(runs, 8) - 1, runs).first_band, 0);
  }
}

TEST(TileGrid, APairSharesOnlyTheMiddleOfAnOddTile) {
  for (int width = 1; width <= 7; ++width) {
    std::vector<int> halves(width);
    for (const int rank : {0, 1}) {
      const layout::Tile half = layout::half_of({3, 10, width}, rank);
      EXPECT_EQ(half.token_tile, 3);
      EXPECT_EQ(half.width, (width + 1) / 2);
      for (int i = 0; i < half.width; ++i) {
        halves.at(half.first_band - 10 + i) += i == half.shared_band ? 1 : 2;
      }
    }
    EXPECT_EQ(std::ranges::count(halves, 2), width);
  }
}

TEST(Divisor, IsExactBelowTwoToThe31) {
  constexpr std::uint32_t kLargest = 0x7fffffff;
  const auto expect_exact = [](std::uint32_t divisor) {
    const std::uint32_t top = kLargest / divisor * divisor;
    for (const std::uint32_t value : {0U, divisor - 1, divisor, top - 1, top, kLargest}) {
      ASSERT_EQ(value / layout::divisor_of(static_cast<int>(divisor)), value / divisor)
          << value << " / " << divisor;
    }
  };
  for (std::uint32_t divisor = 1; divisor < 5000; ++divisor) expect_exact(divisor);
  for (std::uint32_t power = 1 << 13; power <= 1 << 30; power *= 2) {
    for (const std::uint32_t divisor : {power - 1, power, power + 1}) expect_exact(divisor);
  }
}

void expect_even_cover(int token_tiles, int bands, int columns) {
  constexpr int kBlocks = 7;
  const layout::TileGrid grid = layout::make_tile_grid(token_tiles, bands, columns);
  std::vector<int> visits(static_cast<std::size_t>(token_tiles) * bands);
  std::vector<int> loads(kBlocks);
  int previous_width = bands;
  for (int index = 0; index < grid.tiles; ++index) {
    const layout::Tile tile = tile_at(grid, index);
    ASSERT_TRUE(tile.width >= 1 && tile.width <= previous_width);
    ASSERT_LE(tile.first_band + tile.width, bands);
    previous_width = tile.width;
    loads[index % kBlocks] += tile.width;
    for (int i = 0; i < tile.width; ++i) ++visits.at(tile.token_tile * bands + tile.first_band + i);
  }
  EXPECT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
  if (grid.tiles % kBlocks == 0) {
    EXPECT_LE(std::ranges::max(loads) - std::ranges::min(loads), 1);
  }
}

// A quotient first goes wrong just below a multiple of the divisor, and near the top of the range.
TEST(TileGrid, CoversEachBandOnceAndEvenly) {
  for (const int token_tiles : {1, 2, 7, 8, 9, 21}) {
    for (int bands = 1; bands < 30; ++bands) {
      for (int columns = 1; columns <= bands; ++columns) {
        SCOPED_TRACE(testing::Message() << token_tiles << " x " << bands << " in " << columns);
        expect_even_cover(token_tiles, bands, columns);
      }
    }
  }
}

}  // namespace
}  // namespace needlefish
