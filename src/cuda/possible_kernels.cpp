#include "cuda/possible_kernels.h"

#include <algorithm>
#include <set>
#include <span>
#include <string>

#include "core/column_plan.h"
#include "cuda/backend.h"
#include "cuda/launch/kernel_text.h"
#include "cuda/launch/readable_x.h"
#include "cuda/tuning/chooser.h"
#include "cuda/tuning/tilings.h"

namespace needlefish::cuda {
namespace {

// With a group_index, the size of a slot depends on its groups, which are unknown here.
std::vector<SlotShape> possible_slots(const WeightInfo& info) {
  if (!info.has_group_index) return {plan_slots(info, {})};
  std::vector<SlotShape> shapes;
  for (std::int32_t size = kSmallestSlot; size <= kLargestSlot; size *= 2) {
    const std::int64_t fewest = std::max(info.groups, layout::ceil_div<std::int64_t>(info.k, size));
    if (const SlotShape shape{size, fewest, /*gathers=*/true}; is_plausible(shape, info)) {
      shapes.push_back(shape);
    }
  }
  return shapes;
}

// This list must match what launch_product() launches.
std::vector<KernelSource> kernels_of(const Product& product,
                                     std::span<const layout::Tiling> tilings,
                                     const Architecture& architecture) {
  const layout::Operands& operands = product.operands;
  std::vector<KernelSource> kernels;
  for (const layout::Tiling& tiling : tilings) {
    kernels.push_back(linear_source(operands, tiling, architecture));
    if (layout::Operands first = operands; can_quantize_y(tiling, operands)) {
      first.quantizes_y = true;
      kernels.push_back(linear_source(first, tiling, architecture));
    }
    if (can_have_parts(tiling, operands)) {
      kernels.push_back(add_parts_source(operands, scaling_of(tiling, operands), architecture));
    }
    const auto for_x =
        ReadableX::possible_kernels(product, compresses_x(tiling, operands), architecture);
    kernels.insert(kernels.end(), for_x.begin(), for_x.end());
  }
  if (!operands.is_grouped) return kernels;
  // Either layer of a block may be this one.
  Product first = product;
  first.quantizer.gathers = true;
  const auto gathering = ReadableX::possible_kernels(first, /*compresses=*/false, architecture);
  kernels.insert(kernels.end(), gathering.begin(), gathering.end());
  kernels.insert(
      kernels.end(),
      {route_source(architecture), gather_source(/*is_regular=*/true, architecture),
       gather_source(/*is_regular=*/false, architecture), combine_source(operands, architecture)});
  return kernels;
}

}  // namespace

std::vector<KernelSource> possible_kernels(const WeightInfo& info, FloatType x_type,
                                           const GemmOptions& options,
                                           const Architecture& architecture, bool is_grouped) {
  std::vector<KernelSource> kernels;
  for (const auto& [slot_size, slots, gathers] : possible_slots(info)) {
    const PackedLayout packed{DeviceFamily::kCuda, kLayoutVersion, info, slot_size, slots, gathers};
    const auto more = possible_kernels(packed, x_type, options, architecture, is_grouped);
    kernels.insert(kernels.end(), more.begin(), more.end());
  }
  return kernels;
}

std::vector<KernelSource> possible_kernels(const PackedLayout& packed, FloatType x_type,
                                           const GemmOptions& options,
                                           const Architecture& architecture, bool is_grouped) {
  Product product =
      product_of(Gemm{.x = {.type = x_type}, .weight = {.layout = packed}, .options = options});
  product.operands.is_grouped = is_grouped;
  return kernels_of(product, tilings_for(product.operands, architecture), architecture);
}

std::vector<KernelSource> chosen_kernels(const PackedLayout& packed, FloatType x_type,
                                         const GemmOptions& options, std::int64_t most_rows,
                                         const Context& context) {
  const auto product_with = [&](std::int64_t rows) {
    return product_of(Gemm{.x = {nullptr, x_type, rows, packed.info.k, packed.info.k},
                           .weight = {.layout = packed},
                           .options = options});
  };
  std::set<std::string> names;
  std::vector<layout::Tiling> tilings;
  for (std::int64_t rows = 1; rows <= most_rows; ++rows) {
    const layout::Tiling tiling = choose_plan(problem_of(product_with(rows), context)).tiling;
    if (names.insert(name_of(tiling)).second) tilings.push_back(tiling);
  }
  return kernels_of(product_with(1), tilings, architecture_of(context.device));
}

}  // namespace needlefish::cuda
