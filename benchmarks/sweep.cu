// Times tilings one by one, for calibrating the chooser's model. Each line of standard input is
//
//   N K M  wgmma|small tokens width slices cluster blocks_per_sm stages staged_tokens
//
// and is written back with the stages that fitted, the time in microseconds, and the largest error
// as a share of its bound. The scheme is w4a16-g128 in bf16; the method is `needlefish bench`'s.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <iostream>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <thread>

#include "core/float_bits.h"
#include "cuda/chooser.h"
#include "cuda/kernel_text.h"
#include "cuda/launch.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/kernel_cache.h"
#include "cuda/tilings.h"

namespace {

using namespace needlefish;
using BFloat16 = __nv_bfloat16;

constexpr int kGroupSize = 128;
constexpr layout::Operands kOperands{.format = {.scale = layout::Element::kBFloat16}};
constexpr std::size_t kRotatedBytes = 256 << 20;
constexpr int kCheckedElements = 1 << 16;

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

template <class T>
T* allocate(std::size_t count) {
  void* data = nullptr;
  check(cudaMalloc(&data, count * sizeof(T)));
  return static_cast<T*>(data);
}

template <class T>
T* upload(const std::vector<T>& values) {
  T* data = allocate<T>(values.size());
  check(cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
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

// A warp for each element: all of them if there are few, else a random sample.
__global__ void compare(const BFloat16* x, const std::uint8_t* codes, const BFloat16* scales,
                        const BFloat16* y, std::int64_t m, std::int64_t n, int k, int* worst) {
  const std::int64_t element = (m * n <= gridDim.x ? blockIdx.x : mix(blockIdx.x)) % (m * n);
  const std::int64_t row = element / n, channel = element % n;
  float sum = 0, magnitude = 0;
  for (int i = threadIdx.x; i < k; i += warpSize) {
    const float scale = scales[channel * layout::ceil_div(k, kGroupSize) + i / kGroupSize];
    const float term =
        float(BFloat16((codes[channel * k + i] - 8) * scale)) * float(x[row * k + i]);
    sum += term;
    magnitude += fabsf(term);
  }
  for (int distance = warpSize / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(~0u, sum, distance);
    magnitude += __shfl_xor_sync(~0u, magnitude, distance);
  }
  const float bound = fabsf(sum) * 0x1p-8f + magnitude * 0x1p-16f;
  // Positive floats order as integers do, with NaN above all.
  atomicMax(worst, __float_as_int(fabsf(float(y[element]) - sum) / bound) & 0x7FFFFFFF);
}

// A random weight, in enough copies that none stays in L2.
struct Layer {
  Layer(std::int64_t n, std::int64_t k) {
    QuantizedWeight weight({Scheme::parse("w4a16-g128"), FloatType::kBFloat16, n, k,
                            layout::ceil_div<std::int64_t>(k, kGroupSize)});
    const std::int64_t groups = weight.info.groups;
    on_all_cores(n, [&](std::int64_t row, std::int64_t) {
      for (std::int64_t i = row * k; i < (row + 1) * k; ++i) {
        weight.codes[i] = std::clamp(static_cast<int>(8.5f + 2.9f * random_normal(i)), 0, 15);
      }
      for (std::int64_t i = row * groups; i < (row + 1) * groups; ++i) {
        store_float(weight.scales.data(), FloatType::kBFloat16, i, (mix(i) % 200 + 200) * 2e-5f);
      }
    });
    layout = plan_layout(weight.info, {}, DeviceFamily::kCuda);
    std::vector<std::byte> bytes(packed_bytes(layout));
    pack(weight.view(), layout, bytes, on_all_cores);
    const std::size_t count = std::clamp<std::size_t>(kRotatedBytes / bytes.size() + 1, 2, 256);
    while (copies.size() < count) copies.emplace_back(upload(bytes), bytes.size());
    codes = upload(weight.codes);
    scales = reinterpret_cast<BFloat16*>(upload(weight.scales));
  }

  PackedLayout layout;
  std::vector<std::span<const std::byte>> copies;
  std::uint8_t* codes;
  BFloat16* scales;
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
  std::int64_t n, k, m;
  layout::Tiling tiling;
};

std::vector<Point> read_points() {
  std::vector<Point> points;
  Point point;
  layout::Tiling& t = point.tiling;
  for (std::string loop; std::cin >> point.n >> point.k >> point.m >> loop >> t.tokens >> t.width >>
                         t.slices >> t.cluster >> t.blocks_per_sm >> t.stages >> t.staged_tokens;) {
    t.loop = loop == "wgmma" ? layout::MainLoop::kWgmma : layout::MainLoop::kSmallM;
    if (const auto fitted = cuda::fit(t, kOperands.format)) {
      points.push_back({point.n, point.k, point.m, *fitted});
    }
  }
  return points;
}

void compile_all(const std::vector<Point>& points) {
  std::map<std::string, cuda::KernelSource> distinct;
  for (const Point& point : points) {
    const cuda::KernelSource source = cuda::linear_source(kOperands, point.tiling);
    distinct.emplace(source.text, source);
  }
  on_all_cores(distinct.size(), [&](std::int64_t i, std::int64_t) {
    cuda::compile_cached(std::next(distinct.begin(), i)->second);
  });
}

void sweep(const std::vector<Point>& points) {
  std::int64_t x_size = 0, y_size = 0;
  for (const Point& point : points) {
    x_size = std::max(x_size, point.m * point.k);
    y_size = std::max(y_size, point.m * point.n);
  }
  BFloat16* const x = allocate<BFloat16>(x_size);
  BFloat16* const y = allocate<BFloat16>(y_size);
  int* const worst = allocate<int>(1);
  fill_random<<<layout::ceil_div<std::int64_t>(x_size, 256), 256>>>(x, x_size);
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  const Context context{.family = DeviceFamily::kCuda, .stream = stream};
  const double tiny_time = time_calls(stream, 256, 21, [](int) {});
  std::fprintf(stderr, "tiny kernel: %.2f us\n", tiny_time);

  std::map<std::pair<std::int64_t, std::int64_t>, Layer> layers;
  for (const auto& [n, k, m, tiling] : points) {
    const Layer& layer = layers.try_emplace({n, k}, n, k).first->second;
    const cuda::Sections sections(layer.layout);
    const cuda::Plan plan = cuda::plan_with(tiling, {sections.format, m, n, sections.strip_records,
                                                     cuda::device_info(0).multiprocessors});
    check(cudaMemsetAsync(y, 0xFF, m * n * sizeof *y, stream));
    check(cudaMemsetAsync(worst, 0, sizeof *worst, stream));
    const int copies = layer.copies.size();
    const int calls = layout::round_up(2e-12 * m * n * k > 0.2 ? 4 : 24, copies);
    const double time = time_calls(stream, calls, 5, [&](int i) {
      const LinearCall call{.x = {x, FloatType::kBFloat16, m, k, k, 1},
                            .weight = {layer.layout, layer.copies[i % copies]},
                            .y = y};
      cuda::launch_linear(call, sections, plan, context);
    });
    compare<<<std::min<std::int64_t>(m * n, kCheckedElements), 32, 0, stream>>>(
        x, layer.codes, layer.scales, y, m, n, k, worst);
    float error = 0;
    check(cudaMemcpy(&error, worst, sizeof error, cudaMemcpyDeviceToHost));
    std::printf("%ld %ld %ld %s %d %d %d %d %d %d %d %.2f %.2f\n", n, k, m,
                tiling.loop == layout::MainLoop::kWgmma ? "wgmma" : "small", tiling.tokens,
                tiling.width, tiling.slices, tiling.cluster, tiling.blocks_per_sm, tiling.stages,
                tiling.staged_tokens, time - tiny_time, error);
    std::fflush(stdout);
  }
}

}  // namespace

int main() try {
  const std::vector<Point> points = read_points();
  compile_all(points);
  sweep(points);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
