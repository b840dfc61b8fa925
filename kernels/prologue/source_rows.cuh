// Reads x in the packed order of columns, whatever its strides.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "layout/arguments.h"

namespace needlefish::kernels {

// Each of a vector's positions gets 16 bits: element(column), or rows.absent if it has no column.
template <class Read>
NEEDLEFISH_DEVICE uint4 gather_vector(const SourceRows& rows, int vector, Read element) {
  static_assert(kPrepareVector == 8);
  const int first = vector * kPrepareVector;
  int4 low{first, first + 1, first + 2, first + 3};
  int4 high{first + 4, first + 5, first + 6, first + 7};
  if (rows.source_column != nullptr) {
    low = reinterpret_cast<const int4*>(rows.source_column)[2 * vector];
    high = reinterpret_cast<const int4*>(rows.source_column)[2 * vector + 1];
  }
  const auto read = [&](int column) -> u32 {
    return column >= 0 && column < rows.k ? element(column) : rows.absent;
  };
  const auto pair = [&](int even, int odd) { return read(even) | read(odd) << 16; };
  return {pair(low.x, low.y), pair(low.z, low.w), pair(high.x, high.y), pair(high.z, high.w)};
}

// The result is the first expert whose offset is past the row, or else the last. kSearchLanes
// lanes, which must have the same row, share the search.
template <int kSearchLanes = kLanes>
NEEDLEFISH_DEVICE int expert_of(const Experts& experts, int row) {
  static_assert(kSearchLanes == 1 || kSearchLanes == kLanes);
  const int last = max(experts.count - 1, 0);
  int found = last;
#pragma unroll 4
  for (int expert = lane_index() % kSearchLanes; expert < last; expert += kSearchLanes) {
    if (experts.offsets[expert] > row) found = min(found, expert);
  }
  return kSearchLanes == 1 ? found : __reduce_min_sync(~0u, found);
}

// The result has the source columns of this row's expert.
template <int kSearchLanes = kLanes>
NEEDLEFISH_DEVICE SourceRows for_row(SourceRows rows, int row) {
  if (rows.source_column != nullptr) {
    const int expert = expert_of<kSearchLanes>(rows.experts, row);
    rows.source_column = rows.experts.array(rows.source_column, expert);
  }
  return rows;
}

template <class T>
NEEDLEFISH_DEVICE const T* row_of(const SourceRows& rows, i64 row) {
  return static_cast<const T*>(rows.x) + row * rows.row_stride;
}

// A block can hold a row of 16-bit values in registers, with this share in each thread.
using HeldRow = Words<16>[kHeldVectors];

// The result is the place in the row of a thread's vector `i`.
NEEDLEFISH_DEVICE int held_vector(int i) { return i * blockDim.x + threadIdx.x; }

// This loads the row that starts at rows.x. Vectors past its end are zeros. By default the row may
// stay in L2, since other layers often read the same x.
template <bool kIsRegular>
NEEDLEFISH_DEVICE void load_row(HeldRow& row, const SourceRows& rows,
                                u64 l2_policy = normal_policy()) {
  const u16* const x = static_cast<const u16*>(rows.x);
  const auto element = [&](int column) { return x[column * rows.column_stride]; };
#pragma unroll
  for (int i = 0; i < kHeldVectors; ++i) {
    const int vector = held_vector(i);
    if constexpr (kIsRegular) {
      row[i] = load_past_l1(x + vector * kPrepareVector, vector < rows.vectors, l2_policy);
    } else {
      row[i] = bit_cast<Words<16>>(vector < rows.vectors ? gather_vector(rows, vector, element)
                                                         : uint4{});
    }
  }
}

}  // namespace needlefish::kernels
