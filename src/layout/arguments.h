// What kernels are given at run time.
#pragma once

#include "layout/base.h"
#include "layout/kernel_config.h"
#include "layout/tile_grid.h"
#include "layout/token_scale.h"

namespace needlefish::layout {

inline constexpr int kMostParts = 8;

// The arrays of a weight are those of expert 0, and the others' follow at a stride.
struct Experts {
  const int* offsets;  // Where each one's rows end. Null if there is only a weight.
  int count;
  i64 stride;  // In bytes.

  template <class T>
  constexpr const T* array(const T* first, int expert) const {
    // NOLINTBEGIN(bugprone-casting-through-void): constexpr rules out reinterpret_cast.
    return static_cast<const T*>(static_cast<const void*>(
        static_cast<const u8*>(static_cast<const void*>(first)) + expert * stride));
    // NOLINTEND(bugprone-casting-through-void)
  }
};

struct LinearArguments {
  const u8* records;
  // fp32, for each channel of each strip, padding included. A foreign weight has no padding, and
  // its scales have x's type if that has 16 bits.
  const void* channel_scales;
  const u32* channel_extras;  // Likewise; see Sections.
  const u32* strip_traits;    // Null if the layout has none.
  const u8* x;                // Rows are contiguous and aligned to 16 bytes.
  const float* x_scales;      // [m]
  const int* x_zero_points;   // [m]
  const u8* x_tails;          // [record][x_tails_pitch(m)] of x_tail_bytes().
  const u16* bias;            // [expert][n]. May be null.
  const u16* residual;        // As y.
  u16* y;
  float* y_scales;  // If y is quantised: as x_tails has them. y then has a byte for each output.
  i64 x_stride;     // In bytes.
  int m;
  int n;
  int k;
  int strip_records;
  TileGrid grid;
  // The mma loop can split K between blocks. Each then writes its 32-bit sums, [part][m][n rounded
  // up to even], and add_parts() makes y of them.
  int parts;
  void* partial_results;
  // Set if no kernel that may still be running writes the weights or the experts' offsets. They can
  // then be read while x is being made.
  bool weights_are_ready;
  bool rereads_weights;  // Later tiles read each weight again, so it should stay in L2 for them.
  Experts experts;
  ForeignWeight foreign;  // Stands in for the records.
};

// That is known only for experts, and for a quantised or normalised x. Others need no code for it.
// After a norm, the largest tiles do without: their producer has no registers to spare.
constexpr bool weights_are_ready(Tiling tiling, Operands operands, const LinearArguments& args) {
  if (operands.follows_norm) return !moves_registers(tiling, operands);
  const bool may_be = operands.is_grouped || operands.token_parameters != TokenParameters::kNone;
  return may_be && args.weights_are_ready;
}

// This many stages of the wgmma loop then get their weights early. With more, the first copy of x
// would wait behind them all.
inline constexpr int kEarlyStages = 2;

// This names one record of a weight, or of one expert's weight.
struct RecordIndex {
  int strip;
  int record;
  int expert;
};

constexpr u32 traits_of_strip(const LinearArguments& args, int strip, int expert) {
  return args.strip_traits == nullptr ? 0 : args.experts.array(args.strip_traits, expert)[strip];
}

constexpr int x_tails_pitch(int m) { return round_up(m, 4); }  // Copies move 16 bytes.

// An encoded CUtensorMap.
struct alignas(64) TensorMap {
  u8 bytes[128];  // NOLINT(modernize-avoid-c-arrays): device code has no std::array.
};

// All have swizzled boxes, 128 bytes wide or, for a compressed x or a gated y, 64.
struct TensorMaps {
  TensorMap x;
  // A last, partial tile has a box of only its own rows, because TMA is slow to fill zeros.
  TensorMap last_x;
  TensorMap y;  // Only if the output is staged and its rows are aligned to 16 bytes.
};

// Only kernels that need these declare them, since parameters cost time to launch.
struct ForeignMaps : TensorMaps {
  TensorMap planes[kPlanes];  // NOLINT(modernize-avoid-c-arrays): device code has no std::array.
};

inline constexpr int kHelperThreads = 256;  // In a block of prepare(), add_parts() and the like.
inline constexpr int kPrepareVector = 8;    // The elements that a thread writes at once.

inline constexpr u16 kNanInEitherType = 0x7fff;

// Rows of x, with their columns in the packed order: position p has column source_column[p], or
// zero where there is no such column.
struct SourceRows {
  const void* x;
  const int* source_column;  // Null stands for the identity.
  i64 row_stride;
  i64 column_stride;
  int m;
  int k;
  int vectors;      // Of positions, in a row.
  Experts experts;  // Each has its own source columns and static scale.
  u16 absent = 0;   // What a column outside x reads: padding, unless the caller gave the columns.
};

struct Norm {
  const u16* weight;  // In x's own order of columns.
  float epsilon;
};

// The quantiser and the norm give each row a block, whose threads keep it in registers.
inline constexpr int kMostRowThreads = 1024;
inline constexpr int kHeldVectors = 8;  // By each thread.
inline constexpr int kMostHeldVectors = kMostRowThreads * kHeldVectors;

struct PrepareArguments {
  SourceRows rows;
  u8* prepared;
  i64 pitch;            // In bytes.
  bool through_shared;  // Needs rows of whole, aligned vectors that fit in shared memory.
  Norm norm{};          // Only normalize() reads this.
};

// A choice is one token at one expert, and becomes a row of both layers of a block.
struct Routes {
  const i64* indices;  // [token][choice]
  int choices;         // Of a token.
  int experts;
  int* offsets;  // [expert]
  int* places;   // [token][choice]: among the rows of its expert.
  int* rows;     // [token][choice]: among all rows.
};

// What becomes of the two smaller values of each quad.
enum class Pruning : u8 { kNone, kZeroes, kCompresses };

// What quantize() is compiled for.
struct Quantizer {
  Element source = Element::kBFloat16;  // kNone if x is codes already, and is only rearranged.
  TokenCode code = TokenCode::kInt8;
  TokenParameters parameters = TokenParameters::kScale;
  bool is_static = false;
  bool widens = false;     // Writes fp16 values, less the zero point, in place of codes.
  bool is_regular = true;  // Rows, in and out, are whole, aligned vectors in the same order.
  bool squared_relu = false;
  Pruning pruning = Pruning::kNone;
  bool unpacks = false;  // The codes that x is are two to a byte, the first in the low half.
  bool gathers = false;  // A block takes one choice of a token, and writes it to that choice's row.
  bool normalizes = false;
};

struct QuantizeArguments {
  SourceRows rows;
  const TokenScale* static_scale;
  const float* given_scales;  // If x is codes.
  int given_token_step;       // Between those scales.
  int given_group_step;
  const int* given_zero_points;
  u8* codes;
  i64 pitch;  // In bytes.
  float* scales;
  int token_step;  // Between scales.
  int group_step;
  int* zero_points;
  u8* metadata;  // As x_tails has them.
  Routes routes;
  Norm norm;
  bool streams_x;  // If so, x leaves L2 before its codes do.
};

inline constexpr int kRouterThreads = 1024;
inline constexpr int kMostExperts = 4096;

struct RoutingArguments {
  SourceRows x;
  Routes routes;
  const void* weights;
  i64 weights_row_stride;
  i64 weights_column_stride;
  Element weights_type;
  u8* gathered;        // x, by the rows of its choices.
  i64 gathered_pitch;  // In bytes.
  const u16* outputs;  // [row][n]
  u16* y;
  int n;
};

}  // namespace needlefish::layout
