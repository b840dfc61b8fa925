// The sweep's random weights and inputs, and the check of their product.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include "benchmarks/tuning/device.cuh"
#include "benchmarks/tuning/sweep_file.h"
#include "core/float_bits.h"
#include "cuda/pack/sections.h"
#include "needlefish/linear.h"
#include "needlefish/quantize.h"

namespace needlefish::tuning {

using BFloat16 = __nv_bfloat16;

inline constexpr std::int64_t kDistinctRows = 3 * 128;  // Whole blocks, which a weight repeats.

inline __host__ __device__ std::uint64_t mix(std::uint64_t value) {
  value = (value + 1) * 0x9E3779B97F4A7C15;
  value = (value ^ value >> 31) * 0xD6E8FEB86659FD93;
  return value ^ value >> 32;
}

// The sum of four bytes is near enough to normal.
inline __host__ __device__ float random_normal(std::uint64_t index) {
  const std::uint64_t bits = mix(index);
  const int sum = (bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24 & 255);
  return (sum - 510) / 148.0f;
}

static __global__ void fill_random(BFloat16* x, std::int64_t count) {
  const std::int64_t index = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) x[index] = random_normal(~index);
}

// The distinct rows of every weight that has their K.
struct Rows {
  Rows(const Format& format, std::int64_t k)
      : layout(format.layout_for(kDistinctRows, k)),
        values(kDistinctRows * k),
        packed(packed_bytes(layout)) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const float size = format.has_outliers && i % k == 0 ? 2.0f : 0.02f;
      store_float(values.data(), format.scale_type, i, size * random_normal(i));
    }
    const QuantizedWeight weight =
        quantize({values.data(), format.scale_type, kDistinctRows, k, k, 1}, format.scheme);
    dequantize(weight.view(), FloatType::kFloat32, std::as_writable_bytes(std::span(values)));
    pack(weight.view(), layout, packed);
  }

  PackedLayout layout;
  std::vector<float> values;
  std::vector<std::byte> packed;
};

struct DeviceRows {
  explicit DeviceRows(const Rows& rows)
      : sections(rows.layout), values(upload(rows.values)), packed(upload(rows.packed)) {}

  cuda::Sections sections;
  DeviceArray<float> values;
  DeviceArray<std::byte> packed;
};

// Fills `size` bytes with copies of the first `period`.
inline void repeat(std::byte* bytes, std::size_t period, std::size_t size) {
  for (std::size_t done = period; done < size; done *= 2) {
    check(cudaMemcpyAsync(bytes + done, bytes, std::min(done, size - done), cudaMemcpyDefault));
  }
}

// Gives what packing the repeated rows would, in far less time.
inline void make_weight(const DeviceRows& rows, const PackedLayout& layout, std::byte* weight) {
  const cuda::Sections &from = rows.sections, to(layout);
  const auto stretch = [&](std::size_t source, std::size_t period, std::size_t begin,
                           std::size_t end) {
    if (begin == end) return;
    check(cudaMemcpyAsync(weight + begin, rows.packed.get() + source, std::min(period, end - begin),
                          cudaMemcpyDefault));
    repeat(weight + begin, period, end - begin);
  };
  const std::size_t channel_bytes = kDistinctRows * sizeof(float);
  stretch(0, from.channel_scales, 0, to.channel_scales);
  stretch(from.channel_scales, channel_bytes, to.channel_scales, to.channel_extras);
  stretch(from.channel_extras, channel_bytes, to.channel_extras, to.static_scale);
  stretch(from.static_scale, from.factors - from.static_scale, to.static_scale, to.factors);
  stretch(from.strip_traits, from.strips * sizeof(layout::u32), to.strip_traits, to.end);
}

// x as the layer sees it.
struct Input {
  const BFloat16* values;
  ActivationView quantized;
  bool is_fp8;
  bool has_groups;

  __device__ float at(std::int64_t token, int column, int k) const {
    if (quantized.codes == nullptr) return values[token * k + column];
    const std::uint8_t code = quantized.codes[token * k + column];
    const int zero_point = quantized.zero_points == nullptr ? 0 : quantized.zero_points[token];
    const float value = is_fp8 ? float(reinterpret_cast<const __nv_fp8_e4m3&>(code))
                               : static_cast<std::int8_t>(code) - zero_point;
    return value *
           quantized.scales[has_groups ? column / 128 * quantized.scale_pitch + token : token];
  }
};

// A warp for each element: all of them if there are few, else a random sample.
static __global__ void compare(Input x, const float* rows, const BFloat16* y, std::int64_t m,
                               std::int64_t n, int k, int* worst) {
  const std::int64_t element = (m * n <= gridDim.x ? blockIdx.x : mix(blockIdx.x)) % (m * n);
  const std::int64_t token = element / n, row = element % n % kDistinctRows;
  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < k; i += warpSize) {
    const float term = rows[row * k + i] * x.at(token, i, k);
    sum += term;
    squares += term * term;
  }
  for (int distance = warpSize / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(~0u, sum, distance);
    squares += __shfl_xor_sync(~0u, squares, distance);
  }
  const float bound = (fabsf(sum) + 8 * sqrtf(squares)) * 0x1p-8f;
  // Positive floats order as integers do, with NaN above all.
  atomicMax(worst, __float_as_int(fabsf(float(y[element]) - sum) / bound) & 0x7FFFFFFF);
}

}  // namespace needlefish::tuning
