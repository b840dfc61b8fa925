#include "cuda/possible_kernels.h"

#include <algorithm>

#include "core/column_plan.h"
#include "cuda/backend.h"
#include "cuda/chooser.h"
#include "cuda/kernel_text.h"
#include "cuda/launch.h"
#include "cuda/readable_x.h"
#include "cuda/tilings.h"

namespace needlefish::cuda {
namespace {

// With a group_index, the sizes of its groups decide the slot's.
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

// Follows launch_linear.
void add_kernels(const LinearCall& call, const Architecture& architecture,
                 std::vector<KernelSource>& kernels) {
  const Sections sections(call.weight.layout);
  const layout::Operands operands = operands_of(call, sections);
  const Problem problem =
      problem_of(call.weight.layout, /*m=*/1, call.fast_accum, /*multiprocessors=*/1, architecture);
  for (const layout::Tiling& tiling : tilings_for(problem.operands, architecture)) {
    kernels.push_back(linear_source(operands, tiling, architecture));
    if (can_have_parts(tiling)) {
      kernels.push_back(add_parts_source(operands, scaling_of(tiling, operands), architecture));
    }
    const auto for_x =
        ReadableX::possible_kernels(call, sections, compresses_x(tiling, operands), architecture);
    kernels.insert(kernels.end(), for_x.begin(), for_x.end());
  }
}

}  // namespace

std::vector<KernelSource> possible_kernels(const WeightInfo& info, FloatType x_type,
                                           Activation activation, bool fast_accum,
                                           const Architecture& architecture) {
  std::vector<KernelSource> kernels;
  for (const auto& [slot_size, slots, gathers] : possible_slots(info)) {
    const PackedLayout packed{DeviceFamily::kCuda, kLayoutVersion, info, slot_size, slots, gathers};
    add_kernels({.x = {.type = x_type},
                 .weight = {.layout = packed},
                 .activation = activation,
                 .fast_accum = fast_accum},
                architecture, kernels);
  }
  return kernels;
}

}  // namespace needlefish::cuda
