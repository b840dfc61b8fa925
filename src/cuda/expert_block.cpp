// Sorts the tokens' choices by expert, runs both layers on those rows, and adds each token's up.
// The counts never leave the device.
#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "core/scales.h"
#include "cuda/backend.h"
#include "cuda/chooser.h"
#include "cuda/kernel_text.h"
#include "cuda/launch.h"
#include "cuda/launcher.h"
#include "cuda/readable_x.h"
#include "cuda/runtime/module.h"
#include "cuda/sections.h"

namespace needlefish::cuda {
namespace {

using layout::ceil_div;
using layout::round_up;

// The block's parts of scratch memory, by byte offset.
struct Scratch {
  explicit Scratch(const ExpertBlockCall& call)
      : choices(call.x.rows * call.weights.columns), gathered_pitch(pitch_for(2 * call.x.columns)) {
    const auto append = [&](std::int64_t bytes) {
      return std::exchange(layers, layers + round_up<std::int64_t>(bytes, layout::kLineBytes));
    };
    const WeightInfo& down = call.down.experts.layout.info;
    offsets = append(4 * call.down.experts.size());
    rows = append(4 * choices);
    hidden = append(choices * 2 * down.k);
    // The first layer has ended before the second writes.
    gathered_and_outputs = append(choices * std::max(gathered_pitch, 2 * down.n));
  }

  std::int64_t choices;
  std::int64_t gathered_pitch;
  std::int64_t offsets;
  std::int64_t rows;
  std::int64_t hidden;
  std::int64_t gathered_and_outputs;
  std::int64_t layers = 0;  // What each of them needs, in turn.
};

// A null `memory` gives products that can be planned, as those in real memory would be.
std::array<Product, 2> layers_of(const ExpertBlockCall& call, const Scratch& scratch,
                                 std::byte* memory) {
  const auto at = [&](std::int64_t offset) { return memory ? memory + offset : nullptr; };
  const auto layer = [&](const ExpertLayer& weights, std::int64_t x, std::int64_t pitch,
                         Activation activation, std::int64_t y) {
    return product_of(GroupedCall{
        .x = {at(x), call.x.type, scratch.choices, weights.experts.layout.info.k, pitch / 2},
        .experts = weights.experts,
        .offsets = reinterpret_cast<const std::int32_t*>(at(scratch.offsets)),
        .bias = weights.bias,
        .activation = activation,
        .y = at(y),
        .fast_accum = call.fast_accum});
  };
  return {layer(call.gate_up, scratch.gathered_and_outputs, scratch.gathered_pitch, call.activation,
                scratch.hidden),
          layer(call.down, scratch.hidden, 2 * call.down.experts.layout.info.k, Activation::kNone,
                scratch.gathered_and_outputs)};
}

// `variant` is what tells one source of this call site from another.
template <class Variant, class Source>
void launch_step(Variant variant, Source source, LaunchShape shape,
                 layout::RoutingArguments arguments, const Architecture& architecture,
                 const Context& context) {
  static KernelTable<std::pair<int, Variant>> kernels;
  CUkernel kernel =
      kernels.find_or_load({context.device, variant}, [&] { return load_kernel(source(), 0); });
  std::array<void*, 1> parameters{&arguments};
  launch(kernel, shape, parameters.data(), architecture, context);
}

}  // namespace

void expert_block(const ExpertBlockCall& call, const Context& context) {
  const Scratch scratch(call);
  const Architecture architecture = architecture_of(context.device);
  const std::array outlines = layers_of(call, scratch, nullptr);
  const bool has_choices = scratch.choices > 0;
  std::array<Plan, 2> plans;
  std::int64_t layer_bytes = 0;
  for (std::size_t i = 0; i < plans.size() && has_choices; ++i) {
    plans[i] = choose_plan(problem_of(outlines[i], context));
    layer_bytes = std::max(layer_bytes, scratch_bytes(outlines[i], plans[i]));
  }
  std::byte* const memory = allocate_scratch(scratch.layers + layer_bytes, context);
  const std::array layers = layers_of(call, scratch, memory);
  const layout::RoutingArguments arguments{
      .x = rows_in_order(call.x),
      .indices = reinterpret_cast<const layout::i64*>(call.indices),
      .weights = call.weights.data,
      .weights_row_stride = call.weights.row_stride,
      .weights_column_stride = call.weights.column_stride,
      .weights_type = element_of(scale_type_of(call.weights.type)),
      .choices = static_cast<int>(call.weights.columns),
      .experts = static_cast<int>(call.down.experts.size()),
      .offsets = reinterpret_cast<int*>(memory + scratch.offsets),
      .rows = reinterpret_cast<int*>(memory + scratch.rows),
      .gathered = reinterpret_cast<layout::u8*>(memory + scratch.gathered_and_outputs),
      .gathered_pitch = scratch.gathered_pitch,
      .outputs = layers[1].arguments.y,
      .y = static_cast<layout::u16*>(call.y),
      .n = layers[1].arguments.n};

  const ContextGuard guard(context.device);
  const auto step = [&](auto variant, auto source, LaunchShape shape) {
    launch_step(variant, source, shape, arguments, architecture, context);
  };
  if (has_choices) {
    step(0, [&] { return route_source(architecture); }, {1, layout::kRouterThreads});
    const bool is_regular = has_whole_loads(arguments.x, 2, 16);
    step(is_regular, [&] { return gather_source(is_regular, architecture); },
         {ceil_div<std::int64_t>(scratch.choices * layout::kLanes, layout::kHelperThreads),
          layout::kHelperThreads});
    for (std::size_t i = 0; i < layers.size(); ++i) {
      launch_product(layers[i], plans[i], memory + scratch.layers, architecture, context);
    }
  }
  const layout::Operands& last = layers[1].operands;
  step(std::pair(last.y, last.y_alignment), [&] { return combine_source(last, architecture); },
       {call.x.rows, layout::kHelperThreads});
}

}  // namespace needlefish::cuda
