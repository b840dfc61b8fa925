// Looks rows up in a packed weight of dense integers, or of a table's codes. A block writes one row
// of y.
//
// A row's codes are scattered among the fragments of its strip, so each thread fetches single
// bytes. A token's row is a few kilobytes, where the head that shares this weight reads all of it.
#pragma once

#include "kernels/decode/native_view.cuh"
#include "kernels/decode/tables.cuh"
#include "kernels/ptx/pair.cuh"
#include "kernels/ptx/sync.cuh"
#include "layout/embedding.h"

namespace needlefish::kernels {

template <Element kType>
NEEDLEFISH_DEVICE float float_at(const u8* bytes) {
  if constexpr (kType == Element::kFloat32) {
    return *reinterpret_cast<const float*>(bytes);
  } else {
    return Pair<kType>{*reinterpret_cast<const u16*>(bytes)}.get(0);
  }
}

// This undoes register_input() and code_position(). The code is unsigned, as the plain weight's is.
template <RecordFormat kFormat>
NEEDLEFISH_DEVICE int code_at(const u8* record, int channel, int input) {
  constexpr Code kCode = kFormat.code;
  if constexpr (is_direct(kCode)) {
    return record[direct_offset(kFormat, channel, input)] ^ 0x80;
  } else {
    const int step = input / step_codes(kCode);
    const int run = input % step_codes(kCode) / register_codes(kCode);
    const int lane = channel % kSlabChannels / 2 * 4 + run % 4;
    const int bit = step % load_steps(kFormat) * step_words(kCode) * 32 +
                    code_position(kCode, run / 4 * 2 + channel % 2, input % register_codes(kCode));
    const int slab = channel / kSlabChannels;
    const int load = step / load_steps(kFormat);
    constexpr int kMask = (1 << bits_of(kCode)) - 1;
    if constexpr (is_squeezed(kFormat)) {
      const auto stored = [=](int i) {
        return *reinterpret_cast<const u32*>(record +
                                             squeezed_offset(kFormat, slab, load, lane, i));
      };
      return widen_word(kFormat, bit / 32, stored) >> bit % 32 & kMask;
    }
    return record[codes_offset(kFormat, slab, load, lane) + bit / 8] >> bit % 8 & kMask;
  }
}

// A slot's scale, or its minimum, as a part of the channel's scale.
template <RecordFormat kFormat>
NEEDLEFISH_DEVICE float relative_at(const u8* record, int slot, int channel, bool is_minimum) {
  constexpr float kUnit =
      power_of_two(-top_scale_exponent(kFormat.scale) - multiplier_exponent(kFormat));
  const u8* const scale = record + scale_offset(kFormat, slot, channel);
  if constexpr (kFormat.scale == Element::kNone) {
    return 1;
  } else if constexpr (has_two_levels(kFormat)) {
    const u32 multipliers = scale[0] | scale[scale_bytes(kFormat) - 1] << 8;
    const u8* const factor = record + factor_offset(kFormat, channel) + 2 * is_minimum;
    return float_at<kFormat.scale>(factor) * multiplier_of<kFormat>(multipliers, is_minimum) *
           kUnit;
  } else {
    const u8* const minimum = record + zero_point_offset(kFormat, slot, channel);
    return float_at<kFormat.scale>(is_minimum ? minimum : scale) * kUnit;
  }
}

template <RecordFormat kFormat>
NEEDLEFISH_DEVICE float weight_at(const EmbeddingArguments& args, i64 row, int column) {
  const i64 record_index = row / kStripChannels * args.strip_records + column / kRecordInputs;
  const u8* const record = args.records + record_index * record_bytes(kFormat);
  const int channel = row % kStripChannels;
  const int input = column % kRecordInputs;
  const int slot = input / (kRecordInputs / kFormat.slots);

  const int code = code_at<kFormat>(record, channel, input);
  const float channel_scale = args.channel_scales[row];
  const float scale =
      channel_scale * relative_at<kFormat>(record, slot, channel, /*is_minimum=*/false);
  const u8* const zero_point = record + zero_point_offset(kFormat, slot, channel);
  if constexpr (kFormat.has_minimums) {
    return fmaf(code, scale,
                channel_scale * relative_at<kFormat>(record, slot, channel, /*is_minimum=*/true));
  } else if constexpr (kFormat.code == Code::kTable) {
    return table_value<kFormat.table>(code) * scale;
  } else if constexpr (kFormat.zero_point == Element::kNone) {
    return (code - middle_code(kFormat)) * scale;
  } else if constexpr (kFormat.zero_point == Element::kUInt8) {
    return (code - *zero_point) * scale;
  } else {
    return (code - float_at<kFormat.zero_point>(zero_point)) * scale;
  }
}

template <RecordFormat kFormat, Element kType>
NEEDLEFISH_DEVICE void look_up(const EmbeddingArguments& args) {
  wait_for_previous_kernel();
  const i64 row = args.indices[blockIdx.x];
  const bool exists = row >= 0 && row < args.n;
  for (int column = threadIdx.x; column < args.k; column += blockDim.x) {
    const float value = exists ? weight_at<kFormat>(args, row, column) : not_a_number();
    const i64 index = i64{blockIdx.x} * args.k + column;
    if constexpr (kType == Element::kFloat32) {
      static_cast<float*>(args.y)[index] = value;
    } else {
      static_cast<u16*>(args.y)[index] = static_cast<u16>(Pair<kType>::round(value, 0).bits);
    }
  }
}

}  // namespace needlefish::kernels
