// x as bfloat16, times codes of up to 4 bits, where the processor multiplies pairs of those.
#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "core/column_plan.h"
#include "core/token_code.h"
#include "cpu/tiled_product.h"

namespace needlefish::cpu {
namespace {

using Bits = std::uint16_t;

void load_row(const MatrixView& x, std::int64_t row, Bits* values) {
  const Bits* const first = static_cast<const Bits*>(x.data) + row * x.row_stride;
  if (x.column_stride == 1) {
    std::memcpy(values, first, x.columns * sizeof(Bits));
    return;
  }
  for (std::int64_t column = 0; column < x.columns; ++column) {
    std::memcpy(values + column, first + column * x.column_stride, sizeof(Bits));
  }
}

// The instruction takes subnormal inputs and sums for zero. Neither arises unless some input is
// below 2^-118: its last bit times FP4's least step is otherwise a normal number.
bool has_tiny_values(const MatrixView& x) {
  constexpr Bits kLeastSafe = (127 - 118) << 7;
  std::vector<Bits> values(x.columns);
  Bits tiny = 0;
  for (std::int64_t row = 0; row < x.rows; ++row) {
    load_row(x, row, values.data());
    for (const Bits bits : values) {
      tiny |= static_cast<Bits>(static_cast<Bits>((bits & 0x7FFF) - 1) < kLeastSafe - 1);
    }
  }
  return tiny != 0;
}

class Bfloat16Product final : public TiledProduct<Bits> {
 public:
  Bfloat16Product(const LinearCall& call, const TileKernel& tile_kernel)
      : TiledProduct(call, tile_kernel, call.weight.layout.slots), x_(call.x) {}

  void prepare(std::int64_t pass_first, Range rows, std::span<float> /*token_scales*/) override {
    // Zeros lie on both sides of the row: at kNoColumn, and at the positions past K.
    std::vector<Bits> padded(1 + sections.positions);
    Bits* const values = padded.data() - kNoColumn;
    std::vector<Bits> ordered(sections.positions);
    for (std::int64_t row = rows.first; row < rows.first + rows.count; ++row) {
      load_row(x_, pass_first + row, values);
      if (tables.source_column.empty()) {
        std::copy_n(values, ordered.size(), ordered.begin());
      } else {
        std::ranges::transform(tables.source_column, ordered.begin(),
                               [=](std::int32_t column) { return values[column]; });
      }
      // The kernel pairs each position with the next but one.
      for (std::size_t i = 0; i < ordered.size(); i += 4) std::swap(ordered[i + 1], ordered[i + 2]);
      store_inputs(ordered.data(), tile_of(rows, row), row);
    }
  }

  void multiply(Range rows, Range panels, float* sums) const override {
    kernel.multiply(run_panel(panels.first), band_of(rows), sums);
  }

 private:
  MatrixView x_;
};

}  // namespace

bool suits_bfloat16_product(const LinearCall& call) {
  const Scheme& scheme = call.weight.layout.info.scheme;
  return call.x.type == FloatType::kBFloat16 && !quantizes_activations(scheme) &&
         takes_nibbles(scheme.weight) && scheme.zero_points != ZeroPoints::kFloat &&
         !has_tiny_values(call.x);
}

std::unique_ptr<Product> make_bfloat16_product(const LinearCall& call, const TileKernel& kernel) {
  return std::make_unique<Bfloat16Product>(call, kernel);
}

}  // namespace needlefish::cpu
