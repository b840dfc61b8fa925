// Times the four linear layers of a Llama-3-8B block on a Vulkan device, at M = 1, 16 and 512.
//
//   vulkan_benchmark [--scheme w4a16-g32] [--sweep] [--shrink D] [TILING...]
//
// It times the back end's own choice and each TILING that can run; vulkan/tiling.h has their
// spelling. --sweep adds all likely tilings, to tune the lists in vulkan/tiling.cpp by. --shrink
// divides N and K by D, for a quick trial. NEEDLEFISH_VULKAN_DEVICE chooses the device.
//
// Operands are on the device, x is float16, and the calls rotate through copies of the weight that
// total over 200 MiB. A time is in µs, from the device's timestamps, and includes the barrier
// before each dispatch. The median of five submissions counts. Every result is checked against the
// CPU's.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <exception>
#include <limits>
#include <random>
#include <string>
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
constexpr std::array<std::int64_t, 3> kRows{1, 16, 512};
constexpr FloatType kHalf = FloatType::kFloat16;
constexpr std::int64_t kColdBytes = std::int64_t{200} << 20;

struct Options {
  Scheme scheme = Scheme::parse("w4a16-g32");
  bool sweeps = false;
  std::int64_t shrink = 1;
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
    } else {
      options.tilings.push_back(Tiling::parse(word));
    }
  }
  return options;
}

void add_few_rows(std::vector<Tiling>& tilings) {
  for (const std::uint32_t channels : {16, 32}) {
    for (const std::uint32_t worker_channels : {1, 2, 4}) {
      for (const std::uint32_t slices : {16, 32, 64, 128}) {
        for (const std::uint32_t runs : {1, 2, 4}) {
          tilings.push_back({Kernel::kFewRows, 1, channels, 1, worker_channels, slices, runs});
        }
      }
    }
  }
}

std::vector<Tiling> likely_tilings(std::int64_t rows) {
  std::vector<Tiling> tilings;
  if (rows == 1) add_few_rows(tilings);
  std::vector<Tiling> tiles;
  if (rows == 16) {
    tiles = {{Kernel::kMatrix, 16, 32, 16, 16},  {Kernel::kMatrix, 16, 64, 16, 16},
             {Kernel::kMatrix, 16, 128, 16, 16}, {Kernel::kMatrix, 16, 128, 16, 32},
             {Kernel::kTiled, 16, 64, 4, 4},     {Kernel::kTiled, 16, 128, 8, 4}};
  } else if (rows > 16) {
    tiles = {{Kernel::kMatrix, 64, 128, 32, 64},  {Kernel::kMatrix, 128, 64, 64, 32},
             {Kernel::kMatrix, 128, 128, 64, 32}, {Kernel::kMatrix, 128, 128, 64, 64},
             {Kernel::kMatrix, 256, 128, 64, 64}, {Kernel::kMatrix, 128, 256, 64, 64},
             {Kernel::kTiled, 64, 64, 8, 4},      {Kernel::kTiled, 128, 64, 8, 4},
             {Kernel::kTiled, 128, 128, 8, 8}};
  }
  for (Tiling tile : tiles) {
    for (tile.stage_runs = 1; tile.stage_runs <= 8; tile.stage_runs *= 2) {
      for (tile.parts = 1; tile.parts <= (rows == 16 ? 16 : 2); tile.parts *= 2)
        tilings.push_back(tile);
    }
  }
  return tilings;
}

std::vector<std::byte> random_halves(std::int64_t count) {
  std::minstd_rand random(count);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<std::byte> bytes(2 * count);
  for (std::int64_t i = 0; i < count; ++i) store_float(bytes.data(), kHalf, i, uniform(random));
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
  Layer(Queue& queue, const Options& options, std::int64_t n, std::int64_t k)
      : queue_(queue), expected_(2 * kRows.back() * n) {
    const QuantizedWeight weight =
        quantize({random_halves(n * k).data(), kHalf, n, k, k}, options.scheme);
    const std::vector x = random_halves(kRows.back() * k);
    std::vector<std::byte> packed;
    const auto pack_for = [&](DeviceFamily family) {
      const PackedLayout planned = plan_layout(weight.info, {}, family);
      packed.resize(packed_bytes(planned));
      pack(weight.view(), planned, packed);
      return PackedView{planned, packed};
    };
    linear({.x = {x.data(), kHalf, kRows.back(), k, k},
            .weight = pack_for(DeviceFamily::kCpu),
            .y = expected_.data()},
           {});
    layout = pack_for(DeviceFamily::kVulkan).layout;
    const std::int64_t copies =
        kColdBytes / options.shrink / options.shrink / std::ssize(packed) + 2;
    for (std::int64_t i = 0; i < copies; ++i) copies_.push_back(queue.upload(packed));
    x_ = queue.upload(x);
  }

  double time(Stopwatch& stopwatch, std::int64_t rows, const Tiling& tiling) {
    std::vector y(2 * rows * layout.info.n, std::byte{0xFF});
    const DeviceBuffer on_device = queue_.upload(y);
    Call call{
        {.x = x_.range(), .type = kHalf, .rows = rows, .layout = layout, .y = on_device.range()}};
    call.tiling = tiling;
    const DeviceBuffer scratch(queue_.driver(), scratch_bytes(call, queue_.driver().traits),
                               Memory::kDevice);
    call.scratch = scratch.range();
    const std::size_t calls = copies_.size() * (rows < kRows.back() ? 4 : 1);
    std::array<double, 6> times{};  // The first only warms the device up.
    for (double& time : times) {
      time = stopwatch.microseconds([&](Commands& commands) {
        for (std::size_t i = 0; i < calls; ++i) {
          call.weight = copies_[i % copies_.size()].range();
          record_linear(commands, call);
        }
      });
    }
    queue_.download(call.y, y);
    check_result(y, tiling);
    std::sort(times.begin() + 1, times.end());
    return times[3] / static_cast<double>(calls);
  }

  PackedLayout layout;

 private:
  // A sum's typical size is a third of the square root of K, and the largest are five times that.
  void check_result(std::span<const std::byte> y, const Tiling& tiling) const {
    const double allowed = std::sqrt(layout.info.k) / 256;
    for (std::int64_t i = 0; i < std::ssize(y) / 2; ++i) {
      const float error = load_float(y.data(), kHalf, i) - load_float(expected_.data(), kHalf, i);
      require(std::abs(error) <= allowed, tiling, " must match the CPU, got an error of ", error);
    }
  }

  Queue& queue_;
  std::vector<std::byte> expected_;
  std::vector<DeviceBuffer> copies_;
  DeviceBuffer x_;
};

void run(const Options& options) {
  const OwnDevice device;
  Pipelines pipelines(device.handles);
  Queue queue(pipelines, device.queue, device.queue_family);
  Stopwatch stopwatch(device, queue);
  std::printf("%s, on %s\n", to_string(options.scheme).c_str(), device.description.c_str());

  std::array<double, kRows.size()> chosen_total{};
  std::array<double, kRows.size()> best_total{};
  for (const auto& [name, n, k] : kBlock) {
    Layer layer(queue, options, n / options.shrink, k / options.shrink);
    for (std::size_t index = 0; index < kRows.size(); ++index) {
      const Product product{layer.layout, kHalf, kRows[index]};
      std::vector tilings = options.sweeps ? likely_tilings(product.rows) : std::vector<Tiling>{};
      tilings.insert(tilings.begin(), options.tilings.begin(), options.tilings.end());
      tilings.insert(tilings.begin(), choose_tiling(product, pipelines.driver.traits));
      double best = std::numeric_limits<double>::infinity();
      for (const Tiling& tiling : tilings) {
        if (!can_run(tiling, product, pipelines.driver.traits)) continue;
        const double time = layer.time(stopwatch, product.rows, tiling);
        const bool is_chosen = &tiling == tilings.data();
        if (is_chosen) chosen_total[index] += time;
        best = std::min(best, time);
        std::printf("%-8s M = %-4d %-36s %10.1f%s\n", name, static_cast<int>(product.rows),
                    to_string(tiling).c_str(), time, is_chosen ? "  chosen" : "");
      }
      best_total[index] += best;
    }
  }
  for (std::size_t index = 0; index < kRows.size(); ++index) {
    std::printf("block    M = %-4d %.1f as chosen, and %.1f at best\n",
                static_cast<int>(kRows[index]), chosen_total[index], best_total[index]);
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
