// Integer codes of x times integer weights. Over a run of positions that share a scale, with c a
// weight's code and z its zero point, and t a token's code and u its zero point,
//
//   Σ (c - z) (t - u)  =  Σ c t  -  z Σ (t - u)  -  u Σ c
//
// so the inner loop multiplies codes as they are stored. The terms may wrap; their total fits.
#include <algorithm>
#include <numeric>

#include "core/codes.h"
#include "core/column_plan.h"
#include "cpu/tiled_product.h"
#include "cpu/tokens.h"

namespace needlefish::cpu {
namespace {

// The zero point of the codes that kernels multiply, in a scheme that stores none.
int implied_zero(const Scheme& scheme) {
  if (scheme.zero_points == ZeroPoints::kMinimum) return 0;
  return looks_up_bytes(scheme) ? kByteZero : middle_code(scheme.weight);
}

class IntegerProduct final : public TiledProduct<std::int8_t> {
 public:
  IntegerProduct(const Gemm& call, const IntegerWidthKernels& kernels,
                 const TileKernel& tile_kernel, const ExpansionKernels& expansion,
                 const Context& context)
      : TiledProduct(call, tile_kernel, expansion, count_runs(call.weight.layout), context.memory),
        call_(call),
        scheme_(weight.layout.info.scheme),
        kernels_(kernels),
        zero_points_(pass_rows, memory),
        run_terms_(pass_rows * runs, memory) {}

  void prepare(std::int64_t pass_first, Range rows, std::span<float> token_scales) override {
    TokenReader reader(call_.x, weight, memory, call_.options.prologue);
    const Buffer<std::int8_t> ordered(sections.positions, memory);
    for (std::int64_t row = rows.first; row < rows.first + rows.count; ++row) {
      const Token token = reader.read(pass_first + row);
      token_scales[row] = token.scales.front();
      zero_points_[row] = token.zero_point;
      order(token, ordered);
      store_inputs(ordered.data(), tile_of(rows, row), row);
      store_run_terms(ordered, tile_of(rows, row), row);
    }
  }

 private:
  void multiply_block(Block block, float* sums) const override {
    const Buffer<std::uint32_t> code_sums = find_code_sums(block.panels, block.weights);
    block.weights.code_sums = code_sums.data();
    block.band.run_terms = &run_terms_[offset_of(block.runs, block.rows.first)];
    if (scheme_.activation_zero_points) block.band.zero_points = &zero_points_[block.rows.first];
    TiledProduct::multiply_block(block, sums);
  }

  [[nodiscard]] Buffer<std::uint32_t> find_code_sums(Range panels, const RunPanel& weights) const {
    if (!scheme_.activation_zero_points) return {};
    const bool are_stored = stores_code_sums(weight.layout.info);
    // For one row, the kernel finds them while the codes are in the first-level cache. The last
    // pass of a larger x may be one row too, which then takes several panels.
    if (!are_stored && (call_.x.rows == 1 || panels.count > 1)) return {};
    Buffer<std::uint32_t> code_sums(panels.count * weights.panel.slots * kPanelChannels, memory);
    if (!are_stored) {
      kernels_.sum_codes(weights.panel, code_sums.data());
      return code_sums;
    }
    const auto* const stored =
        reinterpret_cast<const std::uint32_t*>(&weight.bytes[sections.code_sums]) +
        panels.first * runs * kPanelChannels;
    const auto offsets = static_cast<std::uint32_t>(kernels_.code_offset * run_size);
    std::transform(stored, stored + code_sums.size(), code_sums.begin(),
                   [=](std::uint32_t sum) { return sum - offsets; });
    return code_sums;
  }

  // Positions with no column get the code of zero.
  void order(const Token& token, std::span<std::int8_t> ordered) const {
    const auto zero = static_cast<std::int8_t>(token.zero_point);
    if (tables.source_column.empty()) {
      std::ranges::fill(std::ranges::copy(token.codes, ordered.begin()).out, ordered.end(), zero);
      return;
    }
    std::ranges::transform(tables.source_column, ordered.begin(), [&](std::int32_t column) {
      return column == kNoColumn ? zero : static_cast<std::int8_t>(token.codes[column]);
    });
  }

  void store_run_terms(std::span<const std::int8_t> ordered, Range tile, std::int64_t row) {
    const int factor = scheme_.zero_points == ZeroPoints::kInteger
                           ? 1
                           : implied_zero(scheme_) - kernels_.code_offset;
    const auto sum_of_zeros = static_cast<std::int32_t>(run_size * zero_points_[row]);
    for_each_run(tile, row, [&](std::int64_t run, std::int64_t entry) {
      const auto part = ordered.subspan(run * run_size, run_size);
      const std::int32_t sum = std::accumulate(part.begin(), part.end(), 0) - sum_of_zeros;
      run_terms_[entry] = -factor * sum;
      if (has_minimums()) store_input_sum(entry, static_cast<float>(sum));
    });
  }

  const Gemm& call_;
  const Scheme& scheme_;
  const IntegerWidthKernels& kernels_;
  // Of a pass.
  Buffer<std::int32_t> zero_points_;
  Buffer<std::int32_t> run_terms_;
};

const IntegerWidthKernels& width_kernels(const Scheme& scheme, const IntegerKernels& kernels) {
  if (multiplies_nibbles(scheme)) return kernels.nibbles;
  return is_narrow(code_bits(scheme.weight)) ? kernels.six_bits : kernels.bytes;
}

const TileKernel& vector_kernel(const Gemm& call, const IntegerWidthKernels& kernels) {
  const PackedLayout& layout = call.weight.layout;
  if (layout.info.groups == 1 || layout.slot_size > 32 || prefers_stored_form(call))
    return kernels.tiles;
  const auto [of_16, of_32] = kernels.short_runs;
  const TileKernel* const faster = layout.slot_size == 16 ? of_16 : of_32;
  return faster != nullptr ? *faster : kernels.tiles;
}

}  // namespace

Owned<Product> make_integer_product(const Gemm& call, const InstructionSet& set,
                                    const Context& context) {
  const PackedLayout& layout = call.weight.layout;
  const bool has_nibbles = multiplies_nibbles(layout.info.scheme);
  const IntegerWidthKernels& kernels = width_kernels(layout.info.scheme, *set.integers);
  const TileKernel* tiles = &vector_kernel(call, kernels);
  if (set.matrices != nullptr &&
      call.x.rows >= (has_nibbles ? set.matrices->least_nibble_rows : set.matrices->least_rows)) {
    tiles = has_nibbles ? &set.matrices->integer_nibbles : &set.matrices->integer_bytes;
  }
  return make_owned<IntegerProduct>(context.memory, call, kernels, *tiles, set.floats->expansion,
                                    context);
}

}  // namespace needlefish::cpu
