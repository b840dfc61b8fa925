// Looks rows up in a packed weight of dense integers. A block writes one row of y.
//
// A row's codes are scattered among the fragments of its strip, so each thread fetches single
// bytes. A token's row is a few kilobytes, where the head that shares this weight reads all of it.
#pragma once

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
    const int bit = step % load_steps(kCode) * step_words(kCode) * 32 +
                    code_position(kCode, run / 4 * 2 + channel % 2, input % register_codes(kCode));
    const int load = codes_offset(kFormat, channel / kSlabChannels, step / load_steps(kCode), lane);
    return record[load + bit / 8] >> bit % 8 & ((1 << bits_of(kCode)) - 1);
  }
}

template <RecordFormat kFormat>
NEEDLEFISH_DEVICE float weight_at(const EmbeddingArguments& args, i64 row, int column) {
  const i64 record_index = row / kStripChannels * args.strip_records + column / kRecordInputs;
  const u8* const record = args.records + record_index * record_bytes(kFormat);
  const int channel = row % kStripChannels;
  const int input = column % kRecordInputs;
  const int slot = input / (kRecordInputs / kFormat.slots);

  float zero = 1 << (bits_of(kFormat.code) - 1);
  if constexpr (kFormat.zero_point == Element::kUInt8) {
    zero = record[zero_point_offset(kFormat, slot, channel)];
  } else if constexpr (kFormat.zero_point != Element::kNone) {
    zero = float_at<kFormat.zero_point>(record + zero_point_offset(kFormat, slot, channel));
  }
  float scale = args.channel_scales[row];
  if constexpr (kFormat.scale != Element::kNone) {
    constexpr float kUnit = power_of_two(-top_scale_exponent(kFormat.scale));
    scale *= float_at<kFormat.scale>(record + scale_offset(kFormat, slot, channel)) * kUnit;
  }
  return (code_at<kFormat>(record, channel, input) - zero) * scale;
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
