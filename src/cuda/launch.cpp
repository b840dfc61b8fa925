#include "cuda/launch.h"

#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <tuple>

#include "core/errors.h"
#include "core/scales.h"
#include "cuda/kernel_text.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/module.h"
#include "layout/arguments.h"

namespace needlefish::cuda {
namespace {

// Loaded kernels, by device and whatever else tells them apart.
template <class Key>
class FunctionTable {
 public:
  template <class Load>
  CUfunction find_or_load(const Key& key, Load load) {
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = functions_.find(key); found != functions_.end()) return found->second;
    }
    CUfunction function = load();  // Unlocked: compiling must not hold up other threads' calls.
    const std::unique_lock lock(mutex_);
    return functions_.try_emplace(key, function).first->second;
  }

 private:
  std::shared_mutex mutex_;
  std::map<Key, CUfunction> functions_;
};

// Everything that a linear kernel is compiled from.
auto kernel_key(int device, const layout::Operands& operands, const layout::Tiling& tiling) {
  const auto& [x, format, activation, y_alignment] = operands;
  const auto& [code, scale, zero_point, slots] = format;
  const auto& [loop, tokens, width, slices, cluster, blocks, stages, staged_tokens, token_warps] =
      tiling;
  return std::tuple(tokens, width, slices, cluster, loop, blocks, stages, staged_tokens,
                    token_warps, x, scale, slots, code, zero_point, activation, y_alignment,
                    device);
}

struct LaunchShape {
  std::int64_t blocks;
  int threads;
  int cluster = 1;
  int shared_bytes = 0;
  int parts = 1;
};

void launch(CUfunction function, const LaunchShape& shape, void** parameters,
            const Architecture& architecture, const Context& context) {
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (architecture.overlaps_launches()) {  // Every kernel calls wait_for_previous_kernel().
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(shape.blocks),
                              .gridDimY = static_cast<unsigned>(shape.parts),
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(shape.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(shape.shared_bytes),
                              .hStream = static_cast<CUstream>(context.stream),
                              .attrs = attributes.data(),
                              .numAttrs = count};
  check(driver().launch_kernel(&config, function, parameters, nullptr), "launching linear");
}

// Of every row of a matrix of 16-bit elements.
int row_alignment(const void* data, std::int64_t row_stride) {
  const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(data) | row_stride * 2;
  if (bits % 16 == 0) return 16;
  return bits % 4 == 0 ? 4 : 2;
}

// x as the main loops need it, though perhaps without its data yet.
MatrixView readable_x(const LinearCall& call, const Sections& sections) {
  MatrixView x = call.x;
  const auto pitch = layout::round_up<std::int64_t>(sections.positions, layout::kPrepareVector);
  if (x.rows == 1) x.row_stride = pitch;  // Whatever it was, nothing steps by it.
  // Loads are whole vectors, and the last must not reach past the end of x.
  const bool as_it_is = !call.weight.layout.gathers && x.column_stride == 1 && x.columns == pitch &&
                        x.row_stride >= x.columns && row_alignment(x.data, x.row_stride) == 16;
  return as_it_is ? x : MatrixView{nullptr, x.type, x.rows, sections.positions, pitch, 1};
}

void launch_prepare(const LinearCall& call, const Sections& sections, std::int64_t pitch,
                    void* scratch, const Architecture& architecture, const Context& context) {
  const MatrixView& x = call.x;
  const bool gathers = call.weight.layout.gathers;
  // A block for each row pays once there are rows for most SMs.
  constexpr int kMostRowBytes = 96 * 1024;
  const auto row_bytes = static_cast<int>(x.columns * size_of(x.type));
  const bool through_shared = gathers && x.rows >= 64 && row_bytes <= kMostRowBytes &&
                              row_bytes % 16 == 0 && x.column_stride == 1 &&
                              row_alignment(x.data, x.row_stride) == 16;
  const std::byte* const columns = call.weight.bytes.data() + sections.source_columns;
  layout::PrepareArguments arguments{
      .x = static_cast<const layout::u16*>(x.data),
      .source_column = gathers ? reinterpret_cast<const int*>(columns) : nullptr,
      .prepared = static_cast<layout::u16*>(scratch),
      .row_stride = x.row_stride,
      .column_stride = x.column_stride,
      .m = static_cast<int>(x.rows),
      .k = static_cast<int>(x.columns),
      .vectors = static_cast<int>(pitch / layout::kPrepareVector),
      .through_shared = through_shared};
  static FunctionTable<int> functions;
  CUfunction function = functions.find_or_load(
      context.device, [&] { return load_kernel(prepare_source(architecture), kMostRowBytes); });
  const auto blocks =
      layout::ceil_div<std::int64_t>(x.rows * arguments.vectors, layout::kHelperThreads);
  std::array<void*, 1> parameters{&arguments};
  launch(function,
         {.blocks = through_shared ? x.rows : blocks,
          .threads = layout::kHelperThreads,
          .shared_bytes = through_shared ? row_bytes : 0},
         parameters.data(), architecture, context);
}

void launch_add_parts(layout::LinearArguments arguments, layout::Operands operands,
                      const Architecture& architecture, const Context& context) {
  operands.format = {};  // Every format shares this kernel.
  auto key = kernel_key(context.device, operands, {});
  static FunctionTable<decltype(key)> functions;
  CUfunction function = functions.find_or_load(
      key, [&] { return load_kernel(add_parts_source(operands, architecture), 0); });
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

void encode_map(layout::TensorMap& map, const MatrixView& matrix, int box_rows) {
  static_assert(sizeof(layout::TensorMap) == sizeof(CUtensorMap));
  const std::array<cuuint64_t, 2> sizes{static_cast<cuuint64_t>(matrix.columns),
                                        static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t row_bytes = matrix.row_stride * size_of(matrix.type);
  const std::array<cuuint32_t, 2> box{layout::kBoxInputs, static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap encoded;
  check(driver().encode_tensor_map(&encoded, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
                                   const_cast<void*>(matrix.data), sizes.data(), &row_bytes,
                                   box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                   CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to the copy engine");
  map = std::bit_cast<layout::TensorMap>(encoded);
}

}  // namespace

layout::Operands operands_of(const LinearCall& call, const Sections& sections) {
  static_assert(static_cast<int>(layout::Activation::kRelu) == static_cast<int>(Activation::kRelu));
  static_assert(static_cast<int>(layout::Activation::kSilu) == static_cast<int>(Activation::kSilu));
  static_assert(static_cast<int>(layout::Activation::kGelu) == static_cast<int>(Activation::kGelu));
  return {element_of(scale_type_of(call.x.type)), sections.format,
          static_cast<layout::Activation>(call.activation),
          row_alignment(call.y, call.weight.layout.info.n)};
}

void launch_linear(const LinearCall& call, const Sections& sections, const Plan& plan,
                   const Architecture& architecture, const Context& context) {
  const ContextGuard guard(context.device);
  const layout::Tiling& tiling = plan.tiling;
  const layout::Operands operands = operands_of(call, sections);
  const int shared_bytes = plan_shared(tiling, operands.format).bytes;
  auto key = kernel_key(context.device, operands, tiling);
  static FunctionTable<decltype(key)> functions;
  CUfunction function = functions.find_or_load(key, [&] {
    return load_kernel(linear_source(operands, tiling, architecture), shared_bytes);
  });

  // Scratch memory holds a copy of x, and then the parts of K. Usually there is neither.
  MatrixView x = readable_x(call, sections);
  const std::int64_t n = call.weight.layout.info.n;
  const std::int64_t copy_bytes = x.data == nullptr ? x.rows * x.row_stride * size_of(x.type) : 0;
  const std::int64_t sums_bytes = plan.parts > 1 ? plan.parts * part_bytes(x.rows, n) : 0;
  std::byte* const scratch = allocate_scratch(copy_bytes + sums_bytes, context);
  if (x.data == nullptr) {
    launch_prepare(call, sections, x.row_stride, scratch, architecture, context);
    x.data = scratch;
  }

  const std::byte* const bytes = call.weight.bytes.data();
  layout::LinearArguments arguments{
      .records = reinterpret_cast<const layout::u8*>(bytes),
      .channel_scales = reinterpret_cast<const float*>(bytes + sections.channel_scales),
      .x = static_cast<const layout::u16*>(x.data),
      .bias = static_cast<const layout::u16*>(call.bias),
      .y = static_cast<layout::u16*>(call.y),
      .x_stride = x.row_stride,
      .m = static_cast<int>(x.rows),
      .n = static_cast<int>(n),
      .k = static_cast<int>(x.columns),
      .strip_records = static_cast<int>(sections.strip_records),
      .grid = plan.grid,
      .parts = plan.parts,
      .part_sums = reinterpret_cast<float*>(scratch + copy_bytes)};
  layout::TensorMaps maps{};
  if (tiling.loop == layout::MainLoop::kWgmma) {
    const auto last_rows = static_cast<int>(x.rows % tiling.tokens);
    if (x.rows >= tiling.tokens) encode_map(maps.x, x, tiling.tokens);
    if (last_rows > 0) encode_map(maps.last_x, x, last_rows);
  }
  if (stages_output(tiling, operands)) {
    encode_map(maps.y, {call.y, x.type, x.rows, n, n, 1}, tiling.staged_tokens);
  }
  std::array<void*, 2> parameters{&arguments, &maps};  // A kernel takes as many as it declares.
  launch(function,
         {plan.blocks, block_threads(tiling, operands), tiling.cluster, shared_bytes, plan.parts},
         parameters.data(), architecture, context);
  if (plan.parts > 1) launch_add_parts(arguments, operands, architecture, context);
}

}  // namespace needlefish::cuda
