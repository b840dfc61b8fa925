// The GPU's layout of a weight: [strip][record], where a strip is 64 output channels and a record
// is 128 inputs of one strip. A record is contiguous, so one bulk copy fetches it:
//
//   codes        [slab 4][load][lane 32] 16 bytes
//   scales       [slot][channel 64]      absent when a channel has a single scale
//   zero points  [slot][channel 64]      optional
//
// Weights are the A operand of the matrix instructions. A slab is the 16 channels of one warp and a
// step is 16 inputs. A lane's fragment of a step, for mma.m16n8k16 and wgmma alike, is 8 codes: one
// word or two, so a load holds four steps or two.
#pragma once

#include "layout/base.h"

namespace needlefish::layout {

inline constexpr int kLanes = 32;
inline constexpr int kSlabChannels = 16;
inline constexpr int kStripSlabs = 4;
inline constexpr int kStripChannels = kStripSlabs * kSlabChannels;
inline constexpr int kStepInputs = 16;
inline constexpr int kRecordSteps = 8;
inline constexpr int kRecordInputs = kRecordSteps * kStepInputs;
inline constexpr int kFragmentCodes = 8;
inline constexpr int kLoadBytes = 16;

// Integers are unsigned; without zero points, the middle one stands for zero.
enum class Code : u8 { kInt4, kInt8, kFp4, kFp8 };

struct RecordFormat {
  Code code = Code::kInt4;
  Element scale = Element::kNone;
  Element zero_point = Element::kNone;  // Otherwise kUInt8, or the scales' type.
  int slots = 1;                        // A slot is a run of inputs with one scale and zero point.

  constexpr bool operator==(const RecordFormat&) const = default;
};

constexpr int bits_of(Code code) { return code == Code::kInt4 || code == Code::kFp4 ? 4 : 8; }
constexpr int step_words(Code code) { return kFragmentCodes * bits_of(code) / 32; }
constexpr int load_steps(Code code) { return kLoadBytes / 4 / step_words(code); }

// A lane holds rows `lane / 4` and `lane / 4 + 8` of a fragment. They are given adjacent channels,
// so that its scales are one load and its outputs one store. This is the first, within the slab.
constexpr int lane_channel(int lane) { return lane / 4 * 2; }

// A lane's first input within a step, and also its first token within 8 of the accumulator's.
constexpr int lane_column(int lane) { return lane % 4 * 2; }

// What each half of fragment register i holds, counted from the lane's first channel and input.
constexpr int register_channel(int i) { return i % 2; }
constexpr int register_input(int i, int half) { return i / 2 * 8 + half; }

// Where that code is among the step's bits. The halves are 16 apart, so one mask takes both.
constexpr int code_position(Code code, int i, int half) {
  const int bit = i * bits_of(code);
  return bit / 16 * 32 + bit % 16 + half * 16;
}

// Byte offsets within a record.
constexpr int codes_offset(RecordFormat format, int slab, int load = 0, int lane = 0) {
  return ((slab * kRecordSteps / load_steps(format.code) + load) * kLanes + lane) * kLoadBytes;
}

constexpr int scale_offset(RecordFormat format, int slot, int channel) {
  return codes_offset(format, kStripSlabs) +
         (slot * kStripChannels + channel) * bytes_of(format.scale);
}

constexpr int zero_point_offset(RecordFormat format, int slot, int channel) {
  return scale_offset(format, format.slots, 0) +
         (slot * kStripChannels + channel) * bytes_of(format.zero_point);
}

constexpr int record_bytes(RecordFormat format) {
  return zero_point_offset(format, format.slots, 0);
}

// All that follows the codes.
constexpr int tail_bytes(RecordFormat format) {
  return record_bytes(format) - codes_offset(format, kStripSlabs);
}

// Packing multiplies each channel's scales by the power of two that takes the largest to this
// exponent, and keeps the rest as an fp32 channel scale for the epilogue. Going up loses no bit,
// and leaves decoded weights the most room that the type of x has above underflow.
constexpr int top_scale_exponent(Element scale) {
  if (scale == Element::kFloat8E4M3) return 8;
  return scale == Element::kFloat16 ? 15 : 126;
}

// Scales stay below 2 to this power, so that the epilogue's multiplier is finite.
inline constexpr int kScaleExponentLimit = 120;

}  // namespace needlefish::layout
