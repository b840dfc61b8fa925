// Gives tile kernels a weight in the form that they read. They multiply dense nibbles and bytes,
// and scale by plain floats. Anything more compact is first expanded into the cache, a block at a
// time, where every row of a band shares it. One row has nothing to share, so its kernel decodes in
// registers if it can.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/instruction_sets.h"
#include "cpu/packed_layout.h"
#include "cpu/product.h"

namespace needlefish::cpu {

// Whether a call has one row, and a weight that a kernel's multiply_stored would spare expanding.
bool prefers_stored_form(const Gemm& call);

class RunPanels {
 public:
  // The weight's positions are cut into `runs`. `as_stored` leaves all decoding to the tile kernel.
  RunPanels(const PackedView& weight, const Sections& sections, const ColumnTables& tables,
            std::int64_t runs, bool as_stored, const ExpansionKernels& kernels);

  // The runs of a block. No sum depends on this.
  [[nodiscard]] std::int64_t block_runs() const { return block_runs_; }
  // The scratch memory that read() needs. With any, it takes one panel at a time.
  [[nodiscard]] std::int64_t scratch_bytes() const {
    return code_bytes_ + scale_bytes_ + minimum_bytes_;
  }

  // Of one block. The result may point into `scratch`.
  [[nodiscard]] RunPanel read(Range panels, Range runs, std::byte* scratch) const;

 private:
  const Sections& sections_;
  PanelSlots stored_;
  const ExpansionKernels& kernels_;
  bool looks_up_;
  Expand expand_ = nullptr;
  std::int64_t run_scale_bytes_;
  std::int64_t block_runs_;
  // Of a block, if they are expanded.
  std::int64_t code_bytes_ = 0;
  std::int64_t scale_bytes_ = 0;
  std::int64_t minimum_bytes_ = 0;
};

}  // namespace needlefish::cpu
