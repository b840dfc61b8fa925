// The product for a few rows, whose time is that of reading the weight.
//
// Neighbouring threads, the lanes, read neighbouring channels, so their 16-byte loads fill whole
// cache lines. The rest of the workgroup splits K into slices. A thread asks for kStageRuns runs of
// each of its channels before it uses any, and decodes them in registers.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_spirv_intrinsics : require

#define OPERAND_LOOP [[unroll]]

#include "common.glsl"
#include "epilogue.glsl"
#include "weights.glsl"
#include "x_reader.glsl"

#include "run_product.glsl"

const uint kLanes = kTileChannels / kWorkerChannels;
const uint kSlices = kThreads / kLanes;
const uint kTileSums = kTileRows * kTileChannels;
const uint kTeams = kSlices < 8 ? kSlices : 8;

shared float slice_sums[kSlices * kTileSums];

Run stage[kStageRuns][kWorkerChannels];
uint stage_start;

uint run_in_k(uint run) { return stage_start + run * kSlices; }

uvec4 weight_operand(uint run, uint channel, uint operand) {
  return decode_operand(stage[run][channel], operand);
}

uvec4 x_operand(uint run, uint row, uint operand) {
  return fetch_x_operand(first_row() + row, run_in_k(run), operand);
}

float piece_scale(uint run, uint channel, uint piece) {
  return scale_of(stage[run][channel], piece);
}

int piece_zero_point(uint run, uint channel, uint piece) {
  return leftover_zero_point(stage[run][channel], piece);
}

void main() {
  const uint thread = gl_LocalInvocationID.x;
  const uint lane = thread % kLanes;
  const uint slice = thread / kLanes;
  const uint end = end_run();

  start_sums(first_row(), 1);
  for (stage_start = first_run() + slice; stage_start < end; stage_start += kStageRuns * kSlices) {
    [[unroll]] for (uint run = 0; run < kStageRuns; ++run) {
      [[unroll]] for (uint c = 0; c < kWorkerChannels; ++c) {
        stage[run][c] = fetch_run(first_channel() + c * kLanes + lane, run_in_k(run));
      }
    }
    [[unroll]] for (uint run = 0; run < kStageRuns; ++run) add_run(run, run_in_k(run) < end);
  }

  [[unroll]] for (uint r = 0; r < kWorkerRows; ++r) {
    [[unroll]] for (uint c = 0; c < kWorkerChannels; ++c) {
      slice_sums[slice * kTileSums + r * kTileChannels + c * kLanes + lane] = sums[r][c];
    }
  }
  barrier();

  // The slices are added in a fixed order, so results repeat bit for bit. Teams of threads first add
  // a few each, which shortens the chain of additions.
  for (uint i = thread; i < kTeams * kTileSums; i += kThreads) {
    float total = 0;
    [[unroll]] for (uint other = 0; other < kSlices; other += kTeams) {
      total += slice_sums[other * kTileSums + i];
    }
    slice_sums[i] = total;
  }
  barrier();

  for (uint i = 4 * thread; i < kTileSums; i += 4 * kThreads) {
    vec4 quad = vec4(0);
    [[unroll]] for (uint team = 0; team < kTeams; ++team) {
      [[unroll]] for (uint c = 0; c < 4; ++c) quad[c] += slice_sums[team * kTileSums + i + c];
    }
    store_quad(first_row() + i / kTileChannels, first_channel() + i % kTileChannels, quad);
  }
}
