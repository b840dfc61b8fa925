// What the host and the shaders must agree on. This file is both C++ and GLSL.
#ifndef NEEDLEFISH_VULKAN_SHADERS_INTERFACE_H
#define NEEDLEFISH_VULKAN_SHADERS_INTERFACE_H

#ifdef __cplusplus
#include <cstdint>

namespace needlefish::vulkan::shader {

using uint = std::uint32_t;
#endif

// vulkan/packed_layout.h explains these two.
const uint kPanelChannels = 16;
const uint kRunInputs = 32;

// The types of elements. The first three are those of FloatType.
const uint kFloat32 = 0;
const uint kFloat16 = 1;
const uint kBFloat16 = 2;
const uint kInt8 = 3;

// Every shader has the same storage buffers.
const uint kInputBinding = 0;
const uint kWeightBinding = 1;
const uint kOutputBinding = 2;
const uint kVectorBinding = 3;  // The bias, or the norm's weight.
const uint kResidualBinding = 4;
const uint kTokensBinding = 5;
const uint kGridsBinding = 6;
const uint kStatusBinding = 7;
const uint kBindings = 8;

// The numbers of the specialisation constants. common.glsl says what they mean.
const uint kThreadsId = 0;
const uint kWeightBitsId = 1;
const uint kScaleTypeId = 2;
const uint kHasZeroPointsId = 3;
const uint kPiecesId = 4;
const uint kXTypeId = 5;
const uint kTileRowsId = 6;
const uint kTileChannelsId = 7;
const uint kWorkerRowsId = 8;
const uint kWorkerChannelsId = 9;
const uint kStageRunsId = 10;
const uint kFragmentRowsId = 11;
const uint kFragmentChannelsId = 12;
const uint kFragmentInputsId = 13;
const uint kDepthId = 14;
const uint kConstants = 15;

// How prepare.comp turns a row of x into what the products read.
const uint kKeepFloats = 0;
const uint kSymmetricRange = 1;
const uint kAsymmetricRange = 2;
const uint kStoredGrid = 3;  // The weight holds the scale and zero point.
const uint kPt2eRange = 4;
const uint kGivenGrid = 5;  // Each row has a Grid. An x that is int8 already is only copied.

// An activation is one of these functions, of each channel or of the gate in a pair of them.
const uint kIdentity = 0;
const uint kRelu = 1;
const uint kSquaredRelu = 2;
const uint kSilu = 3;
const uint kGelu = 4;
const uint kGeluTanh = 5;
const uint kSteepSilu = 6;  // gate * sigmoid(1.702 gate), which multiplies up + 1.

// The bits of Parameters::options.
const uint kHasNorm = 1;
const uint kHasBias = 2;
const uint kHasResidual = 4;
const uint kIsGated = 8;
const uint kRoundsToInt8 = 16;

// An int8 code stands for (code - zero_point) * scale.
struct Grid {
  float scale;
  float inverse;  // Of the scale. The host works it out, because a device divides less exactly.
  int zero_point;
};

// The push constants. Places in a panel count words of 32 bits.
struct Parameters {
  uint rows;
  uint n;
  uint k;
  uint runs;
  uint part_runs;      // The runs that one workgroup sums.
  uint parts;          // With more than one, a product writes sums for add_parts.comp, and not y.
  uint first_channel;  // This and the next describe the panels that are bound.
  uint channels;

  uint panel_words;
  uint scales_at;
  uint zero_points_at;
  uint units_at;
  uint input_grid_at;
  uint slot_shift;  // A position, shifted right by this, is the number of its slot.
  uint group_columns;
  uint group_positions;

  uint options;
  uint x_type;      // Of x, before it is prepared.
  uint float_type;  // Of the bias, the residual and the norm's weight.
  uint y_type;
  uint preparation;
  float epsilon;
  uint function;
  float gate_limit;  // The gate is held below it, and up within plus and minus it.
  float y_scale;
  float y_inverse_scale;
  int y_zero_point;

  uint one;  // See in_register, in weights.glsl.
};

#ifdef __cplusplus
static_assert(sizeof(Parameters) <= 128, "Some devices take no more push constants.");

}  // namespace needlefish::vulkan::shader
#endif

#endif
