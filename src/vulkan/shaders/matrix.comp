// The product for many rows of float16, on cooperative matrices.
//
// The workgroup decodes kStageRuns runs of its tile to float16 in shared memory, and each subgroup
// multiplies its own rows and channels from there. The next kDepth stages are on their way to the
// registers meanwhile. Each weight is rounded to float16, and the sums are float32.
//
// Shared memory holds one stage only. A second was slower on an H100, where it left room for fewer
// workgroups or forced shorter stages.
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

// `tiles` holds a stage's rows of x, and then its channels. At the end, sums take their place.
const uint kWeightsAt = kTileRows * kPitch;
const uint kStagedVectors = kWeightsAt + kTileChannels * kPitch;
const uint kSumVectors = kSubgroups * kFragmentQuads;

shared uvec4 tiles[kStagedVectors > kSumVectors ? kStagedVectors : kSumVectors];
shared float units[kTileChannels];

// A slot holds one stage. Its number must be a constant, or these would leave the registers.
Run fetched_weights[kDepth][kWeightFetches];
uvec4 fetched_x[kDepth][kXFetches];
float fetched_units[kWeightFetches];
SumFragment sums[kDown * kAcross];

uint item_of(uint fetch) { return fetch * kThreads + gl_LocalInvocationID.x; }

// The test is a constant if every thread has as many items.
bool is_among(uint item, uint items) { return items % kThreads == 0 || item < items; }

uint row_of_subgroup(uint subgroup) { return subgroup / kSubgroupsAcross * kWorkerRows; }
uint channel_of_subgroup(uint subgroup) { return subgroup % kSubgroupsAcross * kWorkerChannels; }

// Past the end it fetches the last run again, from the cache, so that the loop has no branch.
void fetch_stage(uint slot, uint start) {
  const uint last = end_run() - 1;
  [[unroll]] for (uint i = 0; i < kWeightFetches; ++i) {
    const uint item = item_of(i);
    if (!is_among(item, kWeightItems)) continue;
    fetched_weights[slot][i] =
        fetch_run(first_channel() + item % kTileChannels, min(start + item / kTileChannels, last));
  }
  [[unroll]] for (uint i = 0; i < kXFetches; ++i) {
    const uint item = item_of(i);
    if (!is_among(item, kXItems)) continue;
    const uint run = min(start + item % kStageVectors / kRunVectors, last);
    fetched_x[slot][i] = fetch_x(first_row() + item / kStageVectors, run, item % kRunVectors);
  }
}

// The stage begins at run `start`. Past this workgroup's part of K, x is zero.
void share_stage(uint slot, uint start) {
  [[unroll]] for (uint i = 0; i < kWeightFetches; ++i) {
    const uint item = item_of(i);
    if (!is_among(item, kWeightItems)) continue;
    const uint channel = item % kTileChannels;
    const uint first = kWeightsAt + channel * kPitch + item / kTileChannels * kRunVectors;
    [[unroll]] for (uint vector = 0; vector < kRunVectors; ++vector) {
      tiles[first + vector] = decode_halves(fetched_weights[slot][i], vector, fetched_units[i]);
    }
  }
  [[unroll]] for (uint i = 0; i < kXFetches; ++i) {
    const uint item = item_of(i);
    if (!is_among(item, kXItems)) continue;
    const uint vector = item % kStageVectors;
    tiles[item / kStageVectors * kPitch + vector] =
        start + vector / kRunVectors < end_run() ? fetched_x[slot][i] : uvec4(0);
  }
}

void multiply_stage() {
  const uint x_at = row_of_subgroup(gl_SubgroupID) * kPitch;
  const uint weights_at = kWeightsAt + channel_of_subgroup(gl_SubgroupID) * kPitch;
  [[unroll]] for (uint vector = 0; vector < kStageVectors; vector += kFragmentInputs / 8) {
    WeightFragment weights[kAcross];
    [[unroll]] for (uint j = 0; j < kAcross; ++j) {
      coopMatLoad(weights[j], tiles, weights_at + j * kFragmentChannels * kPitch + vector, kPitch,
                  gl_CooperativeMatrixLayoutColumnMajor);
    }
    [[unroll]] for (uint i = 0; i < kDown; ++i) {
      XFragment x;
      coopMatLoad(x, tiles, x_at + i * kFragmentRows * kPitch + vector, kPitch,
                  gl_CooperativeMatrixLayoutRowMajor);
      [[unroll]] for (uint j = 0; j < kAcross; ++j) {
        sums[i * kAcross + j] = coopMatMulAdd(x, weights[j], sums[i * kAcross + j]);
      }
    }
  }
}

// Only the driver knows which thread holds which sum, so they pass through shared memory.
void store_fragments(uint fragment) {
  barrier();
  [[unroll]] for (uint i = 0; i < kDown * kAcross; ++i) {
    if (i != fragment) continue;  // A variable index would move `sums` out of the registers.
    coopMatStore(sums[i], tiles, gl_SubgroupID * kFragmentQuads, kFragmentChannels / 4,
                 gl_CooperativeMatrixLayoutRowMajor);
  }
  barrier();
  for (uint quad = gl_LocalInvocationID.x; quad < kSumVectors; quad += kThreads) {
    const uint subgroup = quad / kFragmentQuads;
    const uint place = quad % kFragmentQuads * 4;
    const uint row =
        row_of_subgroup(subgroup) + fragment / kAcross * kFragmentRows + place / kFragmentChannels;
    const uint channel = channel_of_subgroup(subgroup) + fragment % kAcross * kFragmentChannels +
                         place % kFragmentChannels;
    vec4 values = uintBitsToFloat(tiles[quad]);
    [[unroll]] for (uint i = 0; i < 4; ++i) values[i] *= units[channel + i];
    store_quad(first_row() + row, first_channel() + channel, values);
  }
}

// Puts a stage in shared memory, and refills its slot.
void advance(uint slot, uint start) {
  share_stage(slot, start);
  fetch_stage(slot, start + kDepth * kStageRuns);
  barrier();
}

void main() {
  [[unroll]] for (uint slot = 0; slot < kDepth; ++slot) {
    fetch_stage(slot, first_run() + slot * kStageRuns);
  }
  [[unroll]] for (uint i = 0; i < kWeightFetches; ++i) {
    fetched_units[i] = unit_of(first_channel() + item_of(i) % kTileChannels);
    if (item_of(i) < kTileChannels) units[item_of(i)] = fetched_units[i];
  }
  [[unroll]] for (uint i = 0; i < kDown * kAcross; ++i) sums[i] = SumFragment(0.0);

  // No branch lies between one stage's products and the next one's decoding, so the compiler can
  // interleave them. That gains a tenth on an H100.
  advance(0, first_run());
  [[dont_unroll]] for (uint start = first_run(); start < end_run(); start += kDepth * kStageRuns) {
    [[unroll]] for (uint next = 1; next <= kDepth; ++next) {
      multiply_stage();
      barrier();
      advance(next % kDepth, start + next * kStageRuns);
    }
  }

  [[dont_unroll]] for (uint fragment = 0; fragment < kDown * kAcross; ++fragment) {
    store_fragments(fragment);
  }
}
