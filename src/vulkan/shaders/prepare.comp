// Copies x into rows of whole runs, and on the way normalises it, quantises it and spaces out its
// groups, as the layer needs. A workgroup takes one row.
#version 450
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "grids.glsl"

layout(binding = kInputBinding, std430) restrict readonly buffer X { uint x[]; };
layout(binding = kWeightBinding, std430) restrict readonly buffer Weight { uint weight[]; };
layout(binding = kOutputBinding, std430) restrict writeonly buffer Prepared { uint prepared[]; };
layout(binding = kVectorBinding, std430) restrict readonly buffer Norm { uint norm_weight[]; };
layout(binding = kTokensBinding, std430) restrict writeonly buffer Tokens { Grid tokens[]; };
layout(binding = kGridsBinding, std430) restrict readonly buffer Given { Grid given_grids[]; };

shared float squares[kThreads];
// The bits of the largest magnitudes below and above zero. As integers, NaNs are larger still.
shared uint extremes[2];

float norm_factor;

float read_x(uint column) { return READ_ELEMENT(x, gl_WorkGroupID.x * p.k + column, p.x_type); }

float normalized(uint column) {
  if (!has_option(kHasNorm)) return read_x(column);
  return round_to(p.x_type,
                  read_x(column) * norm_factor * READ_ELEMENT(norm_weight, column, p.float_type));
}

void find_norm_factor() {
  const uint thread = gl_LocalInvocationID.x;
  float total = 0;
  for (uint column = thread; column < p.k; column += kThreads) {
    const float value = read_x(column);
    total += value * value;
  }
  squares[thread] = total;
  barrier();
  for (uint others = kThreads / 2; others > 0; others /= 2) {
    if (thread < others) squares[thread] += squares[thread + others];
    barrier();
  }
  norm_factor = inversesqrt(squares[0] / float(p.k) + p.epsilon);
}

void find_extremes() {
  if (gl_LocalInvocationID.x < 2) extremes[gl_LocalInvocationID.x] = 0;
  barrier();
  uvec2 own = uvec2(0);
  for (uint column = gl_LocalInvocationID.x; column < p.k; column += kThreads) {
    const uint bits = floatBitsToUint(normalized(column));
    own = max(own, bits >= kSignBit ? uvec2(bits - kSignBit, 0) : uvec2(0, bits));
  }
  atomicMax(extremes[0], own.x);
  atomicMax(extremes[1], own.y);
  barrier();
}

Grid choose_grid() {
  const uint largest = max(extremes[0], extremes[1]);
  if (p.preparation == kGivenGrid) {
    const uint row = gl_WorkGroupID.x;
    const Grid given =
        Grid(given_grids[row].scale, given_grids[row].inverse, given_grids[row].zero_point);
    // PyTorch holds an infinite value to the last code. A scale of zero has no codes.
    const bool has_inverse = floatBitsToUint(abs(given.inverse)) < kInfinityBits;
    return largest <= kInfinityBits && (has_inverse || p.x_type == kInt8) ? given : nan_grid();
  }
  if (largest >= kInfinityBits) return nan_grid();
  if (p.preparation == kStoredGrid) {
    return grid_of(uintBitsToFloat(weight[p.input_grid_at]), int(weight[p.input_grid_at + 1]));
  }
  const float low = -uintBitsToFloat(extremes[0]);
  const float high = uintBitsToFloat(extremes[1]);
  if (p.preparation == kSymmetricRange) return symmetric_grid(low, high);
  return p.preparation == kPt2eRange ? pt2e_grid(low, high, p.x_type) : asymmetric_grid(low, high);
}

// Padding stands for zero.
float prepared_value(uint position, Grid grid) {
  uint column = position;
  if (p.group_positions != p.group_columns) {
    const uint place = position % p.group_positions;
    column = place < p.group_columns ? position / p.group_positions * p.group_columns + place : p.k;
  }
  if (column >= p.k || is_nan(grid.scale)) return float(grid.zero_point);
  const float value = normalized(column);
  if (p.preparation == kKeepFloats || p.x_type == kInt8) return value;
  if (p.preparation == kPt2eRange) return pt2e_code(value, grid);
  return int8_code(value, grid.inverse, grid.zero_point);
}

void main() {
  const uint row = gl_WorkGroupID.x;
  if (has_option(kHasNorm)) find_norm_factor();
  Grid grid = Grid(1, 1, 0);
  uint type = p.x_type;
  if (p.preparation != kKeepFloats) {
    find_extremes();
    grid = choose_grid();
    type = kInt8;
    if (gl_LocalInvocationID.x == 0) {
      tokens[row].scale = grid.scale;
      tokens[row].zero_point = grid.zero_point;
    }
  }

  const uint packing = packing_of(type);
  const uint words = p.runs * kRunInputs >> packing;
  for (uint word = gl_LocalInvocationID.x; word < words; word += kThreads) {
    uint bits = 0;
    for (uint i = 0; i < 1u << packing; ++i) {
      bits |= bits_of(prepared_value((word << packing) + i, grid), type) << (i * (32 >> packing));
    }
    prepared[row * words + word] = bits;
  }
}
