// The micro-kernels of each instruction set, and the choice among them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "cpu/panel.h"

namespace needlefish::cpu {

struct RowKernels;

// Micro-kernels own no memory and no threads. `x` is [rows][kBlockPositions], `sums` is
// [panels][rows][kPanelChannels], and `weights` is scratch for kBlockPositions * kPanelChannels
// floats.
struct DecoderKernels {
  // sums += x Wᵀ for a few rows, with the weights decoded in registers.
  void (*multiply_codes)(const PanelBlock& block, Panels panels, const float* x, std::int64_t rows,
                         float* sums);
  // Decodes a block for multiply_floats, so that any number of rows can share the work.
  void (*decode)(const PanelBlock& block, float* weights);
  std::int64_t row_panels;  // How many multiply_codes takes together for one row.
};

// Writes a block's codes as dense nibbles or bytes.
using Expand = void (*)(const PanelBlock& block, std::byte* dense);

struct ExpansionKernels {
  Expand bundles_to_words;
  Expand bundles_to_bytes;  // For 8-bit codes in float products.
  Expand widen;             // For narrow codes. It writes whole cycles.
  Expand look_up;           // Each of a table's values, plus kByteZero.
  // Writes a block's scales or minimums, from `array`, as [slots][kPanelChannels].
  void (*groups_to_floats)(const PanelBlock& block, const std::byte* array, float* floats);
};

struct ElementKernels {
  DecoderKernels usual;
  DecoderKernels float_zero_points{};  // Only integers have these. They take minimums too.
};

struct FloatKernels {
  std::array<ElementKernels, kWeightElements.size()> quantized;  // Indexed by WeightElement.
  DecoderKernels float32;
  DecoderKernels float16;
  DecoderKernels bfloat16;
  ExpansionKernels expansion;
  // Each tile prefetches its share of the bytes `ahead`, so that decoding them will not wait.
  void (*multiply_floats)(const float* weights, std::int64_t positions, const float* x,
                          std::int64_t rows, float* sums, const std::byte* ahead,
                          std::int64_t ahead_bytes);
  std::int64_t most_rows_for_codes;
  std::int64_t tile_rows;
  const RowKernels* rows;
};

// A panel or a block of it. Its slots are the runs of positions that are summed and then scaled.
struct RunPanel {
  PanelBlock panel;
  Panels panels;  // One, or for one row the kernel's row_panels. The stride is 0 if none follows.
  // Null, or [runs][kPanelChannels]. A weight as it is stored has them in place of zero points.
  const float* minimums = nullptr;
  // What to prefetch of the next panel.
  const std::byte* ahead;
  std::int64_t ahead_bytes;
  const std::byte* groups_ahead;  // Each run takes a cache line.
  std::int64_t run_scale_bytes;   // On average, as they are stored.
  // [panels][runs][kPanelChannels], if x has zero points. One row can do without them.
  const std::uint32_t* code_sums = nullptr;
};

// Rows of x in tiles, of which only the last may have fewer than the kernel's tile_rows.
struct TiledBand {
  const std::byte* inputs;  // [tiles][steps][rows of the tile][step_positions] elements.
  std::int64_t rows;
  std::int64_t step_positions;  // It divides a run.
  // For integers, [tiles][runs][rows of the tile]: the sum of zero point - code. If the weights
  // store no zero points, it comes multiplied by theirs, less code_offset.
  const std::int32_t* run_terms = nullptr;
  const std::int32_t* zero_points = nullptr;  // [rows], if x has them.
  // If the weights have minimums, [tiles][runs][rows of the tile]: the sum of x over a run.
  const float* input_sums = nullptr;
  OutputRows outputs;  // What to prefetch of y. It is empty until a panel's last block.
};

struct TileKernel {
  // sums += x Wᵀ, without any scales of x. The codes are dense nibbles or bytes, or floats, and the
  // scales have one level.
  void (*multiply)(const RunPanel& weights, const TiledBand& band, float* sums);
  std::int64_t tile_rows;
  std::int64_t row_panels;
  // If there is one, it gives the same bits for one row, from dense codes of under 8 bits and their
  // scales as they are stored.
  decltype(multiply) multiply_stored = nullptr;
  std::int64_t stored_row_panels = 1;
  std::int64_t most_step_positions = kWordPositions;
  // The size of a band of x. With a panel beside it, this one fits a second-level cache of 512 KiB.
  std::int64_t band_bytes = 384 * 1024;
  std::int64_t most_band_rows = 240;
};

// Scaling takes much of the time of a short run, so a set may have faster kernels for these sizes.
struct ShortRunKernels {
  const TileKernel* of_16 = nullptr;
  const TileKernel* of_32 = nullptr;
};

struct IntegerWidthKernels {
  TileKernel tiles;
  ShortRunKernels short_runs;
  void (*sum_codes)(const PanelBlock& panel, std::uint32_t* code_sums);
  int code_offset;  // All read each of the weights' codes as so much less.
};

struct IntegerKernels {
  IntegerWidthKernels nibbles;
  IntegerWidthKernels bytes;
  IntegerWidthKernels six_bits = bytes;  // For bytes under 64, which a set may multiply faster.
};

// These kernels take x as bfloat16.
struct Bfloat16Kernels {
  TileKernel nibbles;
  TileKernel bfloat16;
};

// The kernels of a matrix unit. They may read a whole step of a whole tile past the end of x, and
// their integer products are those of IntegerKernels with no code_offset, bit for bit.
struct MatrixKernels {
  TileKernel integer_nibbles;
  TileKernel integer_bytes;
  Bfloat16Kernels bfloat16;
  // With fewer rows, vectors are faster. The first is for integer_nibbles.
  std::int64_t least_nibble_rows;
  std::int64_t least_rows;
};

extern const FloatKernels kAvx512Floats;
extern const FloatKernels kAvx2Floats;
extern const FloatKernels kPortableFloats;

extern const IntegerKernels kAvx512VnniIntegers;
extern const IntegerKernels kAvx512Integers;
extern const IntegerKernels kAvxVnniIntegers;
extern const IntegerKernels kAvx2Integers;
extern const IntegerKernels kI8mmIntegers;
extern const IntegerKernels kDotprodIntegers;
extern const IntegerKernels kPortableIntegers;

extern const Bfloat16Kernels kAvx512Bfloat16;

extern const MatrixKernels kAmxMatrices;

struct InstructionSet {
  std::string_view name;
  const FloatKernels* floats;
  const IntegerKernels* integers;
  const Bfloat16Kernels* bfloat16 = nullptr;
  const MatrixKernels* matrices = nullptr;
};

// An empty name gives the set in use.
const InstructionSet& find_instruction_set(std::string_view name);

}  // namespace needlefish::cpu
