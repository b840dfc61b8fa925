// Times the four linear layers of a Llama-3-8B block on a Vulkan device. M is 1, 16 and 512 by
// default.
//
//   vulkan_benchmark [--scheme w4a16-g32] [--m M]... [--sweep] [--shrink D] [TILING...]
//
// It times the back end's own choice and each TILING that can run; vulkan/tiling.h has their
// spelling. --sweep adds all likely tilings, to tune the lists in vulkan/tiling.cpp by. --shrink
// divides N and K by D, for a quick trial. NEEDLEFISH_VULKAN_DEVICE chooses the device.
//
// Operands are on the device, x is float16, and the calls rotate through copies of the weight that
// total over 200 MiB. A time is in µs, from the device's timestamps, and includes the barrier
// before each dispatch. The median of five submissions counts. Every result is checked against the
// CPU's. vulkan_peers.py times two other libraries beside this.
#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <exception>
#include <future>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "core/errors.h"
#include "core/float_bits.h"
#include "core/integers.h"
#include "needlefish/quantize.h"
#include "vulkan/linear.h"
#include "vulkan/own_device.h"
#include "vulkan/queue.h"

namespace needlefish::vulkan {
namespace {

struct Shape {
  const char* name;
  std::int64_t n;
  std::int64_t k;
};

constexpr std::array kBlock{Shape{"qkv", 6144, 4096}, Shape{"o", 4096, 4096},
                            Shape{"gate_up", 28672, 4096}, Shape{"down", 4096, 14336}};
constexpr FloatType kHalf = FloatType::kFloat16;
constexpr std::int64_t kColdBytes = std::int64_t{200} << 20;
constexpr std::chrono::milliseconds kWarmUp{100};

using Sizes = std::initializer_list<std::uint32_t>;

struct Options {
  Scheme scheme = Scheme::parse("w4a16-g32");
  bool sweeps = false;
  std::int64_t shrink = 1;
  std::vector<std::uint32_t> rows;
  std::vector<Tiling> tilings;
};

Options parse_options(std::span<char*> words) {
  Options options;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::string_view word = words[i];
    const bool has_value = i + 1 < words.size();
    if (word == "--sweep") {
      options.sweeps = true;
    } else if (word == "--scheme" && has_value) {
      options.scheme = Scheme::parse(words[++i]);
    } else if (word == "--shrink" && has_value) {
      options.shrink = parse_positive<std::int64_t>(words[++i]).value_or(0);
      require(options.shrink > 0, "--shrink must be a positive integer, got ", Quoted{words[i]});
    } else if (word == "--m" && has_value) {
      options.rows.push_back(parse_positive<std::uint32_t>(words[++i]).value_or(0));
      require(options.rows.back() > 0, "--m must be a positive integer, got ", Quoted{words[i]});
    } else {
      options.tilings.push_back(Tiling::parse(word));
    }
  }
  if (options.rows.empty()) options.rows = {1, 16, 512};
  return options;
}

// Replaces each tiling with a copy for each value of one field.
void vary(std::vector<Tiling>& tilings, std::uint32_t Tiling::* field, Sizes values) {
  std::vector<Tiling> varied;
  for (Tiling tiling : tilings) {
    for (const std::uint32_t value : values) {
      tiling.*field = value;
      varied.push_back(tiling);
    }
  }
  tilings = std::move(varied);
}

std::vector<Tiling> likely_tilings(std::uint32_t m) {
  using enum Kernel;
  const std::uint32_t rows = std::bit_ceil(m);
  std::vector<Tiling> tilings;
  if (rows <= 8) {
    tilings = {{kFewRows, rows, 16, rows, 2}, {kFewRows, rows, 16, rows, 4}};
    vary(tilings, &Tiling::slices, {16, 32, 64});
    vary(tilings, &Tiling::stage_runs, {1, 2});
    return tilings;
  }
  if (rows <= 64) {
    tilings = {{kMatrix, rows, 64, rows, 16},
               {kMatrix, rows, 64, rows, 32},
               {kMatrix, rows, 128, rows, 32}};
  } else {
    tilings = {{kMatrix, 64, 128, 64, 32},
               {kMatrix, 128, 128, 64, 32},
               {kMatrix, 128, 128, 64, 64},
               {kMatrix, 128, 256, 64, 64}};
  }
  vary(tilings, &Tiling::stage_runs, {1, 2});
  vary(tilings, &Tiling::depth, {1, 2, 4});
  rows <= 128 ? vary(tilings, &Tiling::parts, {1, 2, 4, 8}) : vary(tilings, &Tiling::parts, {1, 2});
  return tilings;
}

void on_every_core(std::int64_t count, const RangeTask& task) {
  const std::int64_t cores = std::max(std::thread::hardware_concurrency(), 1U);
  std::vector<std::jthread> threads;
  threads.reserve(cores);
  for (std::int64_t core = 0; core < cores; ++core) {
    threads.emplace_back(task, count * core / cores, count * (core + 1) / cores);
  }
}

std::vector<std::byte> random_halves(std::int64_t rows, std::int64_t columns) {
  std::vector<std::byte> bytes(2 * rows * columns);
  on_every_core(rows, [&](std::int64_t begin, std::int64_t end) {
    std::mt19937 random(rows + begin);
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (std::int64_t i = begin * columns; i < end * columns; ++i)
      store_float(bytes.data(), kHalf, i, uniform(random));
  });
  return bytes;
}

class Stopwatch {
 public:
  Stopwatch(const OwnDevice& device, Queue& queue) : device_(device), queue_(queue) {
    require(device.properties.limits.timestampComputeAndGraphics == VK_TRUE,
            "the device must have timestamps, got ", device.description);
    pool_ = queue.driver().create(NEEDLEFISH_VULKAN_FUNCTION(device.handles, vkCreateQueryPool),
                                  NEEDLEFISH_VULKAN_FUNCTION(device.handles, vkDestroyQueryPool),
                                  {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                   .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                   .queryCount = 2},
                                  "make a pool of timestamps");
  }

  double microseconds(const std::function<void(Commands&)>& record) {
    const Device& handles = device_.handles;
    const auto stamp = NEEDLEFISH_VULKAN_FUNCTION(handles, vkCmdWriteTimestamp);
    queue_.run([&](Commands& commands) {
      NEEDLEFISH_VULKAN_FUNCTION(handles, vkCmdResetQueryPool)(commands.buffer(), pool_.get(), 0,
                                                               2);
      stamp(commands.buffer(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool_.get(), 0);
      record(commands);
      stamp(commands.buffer(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool_.get(), 1);
    });
    std::array<std::uint64_t, 2> ticks{};
    check(NEEDLEFISH_VULKAN_FUNCTION(handles, vkGetQueryPoolResults)(
              handles.device, pool_.get(), 0, 2, sizeof ticks, ticks.data(), sizeof ticks[0],
              VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
          "read timestamps");
    return static_cast<double>(ticks[1] - ticks[0]) * device_.properties.limits.timestampPeriod /
           1000;
  }

 private:
  const OwnDevice& device_;
  Queue& queue_;
  Owned<VkQueryPool> pool_;
};

// One weight, with its operands for the most rows. Fewer rows use the first of those.
class Layer {
 public:
  Layer(Queue& queue, const Options& options, std::int64_t n, std::int64_t k) : queue_(queue) {
    const std::int64_t rows = std::ranges::max(options.rows);
    const QuantizedWeight weight =
        quantize({random_halves(n, k).data(), kHalf, n, k, k}, options.scheme, on_every_core);
    const std::vector x = random_halves(rows, k);
    std::vector<std::byte> packed;
    const auto pack_for = [&](DeviceFamily family) {
      const PackedLayout planned = plan_layout(weight.info, {}, family);
      packed.resize(packed_bytes(planned));
      pack(weight.view(), planned, packed, on_every_core);
      return PackedView{planned, packed};
    };
    expected_.resize(2 * rows * n);
    linear({.x = {x.data(), kHalf, rows, k, k},
            .weight = pack_for(DeviceFamily::kCpu),
            .y = expected_.data()},
           {.parallel_for = on_every_core});
    layout_ = pack_for(DeviceFamily::kVulkan).layout;
    const std::int64_t copies =
        kColdBytes / options.shrink / options.shrink / std::ssize(packed) + 2;
    for (std::int64_t i = 0; i < copies; ++i) copies_.push_back(queue.upload(packed));
    x_ = queue.upload(x);
    nans_ = queue.upload(std::vector(expected_.size(), std::byte{0xFF}));
    y_ = {queue.driver(), expected_.size(), Memory::kDevice};
    y_on_host_ = {queue.driver(), expected_.size(), Memory::kHost};
  }

  [[nodiscard]] Product product(std::int64_t rows) const { return {layout_, kHalf, rows}; }

  // Without a tiling, the back end chooses.
  [[nodiscard]] Call call_for(std::int64_t rows, const std::optional<Tiling>& tiling) const {
    Call call{{.x = x_.range(), .type = kHalf, .rows = rows, .layout = layout_, .y = y_.range()}};
    call.tiling = tiling;
    return call;
  }

  double time(Stopwatch& stopwatch, std::int64_t rows, const std::optional<Tiling>& tiling) {
    Call call = call_for(rows, tiling);
    const std::size_t needed = scratch_bytes(call, queue_.driver().traits);
    if (scratch_.size() < needed) scratch_ = {queue_.driver(), needed, Memory::kDevice};
    call.scratch = scratch_.range();
    const std::int64_t count = call.rows * layout_.info.n;
    queue_.run([&](Commands& commands) { commands.copy(nans_.range(0, 2 * count), call.y); });
    const std::size_t calls = copies_.size() * (call.rows <= 64 ? 4 : 1);
    std::array<double, 6> times{};  // The first only warms the device up.
    for (double& time : times) {
      time = stopwatch.microseconds([&](Commands& commands) {
        for (std::size_t i = 0; i < calls; ++i) {
          call.weight = copies_[i % copies_.size()].range();
          record_linear(commands, call);
        }
      });
    }
    queue_.run(
        [&](Commands& commands) { commands.copy(y_.range(0, 2 * count), y_on_host_.range()); });
    const std::int64_t wrong = count_wrong(count);
    require(wrong == 0, tiling ? to_string(*tiling) : "the chosen tiling",
            " must match the CPU, got ", wrong, " wrong values");
    std::sort(times.begin() + 1, times.end());
    return times[3] / static_cast<double>(calls);
  }

 private:
  // A sum's typical size is a third of the square root of K, and the largest are five times that.
  [[nodiscard]] std::int64_t count_wrong(std::int64_t count) const {
    const double allowed = std::sqrt(layout_.info.k) / 256;
    std::atomic<std::int64_t> wrong = 0;
    on_every_core(count, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) {
        const float error =
            load_float(y_on_host_.data(), kHalf, i) - load_float(expected_.data(), kHalf, i);
        if (!(std::abs(error) <= allowed)) ++wrong;
      }
    });
    return wrong;
  }

  Queue& queue_;
  PackedLayout layout_;
  std::vector<std::byte> expected_;
  std::vector<DeviceBuffer> copies_;
  DeviceBuffer x_;
  DeviceBuffer nans_;
  DeviceBuffer y_;
  DeviceBuffer y_on_host_;
  DeviceBuffer scratch_;
};

// A sweep would otherwise spend most of its time waiting for the driver's compiler.
void compile_all(Pipelines& pipelines, const Layer& layer, std::int64_t rows,
                 std::vector<Tiling> tilings) {
  std::erase_if(tilings, [](const Tiling& tiling) { return tiling.parts > 1; });
  std::vector<std::future<void>> compilations;
  compilations.reserve(tilings.size());
  for (const Tiling& tiling : tilings) {
    compilations.push_back(std::async(std::launch::async, compile_product, std::ref(pipelines),
                                      layer.call_for(rows, tiling)));
  }
  for (std::future<void>& compilation : compilations) compilation.get();
}

// An idle device lowers its clocks.
void warm_up(Stopwatch& stopwatch, Layer& layer, std::int64_t rows) {
  const auto run_once = [&] { layer.time(stopwatch, rows, std::nullopt); };
  run_once();  // This one compiles.
  const auto end = std::chrono::steady_clock::now() + kWarmUp;
  while (std::chrono::steady_clock::now() < end) run_once();
}

void run(const Options& options) {
  const OwnDevice device;
  Pipelines pipelines(device.handles);
  Queue queue(pipelines, device.queue, device.queue_family);
  Stopwatch stopwatch(device, queue);
  std::printf("%s, on %s\n%-5s %-38s", to_string(options.scheme).c_str(),
              device.description.c_str(), "M", "tiling");
  std::vector<Layer> layers;
  layers.reserve(kBlock.size());
  for (const auto& [name, n, k] : kBlock) {
    layers.emplace_back(queue, options, n / options.shrink, k / options.shrink);
    std::printf(" %9s", name);
  }
  std::printf(" %9s\n", "block");

  for (const std::uint32_t rows : options.rows) {
    const auto print_times = [&](const std::optional<Tiling>& tiling) {
      std::printf("%-5u %-38s", rows, tiling ? to_string(*tiling).c_str() : "chosen");
      double total = 0;
      for (Layer& layer : layers) {
        const double time = layer.time(stopwatch, rows, tiling);
        std::printf(" %9.1f", time);
        total += time;
      }
      std::printf(" %9.1f\n", total);
      std::fflush(stdout);
    };
    std::vector tilings = options.sweeps ? likely_tilings(rows) : std::vector<Tiling>{};
    tilings.insert(tilings.begin(), options.tilings.begin(), options.tilings.end());
    std::erase_if(tilings, [&](const Tiling& tiling) {
      return !can_run(tiling, layers[0].product(rows), pipelines.driver.traits);
    });
    compile_all(pipelines, layers[0], rows, tilings);
    warm_up(stopwatch, layers[0], rows);
    print_times(std::nullopt);
    for (const Tiling& tiling : tilings) print_times(tiling);
  }
}

}  // namespace
}  // namespace needlefish::vulkan

int main(int count, char** words) {
  try {
    needlefish::vulkan::run(needlefish::vulkan::parse_options({words + 1, words + count}));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
