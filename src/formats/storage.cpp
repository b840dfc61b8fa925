#include "formats/storage.h"

#include "core/checks.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/integers.h"
#include "core/token_code.h"

namespace needlefish::formats {
namespace {

using enum Axis;

bool shares_scales(const Scheme& scheme) { return scheme.per_tensor || scheme.block_rows != 0; }

// What GPTQ and AWQ have in common: [G, N] scales, and zero points packed along N.
Storage column_major_storage(std::string_view operation, std::string_view name,
                             const WeightInfo& info, FieldOrder order) {
  const int bits = code_bits(info.scheme.weight);
  require(is_integer(info.scheme.weight) && !shares_scales(info.scheme), operation, ": ", name,
          " holds integers with a scale for each channel or group, got ", info.scheme);
  require(!quantizes_activations(info.scheme), operation, ": ", name,
          " holds no quantised activations, got ", info.scheme);
  require(info.n * bits % 32 == 0, operation, ": ", name, " needs N * bits to be a multiple of 32",
          ", got N = ", info.n, " at ", bits, " bits");
  return {.zero_points = {WordLayout{info.n, info.groups, bits, kDownColumns, kAlongRows, order}},
          .transposed_scales = true};
}

Storage gptq_storage(std::string_view operation, const WeightInfo& info, bool version_1) {
  Storage storage = column_major_storage(operation, "GPTQ", info, FieldOrder::kStream);
  const int bits = code_bits(info.scheme.weight);
  require(bits <= 4 || bits == 8, operation, ": GPTQ holds 2, 3, 4 or 8 bits, got ", info.scheme);
  require(info.k * bits % 32 == 0, operation,
          ": GPTQ needs K * bits to be a multiple of 32, got K = ", info.k, " at ", bits, " bits");
  storage.codes.words = WordLayout{info.n, info.k, bits, kAlongRows, kDownColumns};
  if (version_1 && bits == 3) {
    storage.zero_points.offset = 1;
    storage.zero_points.mask = 7;
  } else if (version_1 && storage.zero_points.words) {
    // A one in every field, taken from the whole word: a zero point of 0 borrows from the next.
    storage.zero_points.words->word_offset = 0xFFFFFFFF / largest_code(info.scheme.weight);
  }
  return storage;
}

Storage awq_storage(std::string_view operation, const WeightInfo& info) {
  require(info.scheme.weight == WeightElement::kInt4, operation, ": AWQ holds 4-bit integers, got ",
          info.scheme);
  require(!info.has_group_index, operation, ": AWQ holds no act-order, got a group_index");
  require(info.k % columns_per_group(info) == 0, operation,
          ": AWQ needs a group size that divides K = ", info.k, ", got ", info.scheme);
  Storage storage = column_major_storage(operation, "AWQ", info, FieldOrder::kAwq);
  storage.codes.words = WordLayout{info.n, info.k, 4, kDownColumns, kAlongRows, FieldOrder::kAwq};
  return storage;
}

// Its kernel widens weights to int8. By channel, that is 16 times the signed nibble; by group, it
// is the code less 8, times a scale.
Storage qqq_storage(std::string_view operation, const WeightInfo& info) {
  constexpr Scheme kByChannel{.activation = ActivationElement::kInt8};
  constexpr Scheme kByGroup{.activation = ActivationElement::kInt8, .group_size = 128};
  require(info.scheme == kByChannel || info.scheme == kByGroup, operation, ": QQQ holds ",
          kByChannel, " or ", kByGroup, ", got ", info.scheme);
  require(!info.has_group_index, operation, ": QQQ holds no act-order, got a group_index");
  const int k_step = info.scheme == kByGroup ? kByGroup.group_size : kTileInputs;
  require(info.n % kTileChannels == 0 && info.k % k_step == 0, operation, ": QQQ needs N to be a ",
          "multiple of ", kTileChannels, " and K of ", k_step, ", got ", info.n, " and ", info.k);
  if (info.groups == 1) {
    require(info.scale_type == ScaleType::kFloat32 && info.channel_scales == ChannelScales::kNone,
            operation, ": QQQ holds a single group as float32 scales with no channel scales, got ",
            to_string(info.scale_type), " scales");
    return {.codes = {.tiles = TileLayout{info.n, info.k, TileOrder::kQqqChannel},
                      .offset = 8,
                      .mask = 0xF},
            .transposed_scales = true,
            .scale_order = ScaleOrder::kMarlinChannel,
            .scale_factor = 16};
  }
  require(info.scale_type == ScaleType::kFloat16 && info.channel_scales == ChannelScales::kMultiply,
          operation, ": QQQ holds groups as float16 scales times channel scales, got ",
          to_string(info.scale_type), " scales");
  return {.codes = {.tiles = TileLayout{info.n, info.k, TileOrder::kQqqGrouped}},
          .transposed_scales = true,
          .scale_order = ScaleOrder::kMarlinGrouped,
          .channel_scale_order = ScaleOrder::kMarlinChannel};
}

// Integers are signed. In words they are stored plus the middle code, which is our own form.
Storage row_major_storage(std::string_view operation, const StoredLayout& layout,
                          const WeightInfo& info) {
  const Scheme& scheme = info.scheme;
  const int bits = code_bits(scheme.weight);
  const FieldStorage bytes{.offset = is_integer(scheme.weight) ? middle_code(scheme.weight) : 0};
  Storage storage{.codes = bytes, .zero_points = bytes, .rows_per_channel_scale = info.n};
  if (shares_scales(scheme))
    storage.rows_per_scale = scheme.per_tensor ? info.n : scheme.block_rows;
  if (layout.format == Format::kBytes) {
    require(scheme.weight != WeightElement::kFp4 || info.k % 2 == 0, operation,
            ": FP4 is stored in pairs, so K must be even, got ", info.k);
    return storage;
  }
  require(is_integer(scheme.weight), operation, ": pack-quantized holds integers, got ", scheme);
  require(!layout.ten_codes_a_word || bits == 3, operation,
          ": ten codes a word need 3 bits each, got ", scheme);
  const FieldOrder order = layout.ten_codes_a_word ? FieldOrder::kTenAWord : FieldOrder::kStream;
  storage.codes = {WordLayout{info.n, info.k, bits, kAlongRows, kAlongRows, order}};
  if (!layout.byte_zero_points && !shares_scales(scheme)) {
    storage.zero_points = {
        WordLayout{info.n, info.groups, bits, kDownColumns, kDownColumns, order}};
  }
  return storage;
}

Storage format_storage(std::string_view operation, const StoredLayout& layout,
                       const WeightInfo& info) {
  switch (layout.format) {
    case Format::kGptq:
    case Format::kGptqV2:
      return gptq_storage(operation, info, layout.format == Format::kGptq);
    case Format::kAwq:
      return awq_storage(operation, info);
    case Format::kWords:
    case Format::kBytes:
      return row_major_storage(operation, layout, info);
    case Format::kQqq:
      return qqq_storage(operation, info);
  }
  refuse(operation, ": the format must be one of Format's values, got ",
         static_cast<int>(layout.format));
}

StoredShape field_shape(const FieldStorage& storage, std::int64_t rows, std::int64_t row_bytes) {
  if (storage.tiles) return tiled_shape(*storage.tiles);
  return storage.words ? word_shape(*storage.words) : StoredShape{rows, row_bytes, 1};
}

}  // namespace

Storage plan_storage(std::string_view operation, const StoredLayout& layout,
                     const WeightInfo& info) {
  check_info(operation, info);
  const Scheme& scheme = info.scheme;
  require(scheme != kUnquantized, operation, ": formats hold quantised weights, got ", scheme);
  require(scheme.zero_points != ZeroPoints::kFloat, operation,
          ": no format holds float zero points, got ", scheme);
  const bool has_standard_codes = is_integer(scheme.weight) ||
                                  scheme.weight == WeightElement::kFp8 ||
                                  scheme.weight == WeightElement::kFp4;
  require(has_standard_codes && scheme.zero_points != ZeroPoints::kMinimum &&
              scheme.multiplier_bits == 0,
          operation,
          ": this format holds no table of values, minimums or two levels of scales, got ", scheme);
  require(info.channel_scales == ChannelScales::kNone || layout.format == Format::kQqq ||
              (info.channel_scales == ChannelScales::kDivide && scheme == kNvfp4),
          operation, ": channel scales are held only by QQQ and as nvfp4's divisor, got them in ",
          scheme);
  const std::int64_t groups = divide_up(info.k, columns_per_group(info));
  require(info.groups == groups, operation, ": every format holds ceil(K / group size) = ", groups,
          " groups, got ", info.groups);

  Storage storage = format_storage(operation, layout, info);
  Stored<StoredShape>& shapes = storage.shapes;
  const std::int64_t scale_rows = divide_up(info.n, storage.rows_per_scale);
  const std::int64_t row_bytes = scheme.weight == WeightElement::kFp4 ? info.k / 2 : info.k;
  shapes.codes = field_shape(storage.codes, info.n, row_bytes);
  shapes.scales = storage.transposed_scales
                      ? StoredShape{groups, scale_rows, size_of(info.scale_type)}
                      : StoredShape{scale_rows, groups, size_of(info.scale_type)};
  const bool has_middle_codes = storage.transposed_scales && storage.zero_points.words;
  if (scheme.zero_points == ZeroPoints::kInteger || has_middle_codes) {
    shapes.zero_points = field_shape(storage.zero_points, scale_rows, groups);
  }
  if (info.has_group_index) shapes.group_index = {1, info.k, 4};
  if (info.channel_scales != ChannelScales::kNone) {
    shapes.channel_scales = {1, info.n / storage.rows_per_channel_scale, 4};
  }
  if (scheme.static_activations) shapes.input_scale = {1, 1, 4};
  if (has_input_zero_point(scheme)) shapes.input_zero_point = {1, 1, 1};
  return storage;
}

}  // namespace needlefish::formats
