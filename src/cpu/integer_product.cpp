// Integer codes of x times integer weights. Over a run of positions that share a scale, with c a
// weight's code and z its zero point, and t a token's code and u its zero point,
//
//   Σ (c - z) (t - u)  =  Σ c t  -  z Σ (t - u)  -  u Σ c
//
// so the inner loop multiplies codes as they are stored. The terms may wrap; their total fits.
#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "core/codes.h"
#include "core/column_plan.h"
#include "core/integers.h"
#include "cpu/packed_layout.h"
#include "cpu/product.h"
#include "cpu/tokens.h"

namespace needlefish::cpu {
namespace {

// Of x. With a panel beside them, they fit a second-level cache of 512 KiB.
constexpr std::int64_t kBandBytes = 384 * 1024;
// With fewer, fetching the weights again for each band costs more than missing that cache.
constexpr std::int64_t kLeastBandRows = 48;
constexpr std::int64_t kMostBandRows = 240;

// A run is a slot, or all of K if that has one scale.
std::int64_t count_runs(const PackedLayout& layout) {
  if (layout.info.groups > 1) return layout.slots;
  // Only where both factors reach 255 can a whole sum pass 31 bits. Half of it cannot.
  const Scheme& scheme = layout.info.scheme;
  const bool is_wide = !takes_nibbles(scheme.weight) && scheme.activation_zero_points &&
                       scheme.zero_points != ZeroPoints::kNone;
  return is_wide && layout.slots * layout.slot_size > kMaxQuantizedInputs / 2 ? 2 : 1;
}

class IntegerProduct final : public Product {
 public:
  IntegerProduct(const LinearCall& call, const IntegerKernels& kernels)
      : call_(call),
        scheme_(call.weight.layout.info.scheme),
        kernels_(takes_nibbles(scheme_.weight) ? kernels.nibbles : kernels.bytes),
        sections_(call.weight.layout),
        tables_(read_column_tables("linear", call.weight)),
        runs_(count_runs(call.weight.layout)),
        run_size_(sections_.positions / runs_),
        zero_points_(std::min(call.x.rows, blocking().pass)),
        codes_(std::make_unique_for_overwrite<std::int8_t[]>(zero_points_.size() *
                                                             sections_.positions)),
        run_terms_(std::make_unique_for_overwrite<std::int32_t[]>(zero_points_.size() * runs_)) {}

  [[nodiscard]] RowBlocking blocking() const override {
    const std::int64_t tile = kernels_.tile_rows;
    const std::int64_t rows =
        std::clamp(kBandBytes / sections_.positions, kLeastBandRows, kMostBandRows);
    const std::int64_t band = rows / tile * tile;
    return {tile, tile, band, rows_in_pass(band, sections_.positions)};
  }

  [[nodiscard]] std::int64_t panels_at_once(std::int64_t /*rows*/) const override { return 1; }

  void prepare(std::int64_t pass_first, Range rows, std::span<float> token_scales) override {
    TokenReader reader(call_.x, call_.weight, call_.quantized_x);
    std::vector<std::int8_t> ordered(sections_.positions);
    for (std::int64_t index = 0; index < divide_up(rows.count, kernels_.tile_rows); ++index) {
      const Range tile = part_of(rows, kernels_.tile_rows, index);
      for (std::int64_t row = tile.first; row < tile.first + tile.count; ++row) {
        const Token token = reader.read(pass_first + row);
        token_scales[row] = token.scales.front();
        zero_points_[row] = token.zero_point;
        order(token, ordered);
        store_row(ordered, tile, row);
      }
    }
  }

  void multiply(Range rows, Range panels, float* sums) const override {
    const PanelBlock panel =
        slots_of(call_.weight, sections_, tables_, panels.first, 0, runs_, run_size_);
    std::vector<std::uint32_t> code_sums;
    if (scheme_.activation_zero_points) {
      code_sums.resize(runs_ * kPanelChannels);
      kernels_.sum_codes(panel, code_sums.data());
    }
    const bool is_last = panels.first + 1 == sections_.panels;
    kernels_.multiply({.panel = panel,
                       .code_sums = code_sums.empty() ? nullptr : code_sums.data(),
                       .next_panel = is_last ? 0 : sections_.panel_size},
                      {.codes = &codes_[rows.first * sections_.positions],
                       .run_terms = &run_terms_[rows.first * runs_],
                       .zero_points = &zero_points_[rows.first],
                       .rows = rows.count},
                      sums);
  }

 private:
  // Positions with no column get the code of zero.
  void order(const Token& token, std::span<std::int8_t> ordered) const {
    const auto zero = static_cast<std::int8_t>(token.zero_point);
    if (tables_.source_column.empty()) {
      std::ranges::fill(std::ranges::copy(token.codes, ordered.begin()).out, ordered.end(), zero);
      return;
    }
    std::ranges::transform(tables_.source_column, ordered.begin(), [&](std::int32_t column) {
      return column == kNoColumn ? zero : static_cast<std::int8_t>(token.codes[column]);
    });
  }

  // In the form that TokenBand describes.
  void store_row(std::span<const std::int8_t> ordered, Range tile, std::int64_t row) {
    const std::int64_t within = row - tile.first;
    std::int8_t* const codes = &codes_[tile.first * sections_.positions + within * kWordPositions];
    for (std::int64_t position = 0; position < std::ssize(ordered); position += kWordPositions) {
      std::memcpy(codes + position * tile.count, &ordered[position], kWordPositions);
    }
    const int factor = scheme_.zero_points == ZeroPoints::kNone
                           ? zero_code(scheme_.weight) - kernels_.code_offset
                           : 1;
    const auto sum_of_zeros = static_cast<std::int32_t>(run_size_ * zero_points_[row]);
    for (std::int64_t run = 0; run < runs_; ++run) {
      const auto part = ordered.subspan(run * run_size_, run_size_);
      run_terms_[tile.first * runs_ + run * tile.count + within] =
          factor * (sum_of_zeros - std::accumulate(part.begin(), part.end(), 0));
    }
  }

  const LinearCall& call_;
  const Scheme& scheme_;
  const IntegerWidthKernels& kernels_;
  Sections sections_;
  ColumnTables tables_;
  std::int64_t runs_;
  std::int64_t run_size_;
  // Of a pass.
  std::vector<std::int32_t> zero_points_;
  std::unique_ptr<std::int8_t[]> codes_;
  std::unique_ptr<std::int32_t[]> run_terms_;
};

}  // namespace

std::unique_ptr<Product> make_integer_product(const LinearCall& call,
                                              const IntegerKernels& kernels) {
  return std::make_unique<IntegerProduct>(call, kernels);
}

}  // namespace needlefish::cpu
