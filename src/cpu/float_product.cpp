// The product of float x and weights that are decoded to floats. K is taken block by block.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <optional>
#include <span>

#include "core/column_plan.h"
#include "core/float_bits.h"
#include "core/integers.h"
#include "core/scales.h"
#include "core/token_code.h"
#include "cpu/packed_layout.h"
#include "cpu/product.h"
#include "cpu/tokens.h"

namespace needlefish::cpu {
namespace {

static_assert(kBlockPositions % kLargestSlot == 0);

// A thread works on a band by several panels at once, so that it fetches each block of x once for
// all of them. That block and their sums stay in the second-level cache.
constexpr std::int64_t kBandRows = 240;
constexpr std::int64_t kPanelsAtOnce = 4;

const DecoderKernels& decoder_for(const WeightInfo& info, int stored_bits,
                                  const FloatKernels& kernels) {
  const Scheme& scheme = info.scheme;
  if (scheme == kUnquantized) {
    if (info.scale_type == ScaleType::kFloat32) return kernels.float32;
    return info.scale_type == ScaleType::kFloat16 ? kernels.float16 : kernels.bfloat16;
  }
  const bool reads_nibbles =
      takes_nibbles(scheme.weight) && (stored_bits == 4 || scheme.sparsity == Sparsity::kWeights);
  const WeightElement read_as =
      is_integer(scheme.weight) && reads_nibbles ? WeightElement::kInt4 : scheme.weight;
  const ElementKernels& element = kernels.quantized[static_cast<std::size_t>(read_as)];
  return has_float_zero_points(scheme) ? element.float_zero_points : element.usual;
}

// Whether a tiny scale could make a decoded weight lose bits as a subnormal. A weight that is a
// whole number of steps cannot, and no multiple of a float16 is tiny.
bool has_fractional_steps(const Scheme& scheme) {
  if (has_superblocks(scheme)) return false;
  return traits_of(scheme.weight).kind == ElementKind::kE4m3 || has_fine_values(scheme.weight) ||
         scheme.zero_points == ZeroPoints::kFloat;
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

class FloatProduct final : public Product {
 public:
  FloatProduct(const Gemm& call, const FloatKernels& kernels, const Context& context)
      : call_(call),
        kernels_(kernels),
        memory_(context.memory),
        rows_for_codes_(context.batch_invariant ? 0 : kernels.most_rows_for_codes),
        sections_(call.weight.layout),
        tables_(read_column_tables("linear", call.weight)),
        slots_(call.weight, sections_, tables_, call.weight.layout.slot_size),
        decoder_(decoder_for(call.weight.layout.info, sections_.code_bits, kernels)),
        expand_(bundle_expansion(call.weight.layout.info.scheme, kernels.expansion)),
        blocks_(divide_up(sections_.positions, kBlockPositions)),
        pass_rows_(std::min(call.x.rows, blocking().pass)),
        inputs_(blocks_ * pass_rows_ * kBlockPositions, memory_) {}

  [[nodiscard]] RowBlocking blocking() const override {
    const std::int64_t row_bytes = blocks_ * kBlockPositions * std::int64_t{sizeof(float)};
    return {1, kernels_.tile_rows, kBandRows, rows_in_pass(kBandRows, row_bytes)};
  }

  [[nodiscard]] std::int64_t panels_at_once(std::int64_t rows, std::int64_t left) const override {
    if (rows > rows_for_codes_) return std::min(kPanelsAtOnce, left);
    return rows == 1 && expand_ == nullptr && left >= decoder_.row_panels ? decoder_.row_panels : 1;
  }

  void prepare(std::int64_t pass_first, Range rows, std::span<float> token_scales) override {
    const MatrixView& x = call_.x;
    // Zeros lie on both sides of the row: at kNoColumn, and at the positions past K.
    const Buffer<float> padded(1 + sections_.positions, 0, memory_);
    float* const values = padded.data() - kNoColumn;
    const Scheme& scheme = call_.weight.layout.info.scheme;
    std::optional<TokenReader> tokens;
    if (quantizes_activations(scheme))
      tokens.emplace(x, call_.weight, memory_, call_.options.prologue);
    for (std::int64_t row = rows.first; row < rows.first + rows.count; ++row) {
      if (tokens) {
        token_scales[row] = widen(tokens->read(pass_first + row), scheme, values);
      } else {
        load_row(x, pass_first + row, std::span(values, x.columns));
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

  void multiply(Range rows, Range panels, float* sums, OutputRows /*y*/) const override {
    if (rows.count <= rows_for_codes_) return multiply_codes(rows, panels, sums);
    std::array<bool, kPanelsAtOnce> is_done{};
    for (std::int64_t i = 0; i < panels.count; ++i) {
      is_done[i] = may_underflow(panels.first + i);
      if (is_done[i])
        multiply_codes(rows, {panels.first + i, 1}, sums + i * rows.count * kPanelChannels);
    }
    alignas(kCacheLine) std::array<float, kBlockPositions * kPanelChannels> weights;
    Expanded expanded;
    for (std::int64_t block = 0; block < blocks_; ++block) {
      for (std::int64_t i = 0; i < panels.count; ++i) {
        if (is_done[i]) continue;
        const auto [first, count] = positions_of(block);
        const std::int64_t panel = panels.first + i;
        const std::byte* const next = call_.weight.bytes.data() + panel * sections_.panel_size +
                                      (first + count) * sections_.position_size;
        decoder_.decode(codes_of(panel, block, expanded), weights.data());
        kernels_.multiply_floats(weights.data(), count, input_block(block, rows.first), rows.count,
                                 sums + i * rows.count * kPanelChannels, next,
                                 count * sections_.position_size);
      }
    }
  }

 private:
  struct alignas(kCacheLine) Expanded : std::array<std::byte, kBlockPositions * kPanelChannels> {};

  // Scales sums, not weights. There is one row, or one panel.
  void multiply_codes(Range rows, Range panels, float* sums) const {
    const std::int64_t most = std::max<std::int64_t>(rows_for_codes_, 1);
    Expanded expanded;
    for (std::int64_t block = 0; block < blocks_; ++block) {
      const PanelBlock codes = codes_of(panels.first, block, expanded);
      for (std::int64_t row = 0; row < rows.count; row += most) {
        decoder_.multiply_codes(codes, {panels.count, sections_.panel_size},
                                input_block(block, rows.first + row),
                                std::min(most, rows.count - row), sums + row * kPanelChannels);
      }
    }
  }

  // Whether a decoded weight of this panel could lose bits as a subnormal.
  [[nodiscard]] bool may_underflow(std::int64_t panel) const {
    const WeightInfo& info = call_.weight.layout.info;
    if (!has_fractional_steps(info.scheme)) return false;
    const std::byte* const stored =
        &call_.weight.bytes[panel * sections_.panel_size + sections_.scales];
    const Buffer<float> scales(info.groups * kPanelChannels, memory_);
    load_scales(stored, info.scale_type, 0, scales);
    int tiny = 0;  // With no early exit the loop vectorises.
    for (const float scale : scales)
      tiny |= static_cast<int>(scale != 0) & static_cast<int>(std::abs(scale) < 0x1p-100F);
    return tiny != 0;
  }

  // inputs_ is [blocks][pass rows][kBlockPositions].
  [[nodiscard]] float* input_block(std::int64_t block, std::int64_t row) const {
    return &inputs_[(block * pass_rows_ + row) * kBlockPositions];
  }

  [[nodiscard]] Range positions_of(std::int64_t block) const {
    return part_of({0, sections_.positions}, kBlockPositions, block);
  }

  // `expanded` comes to hold the codes of a 2:4 weight.
  [[nodiscard]] PanelBlock codes_of(std::int64_t panel, std::int64_t block,
                                    Expanded& expanded) const {
    const Range positions = positions_of(block);
    const std::int32_t slot_size = call_.weight.layout.slot_size;
    // Slots are a power of two in size, and dividing would be felt at one row.
    const int shift = std::countr_zero(static_cast<std::uint32_t>(slot_size));
    PanelBlock codes = slots_.block(panel, positions.first >> shift, positions.count >> shift);
    if (expand_ != nullptr) {
      expand_(codes, expanded.data());
      codes.codes = expanded.data();
      codes.code_bits = codes.code_bits <= 4 ? 4 : 8;
    }
    return codes;
  }

  const Gemm& call_;
  const FloatKernels& kernels_;
  std::pmr::memory_resource* memory_;
  // Up to this many rows decode in registers, where the order of sums depends on their number.
  std::int64_t rows_for_codes_;
  Sections sections_;
  ColumnTables tables_;
  PanelSlots slots_;
  const DecoderKernels& decoder_;
  Expand expand_;
  std::int64_t blocks_;
  std::int64_t pass_rows_;
  Buffer<float> inputs_;
};

}  // namespace

Owned<Product> make_float_product(const Gemm& call, const FloatKernels& kernels,
                                  const Context& context) {
  return make_owned<FloatProduct>(context.memory, call, kernels, context);
}

}  // namespace needlefish::cpu
