// Copies a 16-bit x into the form that the main loops read: aligned rows, in the packed order of
// columns.
#pragma once

#include "kernels/prologue/source_rows.cuh"
#include "kernels/ptx/sync.cuh"

namespace needlefish::kernels {

NEEDLEFISH_DEVICE uint4* prepared_row(const PrepareArguments& args, i64 row) {
  return reinterpret_cast<uint4*>(args.prepared + row * args.pitch);
}

// In this form, each thread copies one vector.
NEEDLEFISH_DEVICE void prepare_directly(const PrepareArguments& args) {
  const SourceRows& rows = args.rows;
  const i64 index = static_cast<i64>(blockIdx.x) * kHelperThreads + threadIdx.x;
  // Lanes run along whichever dimension of x is denser, so that their reads share sectors.
  const bool along_rows = rows.column_stride <= rows.row_stride;
  const int inner_size = along_rows ? rows.vectors : rows.m;
  const i64 outer = index / inner_size;
  const i64 inner = index - outer * inner_size;
  const i64 row = along_rows ? outer : inner;
  const i64 vector = along_rows ? inner : outer;
  wait_for_previous_kernel();
  if (row >= rows.m || vector >= rows.vectors) return;
  const u16* const x = row_of<u16>(rows, row);
  prepared_row(args, row)[vector] = gather_vector(
      for_row<1>(rows, row), vector, [&](int column) { return x[column * rows.column_stride]; });
}

// In this form, each block copies one row. Shared memory serves scattered reads several times as
// fast as L1.
NEEDLEFISH_DEVICE void prepare_through_shared(const PrepareArguments& args) {
  extern __shared__ uint4 row_vectors[];
  wait_for_previous_kernel();
  const SourceRows rows = for_row(args.rows, blockIdx.x);
  const auto* const x = reinterpret_cast<const uint4*>(row_of<u16>(rows, blockIdx.x));
#pragma unroll 4
  for (int i = threadIdx.x; i < rows.k / kPrepareVector; i += kHelperThreads) row_vectors[i] = x[i];
  __syncthreads();
  const auto* const row = reinterpret_cast<const u16*>(row_vectors);
#pragma unroll 2
  for (int vector = threadIdx.x; vector < rows.vectors; vector += kHelperThreads) {
    prepared_row(args, blockIdx.x)[vector] =
        gather_vector(rows, vector, [&](int column) { return row[column]; });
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
