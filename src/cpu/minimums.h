// The part of a tiled product that a weight's minimums make. Over a run with scale s and minimum m,
//
//   Σ (c s + m) x  =  s Σ c x  +  m Σ x
//
// so the tile kernels multiply plain codes. The rest is a small float product, with a column for
// each run.
#pragma once

#include <cstdint>

#include "core/buffer.h"
#include "cpu/instruction_sets.h"
#include "cpu/packed_layout.h"
#include "cpu/product.h"

namespace needlefish::cpu {

class MinimumTerms {
 public:
  MinimumTerms(const PackedView& weight, const Sections& sections, const ColumnTables& tables,
               std::int64_t runs, std::int64_t pass_rows, const FloatKernels& kernels,
               std::pmr::memory_resource* memory);

  // `sum` is of a row's elements of x in a run.
  void set(std::int64_t row, std::int64_t run, float sum) {
    block_of(run / kBlockPositions, row)[run % kBlockPositions] = sum;
  }

  // As Product::multiply.
  void add(Range rows, Range panels, float* sums) const;

 private:
  [[nodiscard]] float* block_of(std::int64_t block, std::int64_t row) const {
    return &input_sums_[(block * pass_rows_ + row) * kBlockPositions];
  }

  const Sections& sections_;
  PanelSlots slots_;
  const FloatKernels& kernels_;
  std::int64_t runs_;
  std::int64_t pass_rows_;
  Buffer<float> input_sums_;  // [blocks][pass rows][kBlockPositions]
};

}  // namespace needlefish::cpu
