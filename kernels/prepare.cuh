// Copies x into the form that the main loops read: aligned rows, in the packed order of columns.
#pragma once

#include "kernels/ptx/sync.cuh"
#include "layout/arguments.h"

namespace needlefish::kernels {

NEEDLEFISH_DEVICE void prepare(const PrepareArguments& args) {
  allow_next_kernel();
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

  u32 words[kPrepareVector / 2] = {};
#pragma unroll
  for (int i = 0; i < kPrepareVector; ++i) {
    const int position = vector * kPrepareVector + i;
    const int column = args.source_column != nullptr ? args.source_column[position] : position;
    if (column >= 0 && column < args.k) {
      words[i / 2] |= u32{args.x[row * args.row_stride + column * args.column_stride]}
                      << i % 2 * 16;
    }
  }
  reinterpret_cast<uint4*>(args.prepared)[row * args.vectors + vector] = {words[0], words[1],
                                                                          words[2], words[3]};
}

}  // namespace needlefish::kernels
