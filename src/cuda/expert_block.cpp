// A block of experts sorts the tokens' choices by expert, runs both layers on those rows, and sums
// the rows of each token. The counts never leave the device.
#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "core/scales.h"
#include "core/token_code.h"
#include "cuda/backend.h"
#include "cuda/launch/kernel_text.h"
#include "cuda/launch/launch.h"
#include "cuda/launch/launcher.h"
#include "cuda/launch/readable_x.h"
#include "cuda/pack/sections.h"
#include "cuda/runtime/module.h"
#include "cuda/tuning/chooser.h"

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
    places = append(4 * choices);
    rows = append(4 * choices);
    hidden = append(choices * 2 * down.k);
    // The first layer has ended before the second writes.
    gathered_and_outputs = append(choices * std::max(gathered_pitch, 2 * down.n));
  }

  std::int64_t choices;
  std::int64_t gathered_pitch;
  std::int64_t offsets;
  std::int64_t places;
  std::int64_t rows;
  std::int64_t hidden;  // A quantised one has its codes first, and then its scales.
  std::int64_t gathered_and_outputs;
  std::int64_t layers = 0;  // The scratch memory of each layer, which they use in turn.
};

// The two layers, and the routes between tokens and their rows.
struct Block {
  // A block with null `memory` can be planned, but not run.
  Block(const ExpertBlockCall& call, const Scratch& scratch, std::byte* memory,
        bool quantizes_hidden) {
    alignas(layout::kLineBytes) static std::byte placeholder;
    const auto at = [&](std::int64_t offset) { return memory ? memory + offset : &placeholder; };
    routes = {.indices = reinterpret_cast<const layout::i64*>(call.indices),
              .choices = static_cast<int>(call.weights.columns),
              .experts = static_cast<int>(call.down.experts.size()),
              .offsets = reinterpret_cast<int*>(at(scratch.offsets)),
              .places = reinterpret_cast<int*>(at(scratch.places)),
              .rows = reinterpret_cast<int*>(at(scratch.rows))};
    const auto layer = [&](const ExpertLayer& weights, MatrixView x, std::int64_t y) {
      x.rows = scratch.choices;
      Product product =
          product_of(GroupedGemm{x, weights.experts, routes.offsets, at(y), weights.options});
      // gather() or the quantiser waits for route(), so no layer starts before it has ended.
      product.arguments.weights_are_ready = true;
      return product;
    };

    // A quantiser gathers x as it goes. A float x is gathered first.
    const bool quantizes_x = quantizes_activations(call.gate_up.experts.layout.info.scheme);
    const MatrixView gathered{at(scratch.gathered_and_outputs), call.x.type, 0, call.x.columns,
                              scratch.gathered_pitch / 2};
    Product& first = layers[0];
    first = layer(call.gate_up, quantizes_x ? call.x : gathered, scratch.hidden);
    first.quantizer.gathers = quantizes_x;
    first.routes = routes;

    const std::int64_t k = call.down.experts.layout.info.k;
    ExpertLayer down = call.down;
    if (quantizes_hidden) {
      first.operands.quantizes_y = true;
      first.arguments.y_scales = reinterpret_cast<float*>(at(scratch.hidden + scratch.choices * k));
      down.options.prologue.quantized_x = {
          .codes = reinterpret_cast<const std::uint8_t*>(at(scratch.hidden)),
          .scales = first.arguments.y_scales,
          .scale_pitch = layout::x_tails_pitch(first.arguments.m)};
    }
    layers[1] =
        layer(down, {at(scratch.hidden), call.x.type, 0, k, k}, scratch.gathered_and_outputs);
  }

  layout::Routes routes{};
  std::array<Product, 2> layers{};
};

// Whether the first layer's epilogue can make the codes that the second would, and so spare a pass.
bool can_quantize_hidden(const Block& block, const layout::Tiling& first_tiling) {
  const auto& [first, second] = block.layers;
  return can_quantize_y(first_tiling, first.operands) &&
         second.operands.token_parameters == layout::TokenParameters::kScaleForEachRecord &&
         second.rows.k % layout::kRecordInputs == 0 && !second.quantizer.squared_relu &&
         second.quantizer.pruning == layout::Pruning::kNone;
}

// Launches a routing kernel. `variant` tells apart the kernels that one call site may ask for.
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
  const bool has_choices = scratch.choices > 0;
  std::array<Plan, 2> plans;
  bool quantizes_hidden = false;
  std::int64_t layer_bytes = 0;
  if (has_choices) {
    Block outline(call, scratch, nullptr, /*quantizes_hidden=*/false);
    plans[0] = choose_plan(problem_of(outline.layers[0], context));
    quantizes_hidden = can_quantize_hidden(outline, plans[0].tiling);
    if (quantizes_hidden) {
      outline = Block(call, scratch, nullptr, quantizes_hidden);
      plans[0] = plan_with(plans[0].tiling, problem_of(outline.layers[0], context));
    }
    plans[1] = choose_plan(problem_of(outline.layers[1], context));
    layer_bytes = std::max(scratch_bytes(outline.layers[0], plans[0]),
                           scratch_bytes(outline.layers[1], plans[1]));
  }
  std::byte* const memory = allocate_scratch(scratch.layers + layer_bytes, context);
  const auto [routes, layers] = Block(call, scratch, memory, quantizes_hidden);
  const layout::RoutingArguments arguments{
      .x = rows_in_order(call.x),
      .routes = routes,
      .weights = call.weights.data,
      .weights_row_stride = call.weights.row_stride,
      .weights_column_stride = call.weights.column_stride,
      .weights_type = element_of(scale_type_of(call.weights.type)),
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
    if (!layers[0].quantizer.gathers) {
      const bool is_regular = has_whole_loads(arguments.x, 2, 16);
      step(is_regular, [&] { return gather_source(is_regular, architecture); },
           {ceil_div<std::int64_t>(scratch.choices * layout::kLanes, layout::kHelperThreads),
            layout::kHelperThreads});
    }
    for (std::size_t i = 0; i < layers.size(); ++i) {
      launch_product(layers[i], plans[i], memory + scratch.layers, architecture, context);
    }
  }
  const layout::Operands& last = layers[1].operands;
  step(std::pair(last.y, last.y_alignment), [&] { return combine_source(last, architecture); },
       {call.x.rows, layout::kHelperThreads});
}

}  // namespace needlefish::cuda
