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

  void multiply(Range rows, Range panels, float* sums) const override {
    Expanded expanded;
    RunPanel weights = run_panel(panels, expanded);
    const Buffer<std::uint32_t> code_sums = find_code_sums(panels, weights.panel);
    weights.code_sums = code_sums.data();
    TiledBand band = band_of(rows);
    band.run_terms = &run_terms_[rows.first * runs];
    if (scheme_.activation_zero_points) band.zero_points = &zero_points_[rows.first];
    kernel.multiply(weights, band, sums);
  }

 private:
  [[nodiscard]] Buffer<std::uint32_t> find_code_sums(Range panels, const PanelBlock& codes) const {
    const bool are_stored = stores_code_sums(weight.layout.info);
    // For one row, the kernel finds them while the codes are in the first-level cache.
    if (!scheme_.activation_zero_points || (!are_stored && call_.x.rows == 1)) return {};
    Buffer<std::uint32_t> code_sums(panels.count * runs * kPanelChannels, memory);
    if (!are_stored) {
      kernels_.sum_codes(codes, code_sums.data());
      return code_sums;
    }
    const auto* const stored =
        reinterpret_cast<const std::uint32_t*>(&weight.bytes[sections.code_sums]) +
        panels.first * runs * kPanelChannels;
    const auto offsets =
        static_cast<std::uint32_t>(kernels_.code_offset * sections.positions / runs);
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
    const int factor = scheme_.zero_points == ZeroPoints::kNone
                           ? zero_code(scheme_.weight) - kernels_.code_offset
                           : 1;
    const std::int64_t run_size = sections.positions / runs;
    const auto sum_of_zeros = static_cast<std::int32_t>(run_size * zero_points_[row]);
    for (std::int64_t run = 0; run < runs; ++run) {
      const auto part = ordered.subspan(run * run_size, run_size);
      run_terms_[tile.first * runs + run * tile.count + row - tile.first] =
          factor * (sum_of_zeros - std::accumulate(part.begin(), part.end(), 0));
    }
  }

  const Gemm& call_;
  const Scheme& scheme_;
  const IntegerWidthKernels& kernels_;
  // Of a pass.
  Buffer<std::int32_t> zero_points_;
  Buffer<std::int32_t> run_terms_;
};

}  // namespace

Owned<Product> make_integer_product(const Gemm& call, const InstructionSet& set,
                                    const Context& context) {
  const PackedLayout& layout = call.weight.layout;
  const bool has_short_runs = layout.info.groups > 1 && layout.slot_size == kShortRun;
  const bool has_nibbles = takes_nibbles(layout.info.scheme.weight);
  const IntegerWidthKernels& kernels = has_nibbles ? set.integers->nibbles : set.integers->bytes;
  const TileKernel* tiles = &kernels.tiles;
  if (set.matrices != nullptr &&
      call.x.rows >= (has_nibbles ? set.matrices->least_nibble_rows : set.matrices->least_rows)) {
    tiles = has_nibbles ? &set.matrices->integer_nibbles : &set.matrices->integer_bytes;
  } else if (has_nibbles && has_short_runs && set.integers->short_nibble_runs != nullptr) {
    tiles = set.integers->short_nibble_runs;
  }
  return make_owned<IntegerProduct>(context.memory, call, kernels, *tiles, set.floats->expansion,
                                    context);
}

}  // namespace needlefish::cpu
