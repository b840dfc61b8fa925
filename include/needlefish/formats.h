// A layer's tensors as checkpoint files store them, to and from the portable form. Reading files
// and configs is the caller's job.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "needlefish/context.h"
#include "needlefish/quantized_weight.h"

namespace needlefish {

enum class Format : std::uint8_t {
  kGptq,  // Version 1, whose zero points are stored less one.
  kGptqV2,
  kAwq,    // Its GEMM variant.
  kWords,  // compressed-tensors' integers in int32 words: "pack-quantized".
  kBytes,  // Its other formats, and "fp8": a signed integer, an FP8 code or two FP4 codes a byte.
  // w4a8 with float32 scales, which are stored as s_channel; or w4a8-g128 with float16 scales and
  // channel scales that multiply, which are s_group and s_channel.
  kQqq,
};

struct StoredLayout {
  Format format = Format::kWords;
  // Two habits of older writers of kWords.
  bool ten_codes_a_word = false;  // 3-bit codes never straddle words.
  bool byte_zero_points = false;  // Zero points are int8, shaped like the scales.
};

// Of a row-major matrix. An array that is not stored has no rows.
struct StoredShape {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  int element_bytes = 0;

  [[nodiscard]] std::int64_t bytes() const { return rows * columns * element_bytes; }
};

template <typename Array>
struct Stored {
  Array codes;           // qweight, weight_packed, weight or B.
  Array scales;          // Of info.scale_type.
  Array zero_points;     // GPTQ and AWQ store them for a scheme without any, too: the middle code.
  Array group_index;     // int32, if info.has_group_index.
  Array channel_scales;  // float32: the one divisor of nvfp4, or QQQ's for each channel.
  Array input_scale;     // One float32, with -as.
  Array input_zero_point;  // One int8, with -as-azp.
};
using StoredView = Stored<std::span<const std::byte>>;
using StoredBuffers = Stored<std::span<std::byte>>;

// Refuses a scheme or a shape that the format cannot hold.
Stored<StoredShape> stored_shapes(const StoredLayout& layout, const WeightInfo& info);

// `out` is sized for `info`. The result is validated.
void decode(const StoredLayout& layout, const WeightInfo& info, const StoredView& stored,
            const QuantizedBuffers& out, const ParallelFor& parallel_for = {});

// `out` is sized by stored_shapes. Refuses rows that differ where the format stores one value for
// them all.
void encode(const StoredLayout& layout, const QuantizedView& weight, const StoredBuffers& out,
            const ParallelFor& parallel_for = {});

}  // namespace needlefish
