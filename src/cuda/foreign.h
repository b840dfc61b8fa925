// Products with a weight in another library's layout, for `needlefish.compat`. layout/foreign.h has
// the layouts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "cuda/launch/product.h"

namespace needlefish::cuda {

// Arrays are on the device, contiguous and aligned to 16 bytes. Those that the format has no use
// for are empty.
struct ForeignCall {
  using Bytes = std::span<const std::byte>;

  layout::Order order;
  layout::Code code;
  std::int64_t n;
  Bytes codes;
  Bytes metadata;
  Bytes scales;  // [G, N], if there are several groups.
  Bytes zero_points;
  bool zero_points_are_floats;
  Bytes channel_scales;
  Bytes groups;          // [K] int32. If it is empty, groups are equal and fit slots.
  Bytes source_columns;  // [K] int32.
  // x has y's type. An x of 8-bit codes comes with `x_scales`, and its strides count bytes.
  MatrixView x;
  bool x_is_packed;  // Whether a byte of x holds two codes.
  Bytes x_scales;
  Bytes bias;
  void* y;  // [M, N] or, for CUTLASS's sparse product, [N, M].
};

// Whether equal groups of this size can do without `groups`.
bool fits_slots(std::int64_t group_size, bool is_sparse);

// Throws if an array has another size than the format gives it.
Product product_of(const ForeignCall& call);

}  // namespace needlefish::cuda
