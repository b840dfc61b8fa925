// x as the main loops need it: aligned rows, in the packed order of columns, quantised if the
// scheme says so. It is the caller's own where that will do, and otherwise made in scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cuda/architecture.h"
#include "cuda/kernel_source.h"
#include "cuda/sections.h"
#include "needlefish/linear.h"

namespace needlefish::cuda {

struct ReadableX {
  // Only plans. If scratch_bytes is not zero, make() must follow.
  ReadableX(const LinearCall& call, const Sections& sections, bool compresses);

  void make(const LinearCall& call, const Sections& sections, std::byte* scratch,
            const Architecture& architecture, const Context& context);

  // All that make() can launch for this call, whatever the address and strides of x.
  static std::vector<KernelSource> possible_kernels(const LinearCall& call,
                                                    const Sections& sections, bool compresses,
                                                    const Architecture& architecture);

  bool is_compressed;
  const void* data = nullptr;
  std::int64_t columns;
  std::int64_t pitch = 0;  // In bytes.
  const float* scales = nullptr;
  const std::int32_t* zero_points = nullptr;
  const std::byte* tails = nullptr;
  std::int64_t scratch_bytes = 0;  // A multiple of 16.
};

}  // namespace needlefish::cuda
