// The GPU's layout of a weight: [strip][record], where a strip is 64 output channels and a record
// is 128 inputs of one strip. A record is contiguous, so one bulk copy fetches it:
//
//   codes        [slab 4][half 2][lane 32][step 4] words
//   scales       [slot][channel 64]    absent when a channel has a single scale
//   zero points  [slot][channel 64]    one byte each; optional
//
// Weights are the A operand of the matrix instructions. A slab is the 16 channels of one warp, a
// step is 16 inputs, and a word is one lane's fragment of a step, for mma.m16n8k16 and wgmma alike.
#pragma once

#include "layout/base.h"

namespace needlefish::layout {

inline constexpr int kLanes = 32;
inline constexpr int kSlabChannels = 16;
inline constexpr int kStripSlabs = 4;
inline constexpr int kStripChannels = kStripSlabs * kSlabChannels;
inline constexpr int kStepInputs = 16;
inline constexpr int kHalfSteps = 4;  // The words of one 16-byte load.
inline constexpr int kHalfInputs = kHalfSteps * kStepInputs;
inline constexpr int kRecordSteps = 2 * kHalfSteps;
inline constexpr int kRecordInputs = 2 * kHalfInputs;
inline constexpr int kCodeBytes = kStripChannels * kRecordInputs / 2;

struct RecordFormat {
  Element scale = Element::kNone;
  int slots = 1;  // A slot is a run of inputs with one scale and zero point.
  bool zero_points = false;

  constexpr bool operator==(const RecordFormat&) const = default;
};

// A lane holds rows `lane / 4` and `lane / 4 + 8` of a fragment. They are given adjacent channels,
// so that its scales are one load and its outputs one store. This is the first, within the slab.
constexpr int lane_channel(int lane) { return lane / 4 * 2; }

// A lane's first input within a step, and also its first token within 8 of the accumulator's.
constexpr int lane_column(int lane) { return lane % 4 * 2; }

// Nibbles i and i + 4 of a word become the two halves of fragment register i.
constexpr int nibble_channel(int nibble) { return nibble % 2; }
constexpr int nibble_input(int nibble) { return nibble / 2 % 2 * 8 + nibble / 4; }

// Byte offsets within a record.
constexpr int codes_offset(int slab, int half, int lane) {
  return ((slab * 2 + half) * kLanes + lane) * kHalfSteps * 4;
}

constexpr int scale_offset(RecordFormat format, int slot, int channel) {
  return kCodeBytes + (slot * kStripChannels + channel) * bytes_of(format.scale);
}

constexpr int zero_point_offset(RecordFormat format, int slot, int channel) {
  return scale_offset(format, format.slots, 0) + slot * kStripChannels + channel;
}

constexpr int record_bytes(RecordFormat format) {
  return zero_point_offset(format, format.zero_points ? format.slots : 0, 0);
}

// Packing multiplies each channel's scales by the power of two that takes the largest to this
// exponent, and keeps the rest as an fp32 channel scale for the epilogue. Going up loses no bit,
// and decoded weights then neither overflow nor underflow, whatever the type of x.
constexpr int top_scale_exponent(Element scale) { return scale == Element::kFloat16 ? 15 : 126; }

// Scales stay below 2 to this power, so that the epilogue's multiplier is finite.
inline constexpr int kScaleExponentLimit = 120;

}  // namespace needlefish::layout
