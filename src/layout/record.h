// The GPU's layout of a weight: [strip][record], where a strip is 64 output channels and a record
// is 128 inputs of one strip. A record is contiguous, so one bulk copy fetches it:
//
//   codes        [slab 4][load][lane 32] 16 bytes, or direct codes
//   scales       [slot][channel 64]      absent when a channel has a single scale
//   zero points  [slot][channel 64]      optional; or minimums
//
// With two levels of scales, it is instead:
//
//   codes
//   multipliers  [slot][channel 64]      the scale's, and then any minimum's, as bytes or nibbles
//   factors      [channel 64]            likewise, as float16
//
// Weights are the A operand of the matrix instructions. A slab is the 16 channels of one warp, and
// a step is one instruction's inputs: 32 bytes of x. A lane's fragment of a step, for mma.sync and
// wgmma alike, is four registers. Its codes take one word or two, so a load holds four steps or
// two. Codes of 2, 3, 5 or 6 bits take less: see squeezing.h.
//
// Direct codes are those that the tensor cores take as they are. They form a K-major matrix, which
// wgmma reads from shared memory as either operand:
// [slab 4][even or odd channels][16 inputs 8][channel 8] 16 bytes.
//
// A sparse record has only the 64 kept codes of each channel, laid out as the first 64 of a dense
// one, and its steps take 64 bytes of x. Each slab also has 8 bytes of metadata for each lane: a
// 4-bit pattern for each quad. The metadata follows the slab's codes or, if they are direct, each
// half of them, so that groups of 8 rows stay evenly spaced.
#pragma once

#include "layout/base.h"
#include "layout/sparsity.h"

namespace needlefish::layout {

inline constexpr int kLanes = 32;
inline constexpr int kSlabChannels = 16;
inline constexpr int kStripSlabs = 4;
inline constexpr int kStripChannels = kStripSlabs * kSlabChannels;
inline constexpr int kStepBytes = 32;
inline constexpr int kRecordInputs = 128;
inline constexpr int kLoadBytes = 16;
inline constexpr int kLineBytes = 128;  // cp.async is fastest between these, and TMA needs them.
inline constexpr int kLaneMetadataBytes = 8;
inline constexpr int kTokenMetadataBytes = kRecordInputs / kQuadInputs / 2;  // Of a compressed x.

enum class Code : u8 {
  // For 16-bit x. Integers are unsigned; without zero points, the middle one stands for zero.
  kInt4,
  kInt8,
  kFp4,
  kFp8,
  kTable,
  // For 8-bit x.
  kInt4ToInt8,
  kInt8ToInt8,  // Only for squeezed codes, since whole bytes are direct.
  kInt4ToFp8,   // Symmetric. Unless squeezed, it is stored as fp8_selector() of the value.
  kInt8Direct,  // Two's complement.
  kFp8Direct,
};

// Other libraries' weights are read where they lie: see foreign.h.
enum class Order : u8 { kNative, kMarlin, kRows };

struct RecordFormat {
  Code code = Code::kInt4;
  Element scale = Element::kNone;
  Element zero_point = Element::kNone;  // Otherwise kUInt8, or the scales' type.
  int slots = 1;                        // A slot is a run of inputs with one scale and zero point.
  bool is_sparse = false;
  Order order = Order::kNative;
  u8 squeezed_bits = 0;       // The width of integers that are narrower than `code` says; or 0.
  bool has_minimums = false;  // They take the place of zero points, and are added after scaling.
  u8 multiplier_bits = 0;     // 4 or 8 with two levels of scales, whose factors are float16; or 0.
  u8 table = 0;               // For Code::kTable, the number of its WeightElement.

  constexpr bool operator==(const RecordFormat&) const = default;
};

constexpr bool is_foreign(RecordFormat format) { return format.order != Order::kNative; }

// A foreign record whose groups fit no slots has none, and the group of each input instead.
constexpr bool looks_up_groups(RecordFormat format) { return format.slots == 0; }

struct CodeTraits {
  int bits;
  Element x;  // What the tensor cores multiply it by. kNone stands for either 16-bit type.
  bool is_direct;
};

// The table of codes. A number that names no code gets a row with no bits.
constexpr CodeTraits traits_of(Code code) {
  // clang-format off
  switch (code) {
    case Code::kInt4:       return {4, Element::kNone,       false};
    case Code::kInt8:       return {8, Element::kNone,       false};
    case Code::kFp4:        return {4, Element::kNone,       false};
    case Code::kFp8:        return {8, Element::kNone,       false};
    case Code::kTable:      return {4, Element::kNone,       false};
    case Code::kInt4ToInt8: return {4, Element::kInt8,       false};
    case Code::kInt8ToInt8: return {8, Element::kInt8,       false};
    case Code::kInt4ToFp8:  return {4, Element::kFloat8E4M3, false};
    case Code::kInt8Direct: return {8, Element::kInt8,       true};
    case Code::kFp8Direct:  return {8, Element::kFloat8E4M3, true};
  }
  // clang-format on
  return {};
}

constexpr bool is_direct(Code code) { return traits_of(code).is_direct; }
constexpr int x_bytes(Code code) { return traits_of(code).x == Element::kNone ? 2 : 1; }
constexpr int bits_of(Code code) { return traits_of(code).bits; }

// Whether the codes are integers from which a zero point is subtracted.
constexpr bool has_unsigned_codes(Code code) {
  return code == Code::kInt4 || code == Code::kInt8 || code == Code::kInt4ToInt8 ||
         code == Code::kInt8ToInt8;
}

constexpr bool is_squeezed(RecordFormat format) { return format.squeezed_bits != 0; }
constexpr bool has_two_levels(RecordFormat format) { return format.multiplier_bits != 0; }

constexpr int stored_bits(RecordFormat format) {
  return is_squeezed(format) ? format.squeezed_bits : bits_of(format.code);
}

// Without zero points, this integer stands for zero.
constexpr int middle_code(RecordFormat format) { return 1 << (stored_bits(format) - 1); }

// Of one channel, in a record and in a step.
constexpr int record_codes(RecordFormat format) {
  return kRecordInputs / (format.is_sparse ? 2 : 1);
}
constexpr int step_codes(Code code) { return kStepBytes / x_bytes(code); }

constexpr int record_steps(RecordFormat format) {
  return record_codes(format) / step_codes(format.code);
}
constexpr int step_x_bytes(RecordFormat format) { return kStepBytes * (format.is_sparse ? 2 : 1); }
constexpr int register_codes(Code code) { return 4 / x_bytes(code); }
constexpr int step_words(Code code) { return 4 * register_codes(code) * bits_of(code) / 32; }

// A lane loads the codes of this many steps together: 16 bytes, or a run of squeezed codes.
constexpr int load_steps(RecordFormat format) {
  const int words = is_squeezed(format) ? bits_of(format.code) : kLoadBytes / 4;
  return words / step_words(format.code);
}

// A lane holds rows `lane / 4` and `lane / 4 + 8` of a fragment. They are given adjacent channels,
// so that its scales are one load and its outputs one store. This is the first, within the slab.
constexpr int lane_channel(int lane) { return lane / 4 * 2; }

// A lane's first token within 8 of the accumulator's.
constexpr int lane_column(int lane) { return lane % 4 * 2; }

// What fragment register i holds: a channel, from the lane's first, and a run of the step's inputs.
constexpr int register_channel(int i) { return i % 2; }
constexpr int register_input(Code code, int lane, int i) {
  return (i / 2 * 4 + lane % 4) * register_codes(code);
}

// Where code j of that run is among the lane's bits of the step.
constexpr int code_position(Code code, int i, int j) {
  if (code == Code::kInt4ToInt8) return i / 2 * 32 + j * 8 + i % 2 * 4;  // One mask takes all four.
  if (code == Code::kInt4ToFp8) return i * 16 + j * 4;                   // As prmt takes selectors.
  if (code == Code::kTable) return i * 8 + j * 4;                        // Likewise.
  if (code == Code::kInt8ToInt8) return i * 32 + j * 8;
  const int bit = i * bits_of(code);
  return bit / 16 * 32 + bit % 16 + j * 16;  // One mask takes both.
}

// A value from -8 to 7 as the FP8 decoder looks it up. Bit 2 is the sign, and bits 3, 1 and 0 are
// the magnitude less one. Zero has the place of +8.
constexpr int fp8_selector(int value) {
  const int rank = ((value < 0 ? -value : value) + 7) % 8;
  return rank / 4 * 8 + (value < 0 ? 4 : 0) + rank % 4;
}

// Which of the four lanes that share a pair of channels has a quad's pattern, and from which bit of
// its 64. The tensor cores fix this.
struct MetadataPlace {
  int lane;
  int bit;
};

constexpr MetadataPlace metadata_place(Code code, int odd_channel, int quad) {
  const int word = quad / 16 * 32;
  if (x_bytes(code) == 1) return {quad % 16 / 8 * 2 + odd_channel, word + quad % 8 * 4};
  return {quad % 16 / 4, word + odd_channel * 16 + quad % 4 * 4};
}

constexpr int slab_bytes(RecordFormat format) {
  return kSlabChannels * record_codes(format) * stored_bits(format) / 8 +
         (format.is_sparse ? kLanes * kLaneMetadataBytes : 0);
}

// Byte offsets within a record.
constexpr int codes_offset(RecordFormat format, int slab, int load = 0, int lane = 0) {
  return slab * slab_bytes(format) + (load * kLanes + lane) * kLoadBytes;
}

constexpr int direct_offset(RecordFormat format, int channel, int code) {
  const int row = channel / kSlabChannels * kSlabChannels + channel % 2 * 8 + channel / 2 % 8;
  return row / 8 * (slab_bytes(format) / 2) + code / 16 * 128 + row % 8 * 16 + code % 16;
}

constexpr int metadata_offset(RecordFormat format, int slab, int lane) {
  const int run_lanes = is_direct(format.code) ? kLanes / 2 : kLanes;
  const int run_end = slab_bytes(format) * run_lanes / kLanes * (lane / run_lanes + 1);
  return codes_offset(format, slab) + run_end - (run_lanes - lane % run_lanes) * kLaneMetadataBytes;
}

// A channel has this many bytes of factors in a record, and of scales or multipliers in a slot.
constexpr int factor_bytes(RecordFormat format) {
  return has_two_levels(format) ? (format.has_minimums ? 4 : 2) : 0;
}

constexpr int scale_bytes(RecordFormat format) {
  if (!has_two_levels(format)) return bytes_of(format.scale);
  return format.has_minimums && format.multiplier_bits == 8 ? 2 : 1;
}

constexpr int scale_offset(RecordFormat format, int slot, int channel) {
  return codes_offset(format, kStripSlabs) +
         (slot * kStripChannels + channel) * scale_bytes(format);
}

constexpr int factor_offset(RecordFormat format, int channel) {
  return scale_offset(format, format.slots, 0) + channel * factor_bytes(format);
}

constexpr int zero_point_offset(RecordFormat format, int slot, int channel) {
  return scale_offset(format, format.slots, 0) +
         (slot * kStripChannels + channel) * bytes_of(format.zero_point);
}

constexpr int record_bytes(RecordFormat format) {
  if (has_two_levels(format)) return factor_offset(format, kStripChannels);
  const int bytes = zero_point_offset(format, format.slots, 0);
  if (!is_foreign(format)) return bytes;
  return round_up(bytes + (looks_up_groups(format) ? kRecordInputs * 4 : 0), kLineBytes);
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

// With two levels, it is the largest factor that packing moves to the top. The multipliers count as
// fractions of 2 to this power, so that their products stay in the same range.
constexpr int multiplier_exponent(RecordFormat format) {
  return format.multiplier_bits == 8 ? 7 : format.multiplier_bits;
}

// Folding multiplies a channel's 4-bit codes by their scales, and rounds them to 8 bits. Its
// largest weight then becomes the largest code.
constexpr bool can_fold(RecordFormat format) {
  return x_bytes(format.code) == 1 && bits_of(format.code) == 4 && format.scale != Element::kNone &&
         !is_foreign(format);
}

// What packing has found out about all of a strip's scales, as bits of a word. A kernel takes a
// quicker road for a strip that has the trait, and a road that is right for any scales otherwise.
inline constexpr u32 kFoldsClosely = 1;  // No weight moves by a quarter of its group's step.
// A strip has the next two only if all of the weight's strips do, so that a kernel need look once.
inline constexpr u32 kScalesAlternate = 2;  // Even channels share their scales, as do odd ones.
inline constexpr u32 kScalesAreShared = 4;  // All channels share their scales.

constexpr bool has_strip_traits(RecordFormat format) {
  return (format.code == Code::kInt4ToInt8 || format.code == Code::kFp8Direct) &&
         format.scale != Element::kNone && !is_foreign(format);
}

// Symmetric codes are widened to the high bits of a byte, which keeps their sign.
constexpr int widening_factor(RecordFormat format) {
  const bool widens = traits_of(format.code).x == Element::kInt8;
  return widens && format.zero_point == Element::kNone ? 1 << (8 - stored_bits(format)) : 1;
}

// Scales stay below 2 to this power, so that the epilogue's multiplier is finite.
inline constexpr int kScaleExponentLimit = 120;

}  // namespace needlefish::layout
