// Times tilings one by one, for fitting the cost model: `sweep [SECONDS|compile] < list > results`.
// tuning/sweep_file.h describes both texts. With a limit of SECONDS, each section gets its share of
// the time and drops its last calls. `compile` only fills the caches of kernels, for a later run.
// The method is that of `needlefish bench`, in shorter bursts.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <limits>
#include <map>
#include <numeric>
#include <random>

#include "benchmarks/tuning/background.h"
#include "benchmarks/tuning/operands.cuh"
#include "benchmarks/tuning/sweep_file.h"
#include "core/errors.h"
#include "cuda/launch/kernel_text.h"
#include "cuda/launch/launch.h"
#include "cuda/launch/readable_x.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/kernel_cache.h"
#include "cuda/runtime/module.h"
#include "cuda/tuning/cost_model.h"

namespace {

using namespace needlefish;
using namespace needlefish::tuning;

constexpr double kRotatedBytes = 200 << 20;
constexpr int kCheckedElements = 1 << 11;
constexpr double kBurstMicroseconds = 300;
constexpr int kReplays = 3;  // After one that is not timed.
// The GPU rests for this share of a point's length, so that none pays for the last one's power.
constexpr double kRestShare = 1;

// The calls in a graph, and the copies of the weight that they rotate through to keep it out of L2.
struct Burst {
  Burst(const Format& format, const Contest& contest)
      : stride(expert_stride(format.layout_for(contest.problem.n, contest.k))),
        copy_bytes(stride * std::max(format.experts, 1)) {
    const cuda::Problem& problem = contest.problem;
    const double time = cuda::expected_microseconds(contest.points.front().plan, problem);
    const double read_bytes = stride * std::clamp<double>(format.experts, 1, problem.m);
    const double cold_copies = std::ceil(kRotatedBytes / read_bytes);
    const double wanted = std::ceil(kBurstMicroseconds / time);
    copies = static_cast<int>(std::min(cold_copies, 2 * wanted));
    calls = copies * std::max(static_cast<int>(wanted) / copies, 1);
    point_microseconds = time * calls * (kReplays + 1);
  }

  std::size_t stride;
  std::size_t copy_bytes;
  int copies;
  int calls;
  double point_microseconds;
};

double expected_length(const Section& section) {
  double length = 0;
  for (const Contest& contest : section.contests) {
    length += Burst(section.format, contest).point_microseconds * contest.points.size();
  }
  return length;
}

std::vector<std::int32_t> random_offsets(int experts, std::int64_t m) {
  std::vector<std::int32_t> offsets(experts);
  for (std::int64_t row = 0; row < m; ++row) ++offsets[mix(row) % experts];
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  return offsets;
}

// Held-out calls are judged by their worst case, which one disturbed timing would decide. So each
// plan that could be the best gets the median of three.
template <class TimeOf>
void time_contenders_again(std::vector<Point>& points, TimeOf time_of) {
  constexpr double kContenderRatio = 1.2;
  const double least = std::ranges::min(points, {}, &Point::microseconds).microseconds;
  for (Point& point : points) {
    if (point.microseconds > kContenderRatio * least) continue;
    std::array times{point.microseconds, time_of(point.plan), time_of(point.plan)};
    std::ranges::sort(times);
    point.microseconds = times[1];
  }
}

// The GPU, with memory for the largest calls of a sweep.
class Bench {
 public:
  explicit Bench(const Sweep& sweep) {
    std::size_t x_size = 1, y_size = 1, weight_bytes = 1;
    for (const auto& [format, contests] : sweep.sections) {
      for (const Contest& contest : contests) {
        const Burst burst(format, contest);
        x_size = std::max<std::size_t>(x_size, (contest.problem.m + 3) * contest.k);
        y_size = std::max<std::size_t>(y_size, contest.problem.m * contest.problem.n);
        weight_bytes = std::max(weight_bytes, burst.copies * burst.copy_bytes);
      }
    }
    x_ = allocate<BFloat16>(x_size);
    y_ = allocate<BFloat16>(y_size);
    weights_ = allocate<std::byte>(weight_bytes);
    scratch_ = allocate<std::byte>(4 * x_size + (32 << 20));
    codes_ = allocate<std::uint8_t>(x_size);
    scales_ = allocate<float>(x_size);
    zero_points_ = allocate<int>(x_size);
    fill_random<<<layout::ceil_div<std::size_t>(x_size, 256), 256>>>(x_.get(), x_size);
    check(cudaStreamCreate(&stream_));
    context_.stream = stream_;
    tiny_time_ = time_calls(stream_, 256, 21, Clock::now(), [](int) {});
  }

  void run(const Format& format, Contest contest, const DeviceRows& rows) {
    const std::int64_t m = contest.problem.m, n = contest.problem.n, k = contest.k;
    const Burst burst(format, contest);
    const PackedLayout layout = format.layout_for(n, k);
    make_weight(rows, layout, weights_.get());
    repeat(weights_.get(), burst.stride, burst.copies * burst.copy_bytes);
    const auto offsets = format.experts > 0 ? upload(random_offsets(format.experts, m)) : nullptr;
    const MatrixView x{x_.get(), FloatType::kBFloat16, m, k, k, 1};
    const Input input = input_of(x, {layout, {weights_.get(), packed_bytes(layout)}});
    const ActivationView given = format.is_given ? input.quantized : ActivationView{};
    const GemmOptions options{.prologue = {given}, .fast_accum = format.fast_accum};
    const auto product_of = [&](int call) {
      const std::byte* const copy = weights_.get() + call % burst.copies * burst.copy_bytes;
      if (format.experts > 0) {
        const ExpertsView experts{layout, {copy, burst.copy_bytes}};
        return cuda::product_of(GroupedGemm{x, experts, offsets.get(), y_.get(), options});
      }
      return cuda::product_of(Gemm{x, {layout, {copy, packed_bytes(layout)}}, y_.get(), options});
    };

    const auto time_of = [&](const cuda::Plan& plan) {
      const double time = time_calls(stream_, burst.calls, kReplays, rested_, [&](int call) {
        cuda::launch_product(product_of(call), plan, scratch_.get(), contest.problem.architecture,
                             context_);
      });
      const double rest = kRestShare * time * burst.calls * (kReplays + 1);
      rested_ = Clock::now() + std::chrono::microseconds(std::lround(rest));
      return time - tiny_time_;
    };

    // The GPU warms as it goes, which must not favour the plans that the model does.
    std::ranges::shuffle(contest.points, generator_);
    for (Point& point : contest.points) {
      check(cudaMemsetAsync(y_.get(), 0xFF, m * n * sizeof(BFloat16), stream_));
      point.microseconds = time_of(point.plan);
      point.error = largest_error(input, rows, m, n, k);
    }
    if (format.is_held_out) time_contenders_again(contest.points, time_of);
    for (const Point& point : contest.points) std::cout << line_of(contest, point);
    std::cout.flush();
  }

 private:
  Input input_of(const MatrixView& x, const PackedView& weight) {
    const Scheme& scheme = weight.layout.info.scheme;
    Input input{.values = x_.get(),
                .is_fp8 = scheme.activation == ActivationElement::kFp8,
                .has_groups = scheme.activation_group_size != 0};
    if (scheme.activation == ActivationElement::kFloat) return input;
    const ActivationBuffers buffers{codes_.get(), scales_.get(),
                                    scheme.activation_zero_points ? zero_points_.get() : nullptr,
                                    layout::x_tails_pitch(x.rows)};
    quantize_activations(x, weight, buffers, context_);
    input.quantized = {buffers.codes, buffers.scales, buffers.zero_points, buffers.scale_pitch};
    return input;
  }

  float largest_error(const Input& input, const DeviceRows& rows, std::int64_t m, std::int64_t n,
                      int k) {
    check(cudaMemsetAsync(worst_.get(), 0, sizeof(int), stream_));
    compare<<<std::min<std::int64_t>(m * n, kCheckedElements), 32, 0, stream_>>>(
        input, rows.values.get(), y_.get(), m, n, k, worst_.get());
    float error = 0;
    check(cudaMemcpy(&error, worst_.get(), sizeof error, cudaMemcpyDeviceToHost));
    return error;
  }

  DeviceArray<BFloat16> x_, y_;
  DeviceArray<std::byte> weights_, scratch_;
  DeviceArray<std::uint8_t> codes_;
  DeviceArray<float> scales_;
  DeviceArray<int> zero_points_, worst_ = allocate<int>(1);
  cudaStream_t stream_;  // It waits for the default stream, on which weights are made.
  Context context_{.family = DeviceFamily::kCuda};
  double tiny_time_;
  Clock::time_point rested_;
  std::mt19937 generator_;
};

// What the host makes for a section, while the GPU is timing those before it.
struct Supplies {
  std::vector<std::shared_future<void>> kernels;
  std::map<std::int64_t, std::future<Rows>> rows;  // By K.
};

std::vector<cuda::KernelSource> kernels_of(const Format& format, const Contest& contest) {
  const auto& [k, problem, points] = contest;
  const Gemm outline{.x = {nullptr, FloatType::kBFloat16, problem.m, k, k},
                     .weight = {.layout = format.layout_for(problem.n, k)}};
  cuda::Product product = cuda::product_of(outline);
  product.operands = problem.operands;
  std::vector<cuda::KernelSource> kernels;
  for (const Point& point : points) {
    const layout::Tiling& tiling = point.plan.tiling;
    kernels.push_back(cuda::linear_source(problem.operands, tiling, problem.architecture));
    if (point.plan.parts > 1) {
      kernels.push_back(cuda::add_parts_source(
          problem.operands, scaling_of(tiling, problem.operands), problem.architecture));
    }
    std::ranges::move(cuda::ReadableX::possible_kernels(
                          product, compresses_x(tiling, problem.operands), problem.architecture),
                      std::back_inserter(kernels));
  }
  return kernels;
}

void keep_compiled(const cuda::KernelSource& source) {
  cuda::compile_cached(source);
  if (source.architecture.starts_with("compute_")) {  // The driver compiles it too, and keeps it.
    const cuda::ContextGuard guard(0);
    cuda::load_kernel(source, 0);
  }
}

std::vector<Supplies> order_supplies(const Sweep& sweep, bool with_rows, Background& background) {
  std::vector<Supplies> all;
  std::map<std::string, std::shared_future<void>> compiled;
  for (const Section& section : sweep.sections) {
    Supplies& supplies = all.emplace_back();
    for (const Contest& contest : section.contests) {
      for (const cuda::KernelSource& source : kernels_of(section.format, contest)) {
        std::shared_future<void>& kernel = compiled[source.text];
        if (!kernel.valid()) kernel = background.run([source] { keep_compiled(source); });
        supplies.kernels.push_back(kernel);
      }
    }
    for (const Contest& contest : section.contests) {
      if (!with_rows || supplies.rows.contains(contest.k)) continue;
      supplies.rows[contest.k] = background.run([&] { return Rows(section.format, contest.k); });
    }
  }
  return all;
}

// Waits for them. GPU time is too dear for one that does not compile to end a sweep.
bool has_kernels(const Supplies& supplies) {
  try {
    for (const auto& kernel : supplies.kernels) kernel.get();
    return true;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "sweep: %s\n", error.what());
    return false;
  }
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Returns whether every section had its kernels.
bool time_all(const Sweep& sweep, std::vector<Supplies>& supplies, Clock::time_point start,
              double seconds) {
  const cuda::ContextGuard guard(0);
  Bench bench(sweep);
  std::cout << lines_of(sweep.gpu);
  bool is_whole = true;
  double length_left = 0;
  for (const Section& section : sweep.sections) length_left += expected_length(section);
  for (std::size_t i = 0; i < sweep.sections.size() && seconds_since(start) < seconds; ++i) {
    const auto& [format, contests] = sweep.sections[i];
    const double length = expected_length(sweep.sections[i]);
    const double share = length / std::exchange(length_left, length_left - length);
    if (!has_kernels(supplies[i])) {
      is_whole = false;
      continue;
    }
    std::map<std::int64_t, DeviceRows> rows;
    for (auto& [k, made] : supplies[i].rows) rows.emplace(k, made.get());

    const double began = seconds_since(start);
    const double end = began + (seconds - began) * share;
    std::cout << line_of(format);
    std::size_t done = 0;
    for (; done < contests.size() && seconds_since(start) < end; ++done) {
      bench.run(format, contests[done], rows.at(contests[done].k));
    }
    std::fprintf(stderr, "%s: %zu of %zu calls, from %.1f to %.1f s\n", format.text.c_str(), done,
                 contests.size(), began, seconds_since(start));
  }
  return is_whole;
}

double seconds_named(const std::string& text) {
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  require(*end == '\0' && seconds > 0, "the argument must be a count of seconds or compile, got ",
          Quoted{text});
  return seconds;
}

}  // namespace

int main(int count, char** arguments) try {
  const Clock::time_point start = Clock::now();
  require(count <= 2, "usage: sweep [SECONDS|compile] < list > results");
  const bool only_compiles = count == 2 && std::string_view(arguments[1]) == "compile";
  const double seconds = count == 2 && !only_compiles ? seconds_named(arguments[1])
                                                      : std::numeric_limits<double>::infinity();
  const cuda::DeviceInfo& device = cuda::device_info(0);
  const Sweep sweep =
      read_list(std::cin, {cuda::architecture_of(0), device.multiprocessors, device.name});
  Background background;
  std::vector<Supplies> supplies = order_supplies(sweep, !only_compiles, background);
  if (only_compiles) return std::ranges::all_of(supplies, has_kernels) ? 0 : 1;
  return time_all(sweep, supplies, start, seconds) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "sweep: %s\n", error.what());
  return 1;
}
