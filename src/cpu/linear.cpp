// Blocking and threading, for every instruction set.
//
// Rows of x are taken in passes. A pass first copies its rows to floats, in the weight's order of
// columns. Threads then share out tiles of y, each a band of rows by one panel. One thread sums a
// tile over all of K, block by block, so the bits do not depend on how many threads there are.
#include "needlefish/linear.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <memory>
#include <numbers>
#include <optional>
#include <span>
#include <vector>

#include "core/codes.h"
#include "core/column_plan.h"
#include "core/float_bits.h"
#include "core/integers.h"
#include "core/parallel.h"
#include "core/token_code.h"
#include "cpu/backend.h"
#include "cpu/instruction_sets.h"
#include "cpu/packed_layout.h"
#include "cpu/panel.h"
#include "cpu/tokens.h"

namespace needlefish::cpu {
namespace {

static_assert(kBlockPositions % kLargestSlot == 0);

// A thread works on a band by several panels at once, so that it fetches each block of x once for
// all of them. That block and their sums stay in the second-level cache.
constexpr std::int64_t kBandRows = 240;
constexpr std::int64_t kPanelsAtOnce = 4;
constexpr std::int64_t kPassFloats = std::int64_t{1} << 21;
// Below this, waking threads costs more than it saves.
constexpr std::int64_t kLeastParallelProducts = std::int64_t{1} << 17;

struct Range {
  std::int64_t first;
  std::int64_t count;
};

// Part number `index` of `whole`, cut into parts of `size`.
Range part_of(Range whole, std::int64_t size, std::int64_t index) {
  return {whole.first + index * size, std::min(size, whole.count - index * size)};
}

// Whole bands, and at least one.
std::int64_t rows_in_pass(std::int64_t blocks) {
  return std::max<std::int64_t>(kPassFloats / (kBandRows * blocks * kBlockPositions), 1) *
         kBandRows;
}

// NaN passes through each.
float activate(float value, Activation activation) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return value < 0 ? 0 : value;
    case Activation::kSilu:
      return value / (1 + std::exp(-value));
    case Activation::kGelu:
      return 0.5F * value * std::erfc(-value / std::numbers::sqrt2_v<float>);
  }
  return value;
}

const DecoderKernels& decoder_for(const Scheme& scheme, const MicroKernels& kernels) {
  if (scheme.weight == WeightElement::kFp4) return kernels.fp4;
  if (scheme.weight == WeightElement::kFp8) return kernels.fp8;
  if (scheme.weight == WeightElement::kInt8) return kernels.int8;
  return scheme.zero_points == ZeroPoints::kFloat ? kernels.int4_float_zero_points : kernels.int4;
}

// Writes a token's codes as floats, and returns the scale that is left for its sums.
float widen(const Token& token, const Scheme& scheme, float* values) {
  if (is_integer(scheme.activation)) {
    std::ranges::transform(token.codes, values, [zero_point = token.zero_point](std::uint8_t code) {
      return static_cast<float>(static_cast<std::int8_t>(code) - zero_point);
    });
  } else {
    std::ranges::transform(token.codes, values,
                           [](std::uint8_t code) { return e4m3_to_float(code); });
  }
  if (token.scales.size() == 1) return token.scales.front();
  for (std::int64_t group = 0; group < std::ssize(token.scales); ++group) {
    const Range columns =
        part_of({0, std::ssize(token.codes)}, scheme.activation_group_size, group);
    const float scale = token.scales[group];
    for (float& value : std::span(values + columns.first, columns.count)) value *= scale;
  }
  return 1;
}

class Product {
 public:
  Product(const LinearCall& call, const MicroKernels& kernels)
      : call_(call),
        kernels_(kernels),
        decoder_(decoder_for(call.weight.layout.info.scheme, kernels)),
        sections_(call.weight.layout),
        tables_(read_column_tables("linear", call.weight)),
        blocks_(divide_up(sections_.positions, kBlockPositions)),
        pass_rows_(std::min(call.x.rows, rows_in_pass(blocks_))),
        inputs_(std::make_unique_for_overwrite<float[]>(blocks_ * pass_rows_ * kBlockPositions)),
        token_scales_(pass_rows_, 1) {}

  void run(const ParallelFor& threads) {
    const ParallelFor this_thread;
    for (std::int64_t index = 0; index < divide_up(call_.x.rows, pass_rows_); ++index) {
      pass_ = part_of({0, call_.x.rows}, pass_rows_, index);
      const std::int64_t inputs = pass_.count * sections_.positions;
      run_parallel(inputs < kLeastParallelInputs ? this_thread : threads, pass_.count,
                   [&](std::int64_t begin, std::int64_t end) {
                     prepare_rows({pass_.first + begin, end - begin});
                   });
      const std::int64_t products = inputs * sections_.panels * kPanelChannels;
      run_parallel(products < kLeastParallelProducts ? this_thread : threads,
                   divide_up(pass_.count, kBandRows) * sections_.panels,
                   [&](std::int64_t begin, std::int64_t end) { compute_tiles(begin, end); });
    }
  }

 private:
  // inputs_ is [blocks][pass rows][kBlockPositions].
  [[nodiscard]] float* input_block(std::int64_t block, std::int64_t row) const {
    return &inputs_[(block * pass_rows_ + row - pass_.first) * kBlockPositions];
  }

  [[nodiscard]] Range positions_of(std::int64_t block) const {
    return part_of({0, sections_.positions}, kBlockPositions, block);
  }

  void prepare_rows(Range rows) {
    const MatrixView& x = call_.x;
    // Zeros lie on both sides of the row: at kNoColumn, and at the positions past K.
    std::vector<float> padded(1 + sections_.positions);
    float* const values = padded.data() - kNoColumn;
    const Scheme& scheme = call_.weight.layout.info.scheme;
    std::optional<TokenReader> tokens;
    if (quantizes_activations(scheme)) tokens.emplace(x, call_.weight, call_.quantized_x);
    for (std::int64_t row = rows.first; row < rows.first + rows.count; ++row) {
      if (tokens) {
        token_scales_[row - pass_.first] = widen(tokens->read(row), scheme, values);
      } else {
        load_floats(x.data, x.type, row * x.row_stride, x.column_stride,
                    std::span(values, x.columns));
      }
      for (std::int64_t block = 0; block < blocks_; ++block) {
        const auto [first, count] = positions_of(block);
        if (tables_.source_column.empty()) {
          std::copy_n(values + first, count, input_block(block, row));
        } else {
          std::ranges::transform(tables_.source_column.subspan(first, count),
                                 input_block(block, row),
                                 [=](std::int32_t column) { return values[column]; });
        }
      }
    }
  }

  // Tiles are numbered along each band in turn.
  void compute_tiles(std::int64_t tile, std::int64_t end) const {
    std::vector<float> sums;  // [panels][rows][kPanelChannels]
    while (tile < end) {
      const Range rows = part_of(pass_, kBandRows, tile / sections_.panels);
      const std::int64_t first_panel = tile % sections_.panels;
      // A few rows stay in cache anyway, and the weights are then best read as one stream.
      const std::int64_t at_once = rows.count <= kernels_.most_rows_for_codes ? 1 : kPanelsAtOnce;
      const Range panels{first_panel,
                         std::min({at_once, end - tile, sections_.panels - first_panel})};
      const std::int64_t tile_size = rows.count * kPanelChannels;
      sums.assign(panels.count * tile_size, 0);
      for (std::int64_t block = 0; block < blocks_; ++block) {
        for (std::int64_t i = 0; i < panels.count; ++i) {
          accumulate(rows, panels.first + i, block, &sums[i * tile_size]);
        }
      }
      for (std::int64_t i = 0; i < panels.count; ++i) {
        finish(rows, panels.first + i, &sums[i * tile_size]);
      }
      tile += panels.count;
    }
  }

  [[nodiscard]] PanelBlock panel_block(std::int64_t panel, Range positions) const {
    const PackedLayout& layout = call_.weight.layout;
    const std::byte* const bytes = &call_.weight.bytes[panel * sections_.panel_size];
    // Slots are a power of two in size, and dividing would be felt at one row.
    const int slot_shift = std::countr_zero(static_cast<std::uint32_t>(layout.slot_size));
    return {
        .codes = bytes + positions.first * sections_.position_size,
        .scales = bytes + sections_.scales,
        .zero_points = bytes + sections_.zero_points,
        .slot_group = &tables_.slot_group[positions.first >> slot_shift],
        .slots = positions.count >> slot_shift,
        .slot_size = layout.slot_size,
        .scale_type = layout.info.scale_type,
        .zero_point_kind = layout.info.scheme.zero_points,
        .zero_code = static_cast<float>(zero_code(layout.info.scheme.weight)),
    };
  }

  void accumulate(Range rows, std::int64_t panel, std::int64_t block, float* sums) const {
    const Range positions = positions_of(block);
    const PanelBlock codes = panel_block(panel, positions);
    const float* const x = input_block(block, rows.first);
    if (rows.count <= kernels_.most_rows_for_codes) {
      decoder_.multiply_codes(codes, x, rows.count, sums);
      return;
    }
    alignas(64) std::array<float, kBlockPositions * kPanelChannels> weights;
    decoder_.decode(codes, weights.data());
    kernels_.multiply_floats(weights.data(), positions.count, x, rows.count, sums);
  }

  void apply_channel_scales(std::int64_t first_channel, std::span<float> sums) const {
    const ChannelScales use = call_.weight.layout.info.channel_scales;
    if (use == ChannelScales::kNone) return;
    const float* const scales =
        reinterpret_cast<const float*>(&call_.weight.bytes[sections_.channel_scales]) +
        first_channel;
    if (use == ChannelScales::kDivide) {
      std::transform(sums.begin(), sums.end(), scales, sums.begin(), std::divides());
    } else {
      std::transform(sums.begin(), sums.end(), scales, sums.begin(), std::multiplies());
    }
  }

  void finish(Range rows, std::int64_t panel, float* sums) const {
    const std::int64_t n = call_.weight.layout.info.n;
    const Range channels = part_of({0, n}, kPanelChannels, panel);
    std::array<float, kPanelChannels> bias{};
    if (call_.bias != nullptr) {
      load_floats(call_.bias, call_.x.type, channels.first, 1,
                  std::span(bias).first(channels.count));
    }
    for (std::int64_t row = 0; row < rows.count; ++row) {
      const std::span values(sums + row * kPanelChannels, channels.count);
      apply_channel_scales(channels.first, values);
      const float token_scale = token_scales_[rows.first + row - pass_.first];
      for (std::size_t i = 0; i < values.size(); ++i) {
        values[i] = activate(values[i] * token_scale + bias[i], call_.activation);
      }
      store_floats(call_.y, call_.x.type, (rows.first + row) * n + channels.first, values);
    }
  }

  const LinearCall& call_;
  const MicroKernels& kernels_;
  const DecoderKernels& decoder_;
  Sections sections_;
  ColumnTables tables_;
  std::int64_t blocks_;
  std::int64_t pass_rows_;
  Range pass_{};  // The rows that inputs_ holds.
  std::unique_ptr<float[]> inputs_;
  std::vector<float> token_scales_;  // [pass rows]
};

}  // namespace

void linear(const LinearCall& call, const Context& context, std::string_view instruction_set) {
  Product(call, micro_kernels(instruction_set)).run(context.parallel_for);
}

}  // namespace needlefish::cpu
