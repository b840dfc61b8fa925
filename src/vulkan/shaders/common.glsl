// The constants and number formats of every shader.
//
// Drivers differ, so the shaders keep to four rules. A workgroup has one dimension. Only
// matrix.comp uses subgroups, and the host tells it how many there are. No thread returns before a
// barrier. Buffers are read and written in words of 32 bits or more, so they need no extension.
#extension GL_EXT_control_flow_attributes : require

#include "interface.h"

layout(local_size_x_id = kThreadsId) in;
#define kThreads gl_WorkGroupSize.x

// Weights of 16 or 32 bits are floats, of kScaleType.
layout(constant_id = kWeightBitsId) const uint kWeightBits = 4;
layout(constant_id = kScaleTypeId) const uint kScaleType = kFloat16;
layout(constant_id = kHasZeroPointsId) const bool kHasZeroPoints = false;
// A piece is the part of a run that has one scale. A run has one or two.
layout(constant_id = kPiecesId) const uint kPieces = 1;
layout(constant_id = kXTypeId) const uint kXType = kFloat16;

// These are the fields of a Tiling, in vulkan/tiling.h.
layout(constant_id = kTileRowsId) const uint kTileRows = 16;
layout(constant_id = kTileChannelsId) const uint kTileChannels = 16;
layout(constant_id = kWorkerRowsId) const uint kWorkerRows = 16;
layout(constant_id = kWorkerChannelsId) const uint kWorkerChannels = 16;
layout(constant_id = kStageRunsId) const uint kStageRuns = 1;
layout(constant_id = kDepthId) const uint kDepth = 1;

layout(push_constant, std430) uniform PushConstants { Parameters p; };

bool has_option(uint option) { return (p.options & option) != 0; }

const uint kSignBit = 0x80000000u;
const uint kInfinityBits = 0x7F800000u;
const uint kNanBits = 0x7FC00000u;

// A compiler may assume that no float is NaN, and so drop isnan(). It must keep a test of the bits.
bool is_nan(float value) { return (floatBitsToUint(value) & ~kSignBit) > kInfinityBits; }

// The base-2 logarithm of the number of elements in a word.
uint packing_of(uint type) { return type == kFloat32 ? 0 : type == kInt8 ? 2 : 1; }

// Element `index` of an array, from the word that holds it.
float element_of(uint word, uint index, uint type) {
  if (type == kFloat32) return uintBitsToFloat(word);
  if (type == kInt8) return float(bitfieldExtract(int(word), int(index % 4 * 8), 8));
  if (type == kBFloat16) return uintBitsToFloat(index % 2 == 0 ? word << 16 : word & 0xFFFF0000u);
  const vec2 pair = unpackHalf2x16(word);
  return index % 2 == 0 ? pair.x : pair.y;
}

#define READ_ELEMENT(words, index, type) element_of(words[(index) >> packing_of(type)], index, type)

// Some drivers' roundEven rounds ties away from zero. Half of a tie is no tie.
float round_even(float value) {
  const float nearest = roundEven(value);
  return abs(nearest - value) == 0.5 ? 2 * roundEven(0.5 * value) : nearest;
}

// Rounds to nearest even. Some devices' packHalf2x16 rounds towards zero.
uint float16_bits(float value) {
  const uint magnitude = floatBitsToUint(value) & ~kSignBit;
  uint narrow = (magnitude - ((127 - 15) << 23) + 0x0FFF + ((magnitude >> 13) & 1)) >> 13;
  if (magnitude >= (127 + 16) << 23) narrow = magnitude > kInfinityBits ? 0x7E00 : 0x7C00;
  if (magnitude < (127 - 14) << 23) narrow = uint(round_even(abs(value) * float(1 << 24)));
  return ((floatBitsToUint(value) >> 16) & 0x8000) | narrow;
}

// The inverse of element_of, in the low bits. An int8 is a whole number already.
uint bits_of(float value, uint type) {
  const uint bits = floatBitsToUint(value);
  if (type == kFloat32) return bits;
  if (type == kInt8) return uint(int(value)) & 0xFF;
  if (type == kFloat16) return float16_bits(value);
  return (is_nan(value) ? kNanBits : bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

float round_to(uint type, float value) { return element_of(bits_of(value, type), 0, type); }

float int8_code(float value, float inverse_scale, int zero_point) {
  precise const float steps = value * inverse_scale;
  return clamp(round_even(steps) + float(zero_point), -128.0, 127.0);
}
