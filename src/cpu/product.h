// The arithmetic of a call, as the blocking sees it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/buffer.h"
#include "core/gemm.h"
#include "cpu/instruction_sets.h"
#include "cpu/packed_layout.h"

namespace needlefish::cpu {

struct Range {
  std::int64_t first;
  std::int64_t count;
};

// Part number `index` of `whole`, cut into parts of `size`.
constexpr Range part_of(Range whole, std::int64_t size, std::int64_t index) {
  return {whole.first + index * size, std::min(size, whole.count - index * size)};
}

// How a product wants the rows of x cut up. Each is a multiple of the one before.
struct RowBlocking {
  std::int64_t prepared_together;
  std::int64_t tile;  // Their sums fill the registers.
  std::int64_t band;  // At most. They stay in the second-level cache.
  std::int64_t pass;  // At most. They are held in their prepared form.
};

// Whole bands, and at least one.
constexpr std::int64_t rows_in_pass(std::int64_t band_rows, std::int64_t row_bytes) {
  constexpr std::int64_t kPassBytes = std::int64_t{1} << 23;
  return std::max<std::int64_t>(kPassBytes / (band_rows * row_bytes), 1) * band_rows;
}

// Threads may call it at once, for different rows or panels. Ranges count from the start of a pass.
class Product {
 public:
  virtual ~Product() = default;

  [[nodiscard]] virtual RowBlocking blocking() const = 0;
  // How many of the panels that are `left` to multiply together.
  [[nodiscard]] virtual std::int64_t panels_at_once(std::int64_t rows, std::int64_t left) const = 0;

  // Reads `rows` of the pass that starts at row `pass_first` of x. Where a row's sums will lack a
  // scale, sets its entry of `token_scales`, which covers the pass.
  virtual void prepare(std::int64_t pass_first, Range rows, std::span<float> token_scales) = 0;

  // Adds to `sums`, which is [panels][rows][kPanelChannels]. It may prefetch the first panel's `y`.
  virtual void multiply(Range rows, Range panels, float* sums, OutputRows y) const = 0;
};

// The kernel that expands a 2:4 weight's codes, or null for a dense weight.
inline Expand bundle_expansion(const Scheme& scheme, const ExpansionKernels& kernels) {
  if (scheme.sparsity != Sparsity::kWeights) return nullptr;
  const bool in_words = code_bits(scheme.weight) < 8 || multiplies_integers(scheme);
  return in_words ? kernels.bundles_to_words : kernels.bundles_to_bytes;
}

Owned<Product> make_float_product(const Gemm& call, const FloatKernels& kernels,
                                  const Context& context);

// Rows of x that all suit the bfloat16 product, or of which none does.
struct AlikeRows {
  Range rows;
  bool suit_bfloat16;
};

// The longest such run of rows that starts at `first`. None suits a set with no such product.
AlikeRows find_alike_rows(const Gemm& call, std::int64_t first, const InstructionSet& set,
                          const Context& context);
Owned<Product> make_bfloat16_product(const Gemm& call, const InstructionSet& set,
                                     const Context& context);

// The integer product is for schemes that multiplies_integers() accepts.
Owned<Product> make_integer_product(const Gemm& call, const InstructionSet& set,
                                    const Context& context);

}  // namespace needlefish::cpu
