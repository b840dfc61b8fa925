// The product for many rows of float16, on cooperative matrices.
//
// The workgroup decodes kStageRuns runs of its tile to float16 in shared memory, and each subgroup
// multiplies its own rows and channels from there. The next stage is on its way to the registers
// meanwhile. Each weight is rounded to float16, and the sums are float32.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require

#define USES_FLOAT16

#include "common.glsl"
#include "epilogue.glsl"
#include "weights.glsl"
#include "x_reader.glsl"

// A fragment is a matrix of the size that the device multiplies.
layout(constant_id = kFragmentRowsId) const uint kFragmentRows = 16;
layout(constant_id = kFragmentChannelsId) const uint kFragmentChannels = 16;
layout(constant_id = kFragmentInputsId) const uint kFragmentInputs = 16;

#define XFragment \
  coopmat<float16_t, gl_ScopeSubgroup, kFragmentRows, kFragmentInputs, gl_MatrixUseA>
#define WeightFragment \
  coopmat<float16_t, gl_ScopeSubgroup, kFragmentInputs, kFragmentChannels, gl_MatrixUseB>
#define SumFragment \
  coopmat<float, gl_ScopeSubgroup, kFragmentRows, kFragmentChannels, gl_MatrixUseAccumulator>

const uint kDown = kWorkerRows / kFragmentRows;  // A subgroup's fragments, down and across y.
const uint kAcross = kWorkerChannels / kFragmentChannels;
const uint kSubgroupsAcross = kTileChannels / kWorkerChannels;
const uint kSubgroups = kSubgroupsAcross * (kTileRows / kWorkerRows);
const uint kFragmentQuads = kFragmentRows * kFragmentChannels / 4;

// A vector is eight float16s.
const uint kRunVectors = kRunInputs / 8;
const uint kStageVectors = kStageRuns * kRunVectors;
const uint kPitch = kStageVectors + 1;  // An odd pitch spreads the rows over the banks.
const uint kWeightItems = kTileChannels * kStageRuns;
const uint kXItems = kTileRows * kStageVectors;
const uint kWeightFetches = (kWeightItems + kThreads - 1) / kThreads;
const uint kXFetches = (kXItems + kThreads - 1) / kThreads;

shared uvec4 x_tile[kTileRows * kPitch];
shared uvec4 weight_tile[kTileChannels * kPitch];
shared float fragment_sums[kSubgroups * kFragmentQuads * 4];
shared float units[kTileChannels];

Run fetched_weights[kWeightFetches];
uvec4 fetched_x[kXFetches];
SumFragment sums[kDown * kAcross];

uint item_of(uint fetch) { return fetch * kThreads + gl_LocalInvocationID.x; }

// The test is a constant if every thread has as many items.
bool is_among(uint item, uint items) { return items % kThreads == 0 || item < items; }

uint row_of_subgroup(uint subgroup) { return subgroup / kSubgroupsAcross * kWorkerRows; }
uint channel_of_subgroup(uint subgroup) { return subgroup % kSubgroupsAcross * kWorkerChannels; }

void fetch_stage(uint start) {
  [[unroll]] for (uint i = 0; i < kWeightFetches; ++i) {
    const uint item = item_of(i);
    if (!is_among(item, kWeightItems)) continue;
    fetched_weights[i] =
        fetch_run(first_channel() + item % kTileChannels, start + item / kTileChannels);
  }
  [[unroll]] for (uint i = 0; i < kXFetches; ++i) {
    const uint item = item_of(i);
    if (!is_among(item, kXItems)) continue;
    fetched_x[i] = fetch_x(first_row() + item / kStageVectors,
                           start + item % kStageVectors / kRunVectors, item % kRunVectors);
  }
}

// Only the first `runs` of the stage lie in this workgroup's part of K, so x is zero in the rest.
void share_stage(uint runs) {
  [[unroll]] for (uint i = 0; i < kWeightFetches; ++i) {
    const uint item = item_of(i);
    if (!is_among(item, kWeightItems)) continue;
    const uint channel = item % kTileChannels;
    const float unit = units[channel];
    [[unroll]] for (uint vector = 0; vector < kRunVectors; ++vector) {
      weight_tile[channel * kPitch + item / kTileChannels * kRunVectors + vector] =
          decode_halves(fetched_weights[i], vector, unit);
    }
  }
  [[unroll]] for (uint i = 0; i < kXFetches; ++i) {
    const uint item = item_of(i);
    if (!is_among(item, kXItems)) continue;
    const uint vector = item % kStageVectors;
    x_tile[item / kStageVectors * kPitch + vector] =
        vector < runs * kRunVectors ? fetched_x[i] : uvec4(0);
  }
}

void multiply_stage() {
  const uint row = row_of_subgroup(gl_SubgroupID);
  const uint channel = channel_of_subgroup(gl_SubgroupID);
  [[unroll]] for (uint vector = 0; vector < kStageVectors; vector += kFragmentInputs / 8) {
    WeightFragment weights[kAcross];
    [[unroll]] for (uint j = 0; j < kAcross; ++j) {
      coopMatLoad(weights[j], weight_tile, (channel + j * kFragmentChannels) * kPitch + vector,
                  kPitch, gl_CooperativeMatrixLayoutColumnMajor);
    }
    [[unroll]] for (uint i = 0; i < kDown; ++i) {
      XFragment x;
      coopMatLoad(x, x_tile, (row + i * kFragmentRows) * kPitch + vector, kPitch,
                  gl_CooperativeMatrixLayoutRowMajor);
      [[unroll]] for (uint j = 0; j < kAcross; ++j) {
        sums[i * kAcross + j] = coopMatMulAdd(x, weights[j], sums[i * kAcross + j]);
      }
    }
  }
}

// Only the driver knows which thread holds which sum, so they pass through shared memory.
void store_fragments(uint fragment) {
  [[unroll]] for (uint i = 0; i < kDown * kAcross; ++i) {
    if (i != fragment) continue;  // A variable index would move `sums` out of the registers.
    coopMatStore(sums[i], fragment_sums, gl_SubgroupID * kFragmentQuads * 4, kFragmentChannels,
                 gl_CooperativeMatrixLayoutRowMajor);
  }
  barrier();
  for (uint quad = gl_LocalInvocationID.x; quad < kSubgroups * kFragmentQuads; quad += kThreads) {
    const uint subgroup = quad / kFragmentQuads;
    const uint place = quad % kFragmentQuads * 4;
    const uint row =
        row_of_subgroup(subgroup) + fragment / kAcross * kFragmentRows + place / kFragmentChannels;
    const uint channel = channel_of_subgroup(subgroup) + fragment % kAcross * kFragmentChannels +
                         place % kFragmentChannels;
    vec4 values;
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      values[i] = fragment_sums[4 * quad + i] * units[channel + i];
    }
    store_quad(first_row() + row, first_channel() + channel, values);
  }
  barrier();
}

void main() {
  const uint end = end_run();
  fetch_stage(first_run());
  for (uint channel = gl_LocalInvocationID.x; channel < kTileChannels; channel += kThreads) {
    units[channel] = unit_of(first_channel() + channel);
  }
  [[unroll]] for (uint i = 0; i < kDown * kAcross; ++i) sums[i] = SumFragment(0.0);

  for (uint start = first_run(); start < end; start += kStageRuns) {
    barrier();
    share_stage(end - start);
    barrier();
    if (start + kStageRuns < end) fetch_stage(start + kStageRuns);
    multiply_stage();
  }
  [[dont_unroll]] for (uint fragment = 0; fragment < kDown * kAcross; ++fragment) {
    store_fragments(fragment);
  }
}
