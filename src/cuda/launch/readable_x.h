// The prologue's result, which is x as the main loops need it: aligned rows, in the packed order of
// columns, normalised and quantised as the call says. The caller's own x is used if it suits.
// Otherwise a kernel makes a copy in scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cuda/launch/product.h"
#include "cuda/runtime/architecture.h"
#include "cuda/runtime/kernel_source.h"

namespace needlefish::cuda {

// Whether loads of `bytes` take rows whole, and so never reach past the end of x.
bool has_whole_loads(const layout::SourceRows& rows, int element_bytes, int bytes);

// The pitch of a copy of x. TMA is several times as quick on rows that start at a cache line.
std::int64_t pitch_for(std::int64_t row_bytes);

// Queues the quantiser alone, to fill a caller's arrays. The device's context must be current.
void quantize_into(const ActivationBuffers& out, const MatrixView& x, const PackedView& weight,
                   const Architecture& architecture, const Context& context);

struct ReadableX {
  // The constructor launches nothing. If scratch_bytes is not zero, make() must follow.
  ReadableX(const Product& product, bool compresses);

  void make(const Product& product, std::byte* scratch, const Architecture& architecture,
            const Context& context);

  // The kernels that make() can launch for this product, whatever the address and strides of x.
  static std::vector<KernelSource> possible_kernels(const Product& product, bool compresses,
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
