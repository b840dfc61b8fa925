// The micro-kernels of each instruction set, and the choice among them.
#pragma once

#include <cstdint>
#include <string_view>

#include "cpu/panel.h"

namespace needlefish::cpu {

// Micro-kernels own no memory and no threads. `x` is [rows][kBlockPositions], `sums` is
// [rows][kPanelChannels], and `weights` is scratch for kBlockPositions * kPanelChannels floats.
struct DecoderKernels {
  // sums += x Wᵀ for a few rows, with the weights decoded in registers.
  void (*multiply_codes)(const PanelBlock& block, const float* x, std::int64_t rows, float* sums);
  // With multiply_floats, the same in two steps, which decodes once for any number of rows.
  void (*decode)(const PanelBlock& block, float* weights);
};

struct MicroKernels {
  DecoderKernels int4;  // Narrower integers too.
  DecoderKernels int4_float_zero_points;
  DecoderKernels int8;
  DecoderKernels fp8;
  DecoderKernels fp4;
  void (*multiply_floats)(const float* weights, std::int64_t positions, const float* x,
                          std::int64_t rows, float* sums);
  std::int64_t most_rows_for_codes;
};

extern const MicroKernels kAvx512Kernels;
extern const MicroKernels kAvx2Kernels;
extern const MicroKernels kPortableKernels;

// Empty means the set in use.
const MicroKernels& micro_kernels(std::string_view instruction_set);

}  // namespace needlefish::cpu
