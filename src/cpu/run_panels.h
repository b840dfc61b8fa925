// Gives tile kernels a weight in the form that they read. They multiply dense nibbles and bytes,
// and scale by plain floats. Anything more compact is first expanded, a block at a time, into the
// first-level cache, where every row of a band shares it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/instruction_sets.h"
#include "cpu/packed_layout.h"
#include "cpu/product.h"

namespace needlefish::cpu {

class RunPanels {
 public:
  // The weight's positions are cut into `runs`, and x has `rows`.
  RunPanels(const PackedView& weight, const Sections& sections, const ColumnTables& tables,
            std::int64_t runs, std::int64_t rows, const ExpansionKernels& kernels);

  // The runs of a block. No sum depends on this.
  [[nodiscard]] std::int64_t block_runs() const { return block_runs_; }
  // The scratch memory that read() needs for each panel.
  [[nodiscard]] std::int64_t scratch_bytes() const { return code_bytes_ + scale_bytes_; }
  // Whether one row gains from taking several panels together.
  [[nodiscard]] bool streams() const { return streams_; }

  // Of one block. The result may point into `scratch`.
  [[nodiscard]] RunPanel read(Range panels, Range runs, std::byte* scratch) const;

 private:
  const Sections& sections_;
  PanelSlots stored_;
  const ExpansionKernels& kernels_;
  Expand expand_;  // Null if the kernels read the stored codes.
  int operand_bits_;
  std::int64_t block_runs_;
  // Of a block of one panel, if they are expanded, and otherwise 0.
  std::int64_t code_bytes_ = 0;
  std::int64_t scale_bytes_ = 0;
  bool streams_;
};

}  // namespace needlefish::cpu
