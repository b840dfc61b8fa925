// The product of bfloat16 x and either bfloat16 weights or codes of up to 4 bits, on processors
// that multiply pairs of bfloat16.
//
// Their instructions, vdpbf16ps and AMX's tdpbf16ps, are no less exact than float32, but flush
// subnormals to zero. A row that they might harm takes the float product: with 4-bit weights, one
// that has a nonzero magnitude below 2^-117.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "core/column_plan.h"
#include "core/float_bits.h"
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

// Whether bfloat16 holds the value of each nibble exactly. Other schemes take the float product.
bool has_bfloat16_nibbles(const Scheme& scheme) {
  return takes_nibbles(scheme.weight) && !has_fine_values(scheme.weight) &&
         scheme.zero_points != ZeroPoints::kFloat;
}

// The count is a multiple of kWordPositions. That many sums do not wait for each other.
float sum_of(std::span<const Bits> values) {
  std::array<float, kWordPositions> sums{};
  for (std::size_t first = 0; first < values.size(); first += sums.size()) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += bfloat16_to_float(values[first + i]);
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

// The instruction takes subnormal inputs and sums for zero. No sum is subnormal if the product of
// the least bits of x and the weights is normal, and a bfloat16's is over 2^-8 of its magnitude.
double least_safe_input(const PackedView& weight) {
  constexpr float kLeastNormal = 0x1p-126F;
  float least_step = 0.5F;  // FP4's.
  if (has_bfloat16_codes(weight.layout.info)) {
    float least = 0;
    std::memcpy(&least, &weight.bytes[Sections(weight.layout).least_weight], sizeof least);
    if (least < kLeastNormal) return std::numeric_limits<double>::infinity();
    least_step = least * 0x1p-8F;
  }
  return kLeastNormal * std::max(0x1p8 / least_step, 1.0);
}

class Bfloat16Product final : public TiledProduct<Bits> {
 public:
  Bfloat16Product(const Gemm& call, const TileKernel& tile_kernel,
                  const ExpansionKernels& expansion, std::int64_t run_count, const Context& context)
      : TiledProduct(call, tile_kernel, expansion, run_count, context.memory), x_(call.x) {}

  void prepare(std::int64_t pass_first, Range rows, std::span<float> /*token_scales*/) override {
    // Zeros lie on both sides of the row: at kNoColumn, and at the positions past K.
    const Buffer<Bits> padded(1 + sections.positions, 0, memory);
    Bits* const values = padded.data() - kNoColumn;
    const Buffer<Bits> ordered(sections.positions, memory);
    for (std::int64_t row = rows.first; row < rows.first + rows.count; ++row) {
      load_row(x_, pass_first + row, values);
      if (tables.source_column.empty()) {
        std::copy_n(values, ordered.size(), ordered.begin());
      } else {
        std::ranges::transform(tables.source_column, ordered.begin(),
                               [=](std::int32_t column) { return values[column]; });
      }
      if (takes_nibbles(weight.layout.info.scheme.weight)) {
        // Their kernel pairs each position with the next but one.
        for (std::int64_t i = 0; i < sections.positions; i += 4)
          std::swap(ordered[i + 1], ordered[i + 2]);
      }
      store_inputs(ordered.data(), tile_of(rows, row), row);
      if (!has_minimums()) continue;
      for_each_run(tile_of(rows, row), row, [&](std::int64_t run, std::int64_t entry) {
        store_input_sum(entry, sum_of(std::span(ordered).subspan(run * run_size, run_size)));
      });
    }
  }

 private:
  MatrixView x_;
};

}  // namespace

AlikeRows find_alike_rows(const Gemm& call, std::int64_t first, const InstructionSet& set,
                          const Context& context) {
  const MatrixView& x = call.x;
  const WeightInfo& info = call.weight.layout.info;
  // A matrix unit sums in another order than the float product, so a batch must not decide.
  const bool has_kernels =
      set.bfloat16 != nullptr ||
      (set.matrices != nullptr && (context.batch_invariant || x.rows >= set.matrices->least_rows));
  if (!has_kernels || x.type != FloatType::kBFloat16 || quantizes_activations(info.scheme) ||
      !(has_bfloat16_nibbles(info.scheme) || has_bfloat16_codes(info))) {
    return {{first, x.rows - first}, false};
  }
  const double least_safe = least_safe_input(call.weight);
  const Buffer<Bits> values(x.columns, context.memory);
  const auto suits = [&](std::int64_t row) {
    load_row(x, row, values.data());
    return std::isfinite(least_safe) && least_bfloat16(values.data(), x.columns) >= least_safe;
  };
  const bool suited = suits(first);
  std::int64_t end = first + 1;
  while (end < x.rows && suits(end) == suited) ++end;
  return {{first, end - first}, suited};
}

Owned<Product> make_bfloat16_product(const Gemm& call, const InstructionSet& set,
                                     const Context& context) {
  const PackedLayout& layout = call.weight.layout;
  const Bfloat16Kernels& kernels = set.matrices != nullptr ? set.matrices->bfloat16 : *set.bfloat16;
  // A matrix unit cuts a long run into blocks of its own, which are larger than slots.
  const std::int64_t runs = set.matrices != nullptr && layout.info.groups == 1 ? 1 : layout.slots;
  return make_owned<Bfloat16Product>(
      context.memory, call,
      takes_nibbles(layout.info.scheme.weight) ? kernels.nibbles : kernels.bfloat16,
      set.floats->expansion, runs, context);
}

}  // namespace needlefish::cpu
