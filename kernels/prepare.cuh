// Copies x into the form that the main loops read: aligned rows, in the packed order of columns.
#pragma once

#include "kernels/ptx/sync.cuh"
#include "layout/arguments.h"

namespace needlefish::kernels {

// `element(column)` reads the row.
template <class Read>
NEEDLEFISH_DEVICE void prepare_vector(const PrepareArguments& args, i64 row, int vector,
                                      Read element) {
  static_assert(kPrepareVector == 8);
  const int first = vector * kPrepareVector;
  int4 low{first, first + 1, first + 2, first + 3};
  int4 high{first + 4, first + 5, first + 6, first + 7};
  if (args.source_column != nullptr) {
    low = reinterpret_cast<const int4*>(args.source_column)[2 * vector];
    high = reinterpret_cast<const int4*>(args.source_column)[2 * vector + 1];
  }
  const auto read = [&](int column) -> u32 {
    return column >= 0 && column < args.k ? element(column) : 0;
  };
  const auto pair = [&](int even, int odd) { return read(even) | read(odd) << 16; };
  reinterpret_cast<uint4*>(args.prepared)[row * args.vectors + vector] = {
      pair(low.x, low.y), pair(low.z, low.w), pair(high.x, high.y), pair(high.z, high.w)};
}

// A thread for each vector.
NEEDLEFISH_DEVICE void prepare_directly(const PrepareArguments& args) {
  const i64 index = static_cast<i64>(blockIdx.x) * kHelperThreads + threadIdx.x;
  // Lanes run along whichever dimension of x is denser, so that their reads share sectors.
  const bool along_rows = args.column_stride <= args.row_stride;
  const int inner_size = along_rows ? args.vectors : args.m;
  const i64 outer = index / inner_size;
  const i64 inner = index - outer * inner_size;
  const i64 row = along_rows ? outer : inner;
  const i64 vector = along_rows ? inner : outer;
  wait_for_previous_kernel();
  if (row >= args.m || vector >= args.vectors) return;
  const u16* const x = args.x + row * args.row_stride;
  prepare_vector(args, row, vector, [&](int column) { return x[column * args.column_stride]; });
}

// A block for each row. Shared memory serves scattered reads several times as fast as L1.
NEEDLEFISH_DEVICE void prepare_through_shared(const PrepareArguments& args) {
  extern __shared__ uint4 row_vectors[];
  const auto* const x = reinterpret_cast<const uint4*>(args.x + blockIdx.x * args.row_stride);
  wait_for_previous_kernel();
#pragma unroll 4
  for (int i = threadIdx.x; i < args.k / kPrepareVector; i += kHelperThreads) row_vectors[i] = x[i];
  __syncthreads();
  const auto* const row = reinterpret_cast<const u16*>(row_vectors);
#pragma unroll 2
  for (int vector = threadIdx.x; vector < args.vectors; vector += kHelperThreads) {
    prepare_vector(args, blockIdx.x, vector, [&](int column) { return row[column]; });
  }
}

NEEDLEFISH_DEVICE void prepare(const PrepareArguments& args) {
  allow_next_kernel();
  if (args.through_shared) {
    prepare_through_shared(args);
  } else {
    prepare_directly(args);
  }
}

}  // namespace needlefish::kernels
