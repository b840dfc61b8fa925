// Turns sums into y. It works on quads: four neighbouring channels of a row.

layout(binding = kOutputBinding, std430) buffer OutputWords { uint output_words[]; };
layout(binding = kOutputBinding, std430) buffer OutputPairs { uvec2 output_pairs[]; };
layout(binding = kOutputBinding, std430) buffer OutputVectors { vec4 output_vectors[]; };
layout(binding = kVectorBinding, std430) restrict readonly buffer Bias { uint bias[]; };
layout(binding = kResidualBinding, std430) restrict readonly buffer Residual { uint residual[]; };
layout(binding = kTokensBinding, std430) restrict readonly buffer Tokens { Grid tokens[]; };
layout(binding = kStatusBinding, std430) restrict buffer Status { uint met_nan; };

// The exponential is never above 1, so nothing overflows.
float sigmoid(float value) {
  const float small = exp(-abs(value));
  return (value < 0 ? small : 1.0) / (1 + small);
}

// Formula 7.1.26 of Abramowitz and Stegun gives erfc to within 1.5e-7.
float normal_distribution(float value) {
  const float z = abs(value) * sqrt(0.5);
  const float t = 1 / (1 + 0.3275911 * z);
  const float last_terms = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
  const float series = t * (0.254829592 + t * (-0.284496736 + t * last_terms));
  const float tail = 0.5 * series * exp(-z * z);
  return value < 0 ? tail : 1 - tail;
}

float activate(float value) {
  if (p.function == kIdentity || is_nan(value)) return value;
  if (p.function == kRelu) return max(value, 0.0);
  if (p.function == kSquaredRelu) return value < 0 ? 0.0 : value * value;
  if (p.function == kGelu) return value * normal_distribution(value);
  float slope = p.function == kSteepSilu ? 1.702 : 1.0;
  if (p.function == kGeluTanh) slope = 1.5957691216 * (1 + 0.044715 * value * value);
  return value * sigmoid(slope * value);
}

float activate_pair(float gate, float up) {
  if (is_nan(gate) || is_nan(up)) return uintBitsToFloat(kNanBits);
  up = clamp(up, -p.gate_limit, p.gate_limit);
  return activate(min(gate, p.gate_limit)) * (p.function == kSteepSilu ? up + 1 : up);
}

float round_to_int8(float value) {
  if (is_nan(value)) atomicOr(met_nan, 1);
  const float code = int8_code(value, p.y_inverse_scale, p.y_zero_point);
  return p.y_type == kInt8 ? code : (code - float(p.y_zero_point)) * p.y_scale;
}

// If other threads own the rest of the word, atomics change this one's bits alone.
void store_word(uint index, uint bits, uint mask) {
  if (mask == ~0u) {
    output_words[index] = bits;
  } else {
    atomicAnd(output_words[index], ~mask);
    atomicOr(output_words[index], bits);
  }
}

// Whether every quad goes to y as it is, in one aligned store.
bool stores_whole_quads() {
  return p.function == kIdentity && !has_option(kIsGated | kHasResidual | kRoundsToInt8) &&
         p.n % 4 == 0;
}

uvec2 narrow_quad(vec4 values, uint type) {
  uvec4 bits;
  [[unroll]] for (uint i = 0; i < 4; ++i) bits[i] = bits_of(values[i], type);
  return bits.xz | (bits.yw << 16);
}

// Each branch has a constant type, so that it rounds its four values side by side.
void store_whole_quad(uint index, vec4 values) {
  if (p.y_type == kFloat16) {
    output_pairs[index] = narrow_quad(values, kFloat16);
  } else if (p.y_type == kBFloat16) {
    output_pairs[index] = narrow_quad(values, kBFloat16);
  } else {
    output_vectors[index] = values;
  }
}

// `channel` counts from the start of the whole weight.
void finish_quad(uint row, uint channel, vec4 values) {
  if (p.preparation != kKeepFloats) values *= tokens[row].scale;
  if (has_option(kHasBias)) {
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      values[i] += READ_ELEMENT(bias, min(channel + i, p.n - 1), p.float_type);
    }
  }
  if (stores_whole_quads()) {
    store_whole_quad((row * p.n + channel) / 4, values);
    return;
  }
  const uint halving = has_option(kIsGated) ? 1 : 0;
  const uint count = min(p.n - channel, 4) >> halving;
  const uint first = row * (p.n >> halving) + (channel >> halving);
  const uint packing = packing_of(p.y_type);
  const uint width = 32 >> packing;
  uint bits = 0;
  uint mask = 0;
  [[dont_unroll]] for (uint index = first; index < first + count; ++index) {
    float value = halving == 0 ? activate(values.x) : activate_pair(values.x, values.y);
    values = halving == 0 ? values.yzww : values.zwww;
    if (has_option(kHasResidual)) value += READ_ELEMENT(residual, index, p.float_type);
    if (has_option(kRoundsToInt8)) value = round_to_int8(value);
    const uint shift = index * width % 32;
    bits |= bits_of(value, p.y_type) << shift;
    mask |= ~0u >> (32 - width) << shift;
    if (shift + width == 32 || index + 1 == first + count) {
      store_word(index >> packing, bits, mask);
      bits = mask = 0;
    }
  }
}

// The sums of the parts are [parts, rows, quads].
uint place_of_sums(uint part, uint row, uint channel) {
  return (part * p.rows + row) * ((p.n + 3) / 4) + channel / 4;
}

// `channel` counts from the first that is bound. A quad outside y is dropped.
void store_quad(uint row, uint channel, vec4 sums) {
  if (row >= p.rows || channel >= p.channels) return;
  if (p.parts == 1) {
    finish_quad(row, p.first_channel + channel, sums);
  } else {
    output_vectors[place_of_sums(gl_WorkGroupID.z, row, p.first_channel + channel)] = sums;
  }
}

// The workgroup's tile, and its part of K. Workgroups that share weights are neighbours, so those
// come from the cache for all but the first.
uint first_row() { return gl_WorkGroupID.x * kTileRows; }
uint first_channel() { return gl_WorkGroupID.y * kTileChannels; }
uint first_run() { return gl_WorkGroupID.z * p.part_runs; }
uint end_run() { return min(first_run() + p.part_runs, p.runs); }
