#include "cuda/launch.h"

#include <algorithm>
#include <array>
#include <bit>
#include <tuple>

#include "core/errors.h"
#include "cuda/kernel_text.h"
#include "cuda/launcher.h"
#include "cuda/readable_x.h"
#include "cuda/runtime/module.h"
#include "layout/shared_plan.h"

namespace needlefish::cuda {
namespace {

auto key_of(const layout::Operands& operands) {
  const auto& [x, format, token_terms, fast_accum, y, activation, y_alignment, x_is_pruned] =
      operands;
  const auto& [code, scale, zero_point, slots, is_sparse] = format;
  return std::tuple(x, scale, slots, code, zero_point, token_terms, fast_accum, y, activation,
                    y_alignment, is_sparse, x_is_pruned);
}

auto key_of(const layout::Tiling& tiling) {
  const auto& [loop, tokens, width, slices, cluster, blocks, stages, staged_tokens, token_warps,
               swaps, folds, sharers] = tiling;
  return std::tuple(tokens, width, slices, cluster, loop, blocks, stages, staged_tokens,
                    token_warps, swaps, folds, sharers);
}

void launch_add_parts(layout::LinearArguments arguments, const layout::Operands& operands,
                      layout::Scaling scaling, const Architecture& architecture,
                      const Context& context) {
  auto key = std::tuple(key_of(operands), scaling, context.device);
  static FunctionTable<decltype(key)> functions;
  CUfunction function = functions.find_or_load(
      key, [&] { return load_kernel(add_parts_source(operands, scaling, architecture), 0); });
  const int pairs = arguments.m * layout::ceil_div(arguments.n, 2);
  std::array<void*, 1> parameters{&arguments};
  launch(function, {layout::ceil_div(pairs, layout::kHelperThreads), layout::kHelperThreads},
         parameters.data(), architecture, context);
}

std::byte* allocate_scratch(std::int64_t bytes, const Context& context) {
  if (bytes == 0) return nullptr;
  require(static_cast<bool>(context.allocate_scratch), "linear: this call needs ", bytes,
          " bytes of scratch memory, so the context needs allocate_scratch, got none");
  return static_cast<std::byte*>(context.allocate_scratch(bytes));
}

struct Matrix {
  const void* data;
  int element_bytes;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t pitch;  // In bytes.
};

void encode_map(layout::TensorMap& map, const Matrix& matrix, int box_rows,
                int box_bytes = layout::kSwizzledRowBytes) {
  static_assert(sizeof(layout::TensorMap) == sizeof(CUtensorMap));
  const std::array<cuuint64_t, 2> sizes{static_cast<cuuint64_t>(matrix.columns),
                                        static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t row_bytes = matrix.pitch;
  const std::array<cuuint32_t, 2> box{static_cast<cuuint32_t>(box_bytes / matrix.element_bytes),
                                      static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  const auto type =
      matrix.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const auto swizzle = box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMap encoded;
  check(driver().encode_tensor_map(
            &encoded, type, 2, const_cast<void*>(matrix.data), sizes.data(), &row_bytes, box.data(),
            steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to the copy engine");
  map = std::bit_cast<layout::TensorMap>(encoded);
}

}  // namespace

layout::Operands operands_of(const LinearCall& call, const Sections& sections) {
  static_assert(static_cast<int>(layout::Activation::kRelu) == static_cast<int>(Activation::kRelu));
  static_assert(static_cast<int>(layout::Activation::kSilu) == static_cast<int>(Activation::kSilu));
  static_assert(static_cast<int>(layout::Activation::kGelu) == static_cast<int>(Activation::kGelu));
  layout::Operands operands = sections.operands(call.x.type, call.fast_accum);
  operands.activation = static_cast<layout::Activation>(call.activation);
  const std::int64_t y_pitch = call.weight.layout.info.n * size_of(call.x.type);
  if (!rows_are_aligned(call.y, y_pitch, 16)) {
    operands.y_alignment = rows_are_aligned(call.y, y_pitch, 4) ? 4 : 2;
  }
  return operands;
}

void launch_linear(const LinearCall& call, const Sections& sections, const Plan& plan,
                   const Architecture& architecture, const Context& context) {
  const ContextGuard guard(context.device);
  const layout::Tiling& tiling = plan.tiling;
  const layout::Operands operands = operands_of(call, sections);
  const int shared_bytes = plan_shared(tiling, operands).bytes;
  auto key = std::tuple(key_of(tiling), key_of(operands), context.device);
  static FunctionTable<decltype(key)> functions;
  CUfunction function = functions.find_or_load(key, [&] {
    return load_kernel(linear_source(operands, tiling, architecture), shared_bytes);
  });

  // Scratch memory holds x, if that must be made, and then the parts of K, if there are any.
  ReadableX x(call, sections, compresses_x(tiling, operands));
  const std::int64_t m = call.x.rows;
  const std::int64_t n = call.weight.layout.info.n;
  const std::int64_t sums_bytes = plan.parts > 1 ? plan.parts * part_bytes(m, n) : 0;
  std::byte* const scratch = allocate_scratch(x.scratch_bytes + sums_bytes, context);
  if (x.scratch_bytes > 0) x.make(call, sections, scratch, architecture, context);

  const std::byte* const bytes = call.weight.bytes.data();
  layout::LinearArguments arguments{
      .records = reinterpret_cast<const layout::u8*>(bytes),
      .channel_scales = reinterpret_cast<const float*>(bytes + sections.channel_scales),
      .channel_extras = reinterpret_cast<const layout::u32*>(bytes + sections.channel_extras),
      .x = static_cast<const layout::u8*>(x.data),
      .x_scales = x.scales,
      .x_zero_points = x.zero_points,
      .x_tails = reinterpret_cast<const layout::u8*>(x.tails),
      .bias = static_cast<const layout::u16*>(call.bias),
      .y = static_cast<layout::u16*>(call.y),
      .x_stride = x.pitch,
      .m = static_cast<int>(m),
      .n = static_cast<int>(n),
      .k = static_cast<int>(sections.positions),
      .strip_records = static_cast<int>(sections.strip_records),
      .grid = plan.grid,
      .parts = plan.parts,
      .part_sums = scratch + x.scratch_bytes,
      .weights_are_ready = x.scratch_bytes > 0};
  layout::TensorMaps maps{};
  if (tiling.loop == layout::MainLoop::kWgmma) {
    const Matrix matrix{x.data, bytes_of(operands.x), m, x.columns, x.pitch};
    const int box_bytes = std::min(x_row_bytes(tiling, operands), layout::kSwizzledRowBytes);
    const auto last_rows = static_cast<int>(m % tiling.tokens);
    if (m >= tiling.tokens) encode_map(maps.x, matrix, tiling.tokens, box_bytes);
    if (last_rows > 0) encode_map(maps.last_x, matrix, last_rows, box_bytes);
  }
  if (stages_output(tiling, operands)) {
    encode_map(maps.y, {call.y, 2, m, n, 2 * n}, tiling.staged_tokens);
  }
  std::array<void*, 2> parameters{&arguments, &maps};  // A kernel takes as many as it declares.
  launch(function,
         {plan.blocks, block_threads(tiling, operands), cluster_blocks(tiling), shared_bytes,
          plan.parts},
         parameters.data(), architecture, context);
  if (plan.parts > 1) {
    launch_add_parts(arguments, operands, scaling_of(tiling, operands), architecture, context);
  }
}

}  // namespace needlefish::cuda
