// Times tilings one by one, for calibrating the cost model: `sweep SCHEME [OPTION...] < points`.
// x and the scales are bf16. The options are `float16` for the scales, `fast` for fast_accum, and
// `given` to leave out the quantisation of x. A point is one of
//
//   N K M small|wgmma|mma tokens width slices cluster blocks_per_sm stages staged_tokens
//         token_warps swaps folds sharers
//   N K M chosen
//   N K M all
//
// and is written back with the tiling that ran, its parts of K, the time in microseconds, the
// model's estimate, and the largest error as a share of its bound. That leaves no room for
// folding, so tilings that fold come out near 1. The method is that of `needlefish bench`.
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <iostream>
#include <map>
#include <thread>

#include "core/float_bits.h"
#include "cuda/chooser.h"
#include "cuda/cost_model.h"
#include "cuda/kernel_text.h"
#include "cuda/launch.h"
#include "cuda/runtime/kernel_cache.h"
#include "cuda/tilings.h"
#include "needlefish/quantize.h"

namespace {

using namespace needlefish;
using BFloat16 = __nv_bfloat16;

constexpr std::array kLoopNames{"small", "wgmma", "mma"};
constexpr std::int64_t kDistinctRows =
    5 * 128;  // Whole blocks. A weight repeats them, to save time.
constexpr std::size_t kRotatedBytes = 256 << 20;
constexpr int kCheckedElements = 1 << 14;

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

template <class T>
T* allocate(std::size_t count) {
  void* data = nullptr;
  check(cudaMalloc(&data, count * sizeof(T)));
  return static_cast<T*>(data);
}

template <class Values>
auto* upload(const Values& values) {
  auto* const data = allocate<typename Values::value_type>(values.size());
  check(cudaMemcpy(data, values.data(), values.size() * sizeof *data, cudaMemcpyDefault));
  return data;
}

void on_all_cores(std::int64_t count, const RangeTask& task) {
  std::atomic<std::int64_t> next = 0;
  std::vector<std::jthread> threads;
  for (unsigned i = 0; i < std::thread::hardware_concurrency(); ++i) {
    threads.emplace_back([&] {
      for (std::int64_t index = next++; index < count; index = next++) task(index, index + 1);
    });
  }
}

__host__ __device__ std::uint64_t mix(std::uint64_t value) {
  value = (value + 1) * 0x9E3779B97F4A7C15;
  value = (value ^ value >> 31) * 0xD6E8FEB86659FD93;
  return value ^ value >> 32;
}

// The sum of four bytes is near enough to normal.
__host__ __device__ float random_normal(std::uint64_t index) {
  const std::uint64_t bits = mix(index);
  const int sum = (bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24 & 255);
  return (sum - 510) / 148.0f;
}

__global__ void fill_random(BFloat16* x, std::int64_t count) {
  const std::int64_t index = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) x[index] = random_normal(~index);
}

__global__ void tiny(float* value) { value[threadIdx.x] += 1; }

// x as the layer sees it.
struct Input {
  const BFloat16* values;
  ActivationView quantized;
  bool is_fp8;
  bool has_groups;

  __device__ float at(std::int64_t token, int column, int k) const {
    if (quantized.codes == nullptr) return values[token * k + column];
    const std::uint8_t code = quantized.codes[token * k + column];
    const int zero_point = quantized.zero_points == nullptr ? 0 : quantized.zero_points[token];
    const float value = is_fp8 ? float(reinterpret_cast<const __nv_fp8_e4m3&>(code))
                               : static_cast<std::int8_t>(code) - zero_point;
    return value * quantized.scales[has_groups ? token * ((k + 127) / 128) + column / 128 : token];
  }
};

// A warp for each element: all of them if there are few, else a random sample.
__global__ void compare(Input x, const float* rows, const BFloat16* y, std::int64_t m,
                        std::int64_t n, int k, int* worst) {
  const std::int64_t element = (m * n <= gridDim.x ? blockIdx.x : mix(blockIdx.x)) % (m * n);
  const std::int64_t token = element / n, row = element % n % kDistinctRows;
  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < k; i += warpSize) {
    const float term = rows[row * k + i] * x.at(token, i, k);
    sum += term;
    squares += term * term;
  }
  for (int distance = warpSize / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(~0u, sum, distance);
    squares += __shfl_xor_sync(~0u, squares, distance);
  }
  const float bound = (fabsf(sum) + 8 * sqrtf(squares)) * 0x1p-8f;
  // Positive floats order as integers do, with NaN above all.
  atomicMax(worst, __float_as_int(fabsf(float(y[element]) - sum) / bound) & 0x7FFFFFFF);
}

struct Format {
  Scheme scheme;
  FloatType source_type;  // Which the scales take.
  bool fast_accum;
  bool is_given;

  [[nodiscard]] PackedLayout layout_for(std::int64_t n, std::int64_t k) const {
    return plan_layout(quantized_info({nullptr, source_type, n, k, k, 1}, scheme), {},
                       DeviceFamily::kCuda);
  }
};

template <class T>
void repeat_rows(const std::vector<T>& rows, std::vector<T>& all) {
  if (rows.empty()) return;
  on_all_cores(layout::ceil_div(all.size(), rows.size()), [&](std::int64_t i, std::int64_t) {
    const std::size_t first = i * rows.size();
    std::copy_n(rows.begin(), std::min(rows.size(), all.size() - first), all.begin() + first);
  });
}

// A random weight, in enough copies that none stays in L2.
struct Layer {
  Layer(const Format& format, std::int64_t n, std::int64_t k) : layout(format.layout_for(n, k)) {
    std::vector<float> values(kDistinctRows * k);
    for (std::size_t i = 0; i < values.size(); ++i) {
      store_float(values.data(), format.source_type, i, 0.02f * random_normal(i));
    }
    const QuantizedWeight distinct = quantize(
        {values.data(), format.source_type, kDistinctRows, k, k, 1}, format.scheme, on_all_cores);
    dequantize(distinct.view(), FloatType::kFloat32, std::as_writable_bytes(std::span(values)),
               on_all_cores);
    rows = upload(values);

    QuantizedWeight weight(layout.info);
    repeat_rows(distinct.codes, weight.codes);
    repeat_rows(distinct.scales, weight.scales);
    repeat_rows(distinct.zero_points, weight.zero_points);
    repeat_rows(distinct.channel_scales, weight.channel_scales);
    std::vector<std::byte> bytes(packed_bytes(layout));
    pack(weight.view(), layout, bytes, on_all_cores);
    const std::size_t count = std::clamp<std::size_t>(kRotatedBytes / bytes.size() + 1, 2, 256);
    for (std::size_t i = 0; i < count; ++i) {
      copies.emplace_back(i == 0 ? upload(bytes) : upload(copies[0]), bytes.size());
    }
  }

  PackedLayout layout;
  std::vector<std::span<const std::byte>> copies;
  float* rows;
};

// The median time of `call`, and of the tiny kernel after it, in a graph of many.
template <class Call>
double time_calls(cudaStream_t stream, int calls, int replays, Call call) {
  static float* const counter = allocate<float>(32);
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  for (int i = 0; i < calls; ++i) {
    call(i);
    tiny<<<1, 32, 0, stream>>>(counter);
  }
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&executable, graph));
  std::vector<cudaEvent_t> events(replays + 1);
  for (cudaEvent_t& event : events) {
    check(cudaEventCreate(&event));
    check(cudaGraphLaunch(executable, stream));
    check(cudaEventRecord(event, stream));
  }
  check(cudaStreamSynchronize(stream));
  std::vector<float> milliseconds(replays);
  for (int i = 0; i < replays; ++i) {
    check(cudaEventElapsedTime(&milliseconds[i], events[i], events[i + 1]));
  }
  for (cudaEvent_t event : events) check(cudaEventDestroy(event));
  check(cudaGraphExecDestroy(executable));
  check(cudaGraphDestroy(graph));
  std::ranges::sort(milliseconds);
  return milliseconds[replays / 2] * 1e3 / calls;
}

struct Point {
  std::int64_t k;
  cuda::Problem problem;
  cuda::Plan plan;
};

std::vector<Point> read_points(const Format& format) {
  std::vector<Point> points;
  std::string loop;
  for (std::int64_t n, k, m; std::cin >> n >> k >> m >> loop;) {
    const LinearCall outline{.x = {nullptr, FloatType::kBFloat16, m, k, k},
                             .weight = {.layout = format.layout_for(n, k)},
                             .fast_accum = format.fast_accum};
    const cuda::Problem problem = cuda::problem_of(cuda::product_of(gemm_of(outline)), Context{});
    if (loop == "all") {  // That the model does not rule out.
      const double limit = 1.3 * cuda::expected_microseconds(cuda::choose_plan(problem), problem);
      for (const layout::Tiling& tiling :
           cuda::tilings_for(problem.operands, problem.architecture)) {
        const cuda::Plan plan = cuda::plan_with(tiling, problem);
        if (tiling.tokens < m + 16 && cuda::expected_microseconds(plan, problem) <= limit) {
          points.push_back({k, problem, plan});
        }
      }
      continue;
    }
    if (loop == "chosen") {
      points.push_back({k, problem, cuda::choose_plan(problem)});
      continue;
    }
    const auto name = std::ranges::find(kLoopNames, loop);
    layout::Tiling t{.loop = static_cast<layout::MainLoop>(name - kLoopNames.begin())};
    std::cin >> t.tokens >> t.width >> t.slices >> t.cluster >> t.blocks_per_sm >> t.stages >>
        t.staged_tokens >> t.token_warps >> t.swaps >> t.folds >> t.sharers;
    if (!std::cin || name == kLoopNames.end()) throw std::runtime_error("bad point: " + loop);
    if (const auto fitted = cuda::fit(t, problem.operands, problem.architecture)) {
      points.push_back({k, problem, cuda::plan_with(*fitted, problem)});
    }
  }
  return points;
}

void compile_all(const std::vector<Point>& points) {
  std::map<std::string, cuda::KernelSource> distinct;
  for (const auto& [k, problem, plan] : points) {
    const cuda::KernelSource source =
        cuda::linear_source(problem.operands, plan.tiling, problem.architecture);
    distinct.emplace(source.text, source);
  }
  on_all_cores(distinct.size(), [&](std::int64_t i, std::int64_t) {
    cuda::compile_cached(std::next(distinct.begin(), i)->second);
  });
}

void sweep(const Format& format, const std::vector<Point>& points) {
  std::int64_t x_size = 0, y_size = 0;
  for (const Point& point : points) {
    x_size = std::max(x_size, point.problem.m * point.k);
    y_size = std::max(y_size, point.problem.m * point.problem.n);
  }
  BFloat16* const x = allocate<BFloat16>(x_size);
  BFloat16* const y = allocate<BFloat16>(y_size);
  int* const worst = allocate<int>(1);
  fill_random<<<layout::ceil_div<std::int64_t>(x_size, 256), 256>>>(x, x_size);
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  void* const scratch = allocate<BFloat16>(2 * x_size + (16 << 20));
  const ActivationBuffers quantized{
      allocate<std::uint8_t>(x_size), allocate<float>(x_size),
      format.scheme.activation_zero_points ? allocate<int>(x_size) : nullptr};
  Input input{.values = x,
              .is_fp8 = format.scheme.activation == ActivationElement::kFp8,
              .has_groups = format.scheme.activation_group_size != 0};
  if (format.scheme.activation != ActivationElement::kFloat) {
    input.quantized = {quantized.codes, quantized.scales, quantized.zero_points};
  }
  const Context context{.family = DeviceFamily::kCuda, .stream = stream};
  const double tiny_time = time_calls(stream, 256, 21, [](int) {});
  std::fprintf(stderr, "tiny kernel: %.2f us\n", tiny_time);

  std::map<std::pair<std::int64_t, std::int64_t>, Layer> layers;
  for (const auto& [k, problem, plan] : points) {
    const std::int64_t m = problem.m, n = problem.n;
    const layout::Tiling& tiling = plan.tiling;
    const Layer& layer = layers.try_emplace({n, k}, format, n, k).first->second;
    check(cudaMemsetAsync(y, 0xFF, m * n * sizeof *y, stream));
    check(cudaMemsetAsync(worst, 0, sizeof *worst, stream));
    const MatrixView x_view{x, FloatType::kBFloat16, m, k, k, 1};
    if (input.quantized.codes != nullptr) {
      quantize_activations(x_view, {layer.layout, layer.copies[0]}, quantized, context);
    }
    const int copies = layer.copies.size();
    const int calls = layout::round_up(2e-12 * m * n * k > 0.2 ? 4 : 24, copies);
    const double time = time_calls(stream, calls, 5, [&](int i) {
      const LinearCall call{.x = x_view,
                            .weight = {layer.layout, layer.copies[i % copies]},
                            .y = y,
                            .quantized_x = format.is_given ? input.quantized : ActivationView{},
                            .fast_accum = format.fast_accum};
      cuda::launch_product(cuda::product_of(gemm_of(call)), plan, static_cast<std::byte*>(scratch),
                           problem.architecture, context);
    });
    compare<<<std::min<std::int64_t>(m * n, kCheckedElements), 32, 0, stream>>>(input, layer.rows,
                                                                                y, m, n, k, worst);
    float error = 0;
    check(cudaMemcpy(&error, worst, sizeof error, cudaMemcpyDeviceToHost));
    std::printf("%ld %ld %ld %s %d %d %d %d %d %d %d %d %d %d %d %d %.2f %.2f %.2f\n", n, k, m,
                kLoopNames[static_cast<int>(tiling.loop)], tiling.tokens, tiling.width,
                tiling.slices, tiling.cluster, tiling.blocks_per_sm, tiling.stages,
                tiling.staged_tokens, tiling.token_warps, tiling.swaps, tiling.folds,
                tiling.sharers, plan.parts, time - tiny_time,
                cuda::expected_microseconds(plan, problem), error);
    std::fflush(stdout);
  }
}

}  // namespace

int main(int count, char** arguments) try {
  const auto has = [&](std::string_view option) {
    return std::find(arguments + 1, arguments + count, option) != arguments + count;
  };
  const Format format{Scheme::parse(count > 1 ? arguments[1] : "w4a16-g128"),
                      has("float16") ? FloatType::kFloat16 : FloatType::kBFloat16, has("fast"),
                      has("given")};
  const std::vector<Point> points = read_points(format);
  compile_all(points);
  sweep(format, points);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
