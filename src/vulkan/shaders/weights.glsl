// Fetches a packed weight, and decodes it for each kind of product. vulkan/packed_layout.h has the
// layout. Callers unroll their loops, so that every index into a Run is a constant.

layout(binding = kWeightBinding, std430) restrict readonly buffer WeightVectors {
  uvec4 weight_vectors[];
};
layout(binding = kWeightBinding, std430) restrict readonly buffer WeightWords {
  uint weight_words[];
};

const bool kIsQuantized = kWeightBits <= 8;
const uint kWordCodes = 32 / kWeightBits;
const uint kPieceInputs = kRunInputs / kPieces;

// One channel's run, as it is stored. Nothing is decoded yet, so a thread that fetches one need not
// wait for it. The compiler drops the entries that a scheme leaves unused.
struct Run {
  uvec4 codes[8];
  uint scales[2];
  uint zero_points[2];
  uint place;  // Of the channel, in its panel.
};

uint panel_of(uint channel) { return channel / kPanelChannels * p.panel_words; }

// A tile may reach past the last channel or run. It gets that one again, and ignores the result.
Run fetch_run(uint channel, uint run) {
  channel = min(channel, p.channels - 1);
  run = min(run, p.runs - 1);
  const uint panel = panel_of(channel);
  const uint vectors = kWeightBits / 4;
  Run fetched;
  fetched.place = channel % kPanelChannels;
  [[unroll]] for (uint i = 0; i < vectors; ++i) {
    fetched.codes[i] =
        weight_vectors[panel / 4 + (run * vectors + i) * kPanelChannels + fetched.place];
  }
  [[unroll]] for (uint piece = 0; piece < kPieces; ++piece) {
    const uint slot = (run * kRunInputs + piece * kPieceInputs) >> p.slot_shift;
    const uint index = slot * kPanelChannels + fetched.place;
    if (kIsQuantized) {
      fetched.scales[piece] = weight_words[panel + p.scales_at + (index >> packing_of(kScaleType))];
    }
    if (kHasZeroPoints) {
      fetched.zero_points[piece] = weight_words[panel + p.zero_points_at + index / 4];
    }
  }
  return fetched;
}

float scale_of(const Run run, uint piece) {
  return kIsQuantized ? element_of(run.scales[piece], run.place, kScaleType) : 1.0;
}

uint zero_point_of(const Run run, uint piece) {
  if (!kHasZeroPoints) return 1u << (kWeightBits - 1);
  return bitfieldExtract(run.zero_points[piece], int(run.place % 4 * 8), 8);
}

#define WORD_OF(run, index) run.codes[(index) / 4][(index) % 4]

// Hides a constant from the compiler. NVIDIA's instructions hold only one constant each, so
// (word & mask) | exponent is a single instruction only if the exponent stays in a register.
uint in_register(uint constant) { return constant * p.one; }

// Four inputs as float32, less their zero point but not yet scaled.
vec4 decode_floats(const Run run, uint vector) {
  const uint zero_point = zero_point_of(run, vector * 4 / kPieceInputs);
  vec4 values;
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    const uint position = vector * 4 + i;
    const uint word = WORD_OF(run, position / kWordCodes);
    if (kIsQuantized) {
      // Converting an integer is slow. So the code stays where it is in its half of the word, under
      // the exponent that gives its lowest bit a value of 1.
      const uint shift = position % kWordCodes / 2 * kWeightBits;
      const uint exponent = (127 + 23 - shift) << 23;
      const uint code = (word >> (i % 2 * 16)) & (((1u << kWeightBits) - 1) << shift);
      precise const float value = uintBitsToFloat(in_register(exponent) | code) -
                                  uintBitsToFloat(exponent | (zero_point << shift));
      values[i] = value;
    } else {
      values[i] = element_of(word, i, kScaleType);
    }
  }
  return values;
}

// Sixteen inputs as int8, less their zero point but for leftover_zero_point().
uvec4 decode_int8s(const Run run, uint vector) {
  if (kWeightBits == 8) return run.codes[vector] ^ 0x80808080u;
  const uint first = WORD_OF(run, 2 * vector);
  const uint second = WORD_OF(run, 2 * vector + 1);
  const uvec4 codes = uvec4(first, first >> 4, second, second >> 4) & 0x0F0F0F0Fu;
  // With 128 added to each byte, none borrows from its neighbour.
  const uint offsets = (128 - zero_point_of(run, vector * 16 / kPieceInputs)) * 0x01010101u;
  return (codes + offsets) ^ 0x80808080u;
}

// The difference of two 8-bit codes does not fit in an int8.
const bool kLeavesZeroPoint = kWeightBits == 8 && kHasZeroPoints;

int leftover_zero_point(const Run run, uint piece) {
  return kLeavesZeroPoint ? int(zero_point_of(run, piece)) - 128 : 0;
}

#ifdef USES_FLOAT16
// A power of two. In multiples of it, the channel's weights are well inside float16's range.
float unit_of(uint channel) {
  channel = min(channel, p.channels - 1);
  return uintBitsToFloat(weight_words[panel_of(channel) + p.units_at + channel % kPanelChannels]);
}

// Eight inputs as float16, scaled, in multiples of `unit`.
uvec4 decode_halves(const Run run, uint vector, float unit) {
  if (!kIsQuantized) return run.codes[vector];
  const uint piece = vector * 8 / kPieceInputs;
  const float inverse_unit = uintBitsToFloat((254u << 23) - floatBitsToUint(unit));
  const float scale = scale_of(run, piece) * inverse_unit;
  // Only a float32 scale has more bits than a float16. The mask keeps as many as fit.
  const float high = uintBitsToFloat(floatBitsToUint(scale) & 0xFFFFE000u);
  const f16vec2 high_scales = f16vec2(high);
  const f16vec2 low_scales = f16vec2(scale - high);

  const uint kTwice = 0x00010001u;
  uvec4 pairs;
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    // As in decode_floats, but a code stays only where it is in its byte.
    const uint position = vector * 8 + 2 * i;
    const uint place = position % kWordCodes / 2 * kWeightBits;
    const uint shift = place % 8;
    const uint exponents = ((15 + 10 - shift) << 10) * kTwice;
    const uint mask = (((1u << kWeightBits) - 1) << shift) * kTwice;
    const uint codes = (WORD_OF(run, position / kWordCodes) >> (place - shift)) & mask;
    const uint zero_points = (zero_point_of(run, piece) << shift) * kTwice;
    precise const f16vec2 steps =
        unpackFloat2x16(in_register(exponents) | codes) - unpackFloat2x16(exponents | zero_points);
    pairs[i] = packFloat2x16(kScaleType == kFloat32 ? fma(steps, high_scales, steps * low_scales)
                                                    : steps * high_scales);
  }
  return pairs;
}
#endif
