// The product for many rows, on any device.
//
// The workgroup decodes kStageRuns runs of its tile into shared memory, and each thread multiplies
// its own rows and channels from there. The next stage's weights are on their way meanwhile.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_spirv_intrinsics : require

#define OPERAND_LOOP [[dont_unroll]]

#include "common.glsl"
#include "epilogue.glsl"
#include "weights.glsl"
#include "x_reader.glsl"

#include "run_product.glsl"

const uint kLanes = kTileChannels / kWorkerChannels;
const uint kRowStride = kTileRows / kWorkerRows;
const uint kStageOperands = kStageRuns * kRunOperands;
const uint kStageFetches = kStageRuns * kTileChannels;
const uint kThreadFetches = (kStageFetches + kThreads - 1) / kThreads;
const uint kXPitch = kStageOperands + 1;  // An odd pitch spreads the rows over the banks.

shared uvec4 x_tile[kTileRows * kXPitch];
shared uvec4 weight_tile[kStageOperands * kTileChannels];
shared float scales[kStageFetches * kPieces];
shared int zero_points[kStageFetches * kPieces];

uint lane() { return gl_LocalInvocationID.x % kLanes; }
uint own_row(uint row) { return gl_LocalInvocationID.x / kLanes + row * kRowStride; }

// A thread's channels are neighbours in y. In shared memory, the lanes' are neighbours instead.
uint own_column(uint channel) { return channel * kLanes + lane(); }
uint channel_of_column(uint column) { return column % kLanes * kWorkerChannels + column / kLanes; }

uvec4 weight_operand(uint run, uint channel, uint operand) {
  return weight_tile[(run * kRunOperands + operand) * kTileChannels + own_column(channel)];
}

uvec4 x_operand(uint run, uint row, uint operand) {
  return x_tile[own_row(row) * kXPitch + run * kRunOperands + operand];
}

float piece_scale(uint run, uint channel, uint piece) {
  return scales[(run * kPieces + piece) * kTileChannels + own_column(channel)];
}

int piece_zero_point(uint run, uint channel, uint piece) {
  return zero_points[(run * kPieces + piece) * kTileChannels + own_column(channel)];
}

Run fetched[kThreadFetches];

void fetch_weights(uint start) {
  [[unroll]] for (uint i = 0; i < kThreadFetches; ++i) {
    const uint item = i * kThreads + gl_LocalInvocationID.x;
    if (item >= kStageFetches) continue;
    fetched[i] = fetch_run(first_channel() + channel_of_column(item % kTileChannels),
                           start + item / kTileChannels);
  }
}

void share_weights() {
  [[unroll]] for (uint i = 0; i < kThreadFetches; ++i) {
    const uint item = i * kThreads + gl_LocalInvocationID.x;
    if (item >= kStageFetches) continue;
    const uint run = item / kTileChannels;
    const uint column = item % kTileChannels;
    [[unroll]] for (uint operand = 0; operand < kRunOperands; ++operand) {
      weight_tile[(run * kRunOperands + operand) * kTileChannels + column] =
          decode_operand(fetched[i], operand);
    }
    [[unroll]] for (uint piece = 0; piece < kPieces; ++piece) {
      const uint index = (run * kPieces + piece) * kTileChannels + column;
      scales[index] = scale_of(fetched[i], piece);
      if (kLeavesZeroPoint) zero_points[index] = leftover_zero_point(fetched[i], piece);
    }
  }
}

void share_x(uint start) {
  for (uint item = gl_LocalInvocationID.x; item < kTileRows * kStageOperands; item += kThreads) {
    const uint row = item / kStageOperands;
    const uint operand = item % kStageOperands;
    x_tile[row * kXPitch + operand] =
        fetch_x_operand(first_row() + row, start + operand / kRunOperands, operand % kRunOperands);
  }
}

// Indexing `sums` by a variable would move it out of the registers.
vec4 quad_of(uint row, uint channel) {
  vec4 quad = vec4(0);
  [[unroll]] for (uint r = 0; r < kWorkerRows; ++r) {
    [[unroll]] for (uint c = 0; c < kWorkerChannels; ++c) {
      quad[c % 4] = r == row && c / 4 * 4 == channel ? sums[r][c] : quad[c % 4];
    }
  }
  return quad;
}

void main() {
  const uint end = end_run();
  start_sums(first_row() + own_row(0), kRowStride);
  fetch_weights(first_run());
  for (uint start = first_run(); start < end; start += kStageRuns) {
    share_x(start);
    share_weights();
    barrier();
    fetch_weights(start + kStageRuns);
    for (uint run = 0; run < min(kStageRuns, end - start); ++run) add_run(run, true);
    barrier();
  }

  [[dont_unroll]] for (uint i = 0; i < kWorkerRows * kWorkerChannels; i += 4) {
    const uint row = i / kWorkerChannels;
    const uint channel = i % kWorkerChannels;
    store_quad(first_row() + own_row(row), first_channel() + lane() * kWorkerChannels + channel,
               quad_of(row, channel));
  }
}
