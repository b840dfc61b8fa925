// RMSNorm of a row of x that a block holds in registers. The quantiser applies it on its way, and a
// 16-bit x has a kernel of its own.
#pragma once

#include "kernels/prologue/source_rows.cuh"
#include "kernels/ptx/pair.cuh"

namespace needlefish::kernels {

template <Element kType, bool kIsRegular>
class RowNorm {
  using X = Pair<kType>;

 public:
  // The weight is usually cold. L2 is coherent, so this may run before the previous kernel ends.
  NEEDLEFISH_DEVICE static void prefetch(const SourceRows& rows, Norm norm) {
    constexpr int kLineValues = kLineBytes / sizeof(u16);
    for (int i = threadIdx.x * kLineValues; i < rows.k; i += blockDim.x * kLineValues) {
      prefetch_to_l2(norm.weight + i);
    }
  }

  // The whole block calls this. Each value is rounded once, to x's type.
  NEEDLEFISH_DEVICE static void apply(HeldRow& row, const SourceRows& rows, Norm norm) {
    const float factor = __frsqrt_rn(__fdividef(sum_of_squares(row, rows), rows.k) + norm.epsilon);
#pragma unroll
    for (int i = 0; i < kHeldVectors; ++i) {
      if (i * blockDim.x >= rows.vectors) break;
      if (held_vector(i) >= rows.vectors) continue;
      const Words<16> weights = weights_of(rows, norm, held_vector(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto scaled = [&](int half) {
          return X{row[i].word[j]}.get(half) * factor * X{weights.word[j]}.get(half);
        };
        row[i].word[j] = X::round(scaled(0), scaled(1)).bits;
      }
    }
  }

 private:
  // The size of a block depends on M, and the sum must not. So each run of 32 vectors is summed by
  // whichever warp holds it, and the runs are then added in a fixed order.
  NEEDLEFISH_DEVICE static float sum_of_squares(const HeldRow& row, const SourceRows& rows) {
    __shared__ float of_run[kMostHeldVectors / kLanes];
#pragma unroll
    for (int i = 0; i < kHeldVectors; ++i) {
      if (i * blockDim.x >= rows.vectors) break;
      float sum = 0;
#pragma unroll
      for (int j = 0; j < kPrepareVector; ++j) {
        const float value = X{row[i].word[j / 2]}.get(j % 2);
        sum = fmaf(value, value, sum);
      }
      sum = sum_over_warp(sum);
      if (lane_index() == 0) of_run[held_vector(i) / kLanes] = sum;
    }
    __syncthreads();
    float sum = 0;
#pragma unroll 1
    for (int run = lane_index(); run * kLanes < rows.vectors; run += kLanes) sum += of_run[run];
    return sum_over_warp(sum);
  }

  NEEDLEFISH_DEVICE static float sum_over_warp(float value) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      value += __shfl_xor_sync(~0u, value, distance);
    }
    return value;
  }

  NEEDLEFISH_DEVICE static Words<16> weights_of(const SourceRows& rows, Norm norm, int vector) {
    if constexpr (kIsRegular) {
      return bit_cast<Words<16>>(reinterpret_cast<const uint4*>(norm.weight)[vector]);
    }
    // Without this, the columns that x was gathered from would stay in registers, and spill.
    asm volatile("" : "+r"(vector));
    return bit_cast<Words<16>>(
        gather_vector(rows, vector, [&](int column) { return norm.weight[column]; }));
  }
};

// Each block writes one normalised row, in the form that prepare() gives.
template <Element kType, bool kIsRegular>
NEEDLEFISH_DEVICE void normalize(const PrepareArguments& args) {
  SourceRows rows = args.rows;
  RowNorm<kType, kIsRegular>::prefetch(rows, args.norm);
  // The wait comes first, so that the main loop may read its weights as soon as it starts.
  wait_for_previous_kernel();
  allow_next_kernel();
  rows.x = row_of<u16>(rows, blockIdx.x);
  HeldRow row;
  load_row<kIsRegular>(row, rows);
  RowNorm<kType, kIsRegular>::apply(row, rows, args.norm);
  auto* const normalized = reinterpret_cast<uint4*>(args.prepared + blockIdx.x * args.pitch);
#pragma unroll
  for (int i = 0; i < kHeldVectors; ++i) {
    if (held_vector(i) < rows.vectors) normalized[held_vector(i)] = bit_cast<uint4>(row[i]);
  }
}

}  // namespace needlefish::kernels
