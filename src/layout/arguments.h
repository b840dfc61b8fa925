// What kernels are given at run time.
#pragma once

#include "layout/base.h"
#include "layout/tile_grid.h"

namespace needlefish::layout {

inline constexpr int kMostParts = 8;

struct LinearArguments {
  const u8* records;
  const float* channel_scales;  // One for each channel of each strip, padding included.
  const u16* x;                 // Rows are contiguous and aligned to 16 bytes.
  const u16* bias;              // May be null.
  u16* y;
  i64 x_stride;
  int m;
  int n;
  int k;
  int strip_records;
  TileGrid grid;
  // The mma loop can split K between blocks. Each then writes fp32 sums, [part][m][n rounded up to
  // even], and add_parts() makes y of them.
  int parts;
  float* part_sums;
};

// An encoded CUtensorMap.
struct alignas(64) TensorMap {
  u8 bytes[128];  // NOLINT(modernize-avoid-c-arrays): device code has no std::array.
};

// All have boxes 64 elements wide, swizzled by 128 bytes.
struct TensorMaps {
  TensorMap x;
  // Boxes of only as many rows as a last, partial tile has: the copy engine is slow to fill zeros.
  TensorMap last_x;
  TensorMap y;  // Only if the output is staged and its rows are aligned to 16 bytes.
};

inline constexpr int kHelperThreads = 256;  // In a block of prepare() or add_parts().
inline constexpr int kPrepareVector = 8;    // The elements that a thread writes at once.

// prepared[i, p] = x[i, source_column[p]], and zero where there is no such column.
struct PrepareArguments {
  const u16* x;
  const int* source_column;  // Null stands for the identity.
  u16* prepared;             // [m, vectors * kPrepareVector]
  i64 row_stride;
  i64 column_stride;
  int m;
  int k;
  int vectors;
  bool through_shared;  // Needs rows of whole, aligned vectors that fit in shared memory.
};

}  // namespace needlefish::layout
