#include "cuda/launch/launch.h"

#include <array>
#include <tuple>

#include "cuda/launch/kernel_fields.h"
#include "cuda/launch/kernel_text.h"
#include "cuda/launch/launcher.h"
#include "cuda/launch/readable_x.h"
#include "cuda/launch/tensor_maps.h"
#include "cuda/runtime/module.h"
#include "cuda/tuning/chooser.h"
#include "cuda/tuning/tilings.h"

namespace needlefish::cuda {
namespace {

void launch_add_parts(layout::LinearArguments arguments, const layout::Operands& operands,
                      layout::Scaling scaling, const Architecture& architecture,
                      const Context& context) {
  auto key = std::tuple(key_of(operands), scaling, context.device);
  static KernelTable<decltype(key)> kernels;
  CUkernel kernel = kernels.find_or_load(
      key, [&] { return load_kernel(add_parts_source(operands, scaling, architecture), 0); });
  const int pairs = arguments.m * layout::ceil_div(arguments.n, 2);
  std::array<void*, 1> parameters{&arguments};
  launch(kernel, {layout::ceil_div(pairs, layout::kHelperThreads), layout::kHelperThreads},
         parameters.data(), architecture, context);
}

// Token tiles that start together stay in step, so streamed weights reach them all.
// The tiles of experts drift apart, which matters once a tenth of the experts have several.
bool rereads_weights(const Plan& plan, int experts) {
  const int token_tiles = plan.grid.token_tiles * plan.tiling.multicast;
  return experts == 0 ? token_tiles > layout::kTokenTilesTogether
                      : token_tiles > experts + experts / 10;
}

}  // namespace

std::int64_t scratch_bytes(const Product& product, const Plan& plan) {
  const ReadableX x(product, compresses_x(plan.tiling, product.operands));
  const std::int64_t sums = plan.parts * part_bytes(product.arguments.m, product.arguments.n);
  return x.scratch_bytes + (plan.parts > 1 ? layout::round_up<std::int64_t>(sums, 16) : 0);
}

void launch_product(const Product& product, const Plan& plan, std::byte* scratch,
                    const Architecture& architecture, const Context& context) {
  const layout::Tiling& tiling = plan.tiling;
  const layout::Operands& operands = product.operands;
  const int shared_bytes = shared_bytes_at_launch(tiling, operands, architecture);
  auto key = std::tuple(key_of(tiling), key_of(operands), context.device);
  static KernelTable<decltype(key)> kernels;
  CUkernel kernel = kernels.find_or_load(key, [&] {
    return load_kernel(linear_source(operands, tiling, architecture), shared_bytes);
  });

  ReadableX x(product, compresses_x(tiling, operands));
  if (x.scratch_bytes > 0) x.make(product, scratch, architecture, context);

  layout::LinearArguments arguments = product.arguments;
  arguments.x = static_cast<const layout::u8*>(x.data);
  arguments.x_scales = x.scales;
  arguments.x_zero_points = x.zero_points;
  arguments.x_tails = reinterpret_cast<const layout::u8*>(x.tails);
  arguments.x_stride = x.pitch;
  arguments.grid = plan.grid;
  arguments.parts = plan.parts;
  arguments.partial_results = scratch + x.scratch_bytes;
  const bool follows_quantizer =
      x.scratch_bytes > 0 && operands.token_parameters != layout::TokenParameters::kNone;
  if (follows_quantizer) arguments.weights_are_ready = true;
  arguments.rereads_weights = rereads_weights(plan, arguments.experts.count);
  layout::ForeignMaps maps = tiling.loop == layout::MainLoop::kWgmma
                                 ? encode_maps(arguments, x.columns, operands, tiling)
                                 : layout::ForeignMaps{};
  std::array<void*, 2> parameters{&arguments, &maps};  // A kernel takes as much as it declares.
  launch(kernel,
         {plan.blocks, block_threads(tiling, operands), cluster_blocks(tiling), shared_bytes,
          plan.parts},
         parameters.data(), architecture, context);
  if (plan.parts > 1) {
    launch_add_parts(arguments, operands, scaling_of(tiling, operands), architecture, context);
  }
}

void run_product(const Product& product, const Context& context, std::string_view configuration) {
  const Problem problem = problem_of(product, context);
  const Plan plan = plan_named(configuration, problem);
  const ContextGuard guard(context.device);
  launch_product(product, plan, allocate_scratch(scratch_bytes(product, plan), context),
                 problem.architecture, context);
}

}  // namespace needlefish::cuda
