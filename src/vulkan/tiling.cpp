// The sizes here come from sweeps of benchmarks/vulkan.cpp on an H100, and on no other GPU.
#include "vulkan/tiling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "core/errors.h"
#include "core/integers.h"
#include "core/token_code.h"
#include "vulkan/packed_layout.h"
#include "vulkan/shaders/interface.h"

namespace needlefish::vulkan {
namespace {

constexpr std::array<std::string_view, 3> kKernelNames{"few_rows", "tiled", "matrix"};
constexpr std::uint32_t kLargestSize = 512;
constexpr std::uint32_t kVectorBytes = 16;

// These follow the shaders' declarations.
std::int64_t count_shared_bytes(const Tiling& tiling, const Product& product,
                                const DeviceTraits& device) {
  const std::int64_t rows = tiling.rows;
  const std::int64_t channels = tiling.channels;
  if (tiling.kernel == Kernel::kFewRows) return 4 * rows * channels * tiling.slices;
  if (tiling.kernel == Kernel::kTiled) {
    const bool is_int8 = quantizes_activations(product.layout.info.scheme);
    const std::int64_t operands = tiling.stage_runs * (is_int8 ? 2 : 8);
    return (rows * (operands + 1) + channels * (operands + tiling.stage_runs)) * kVectorBytes;
  }
  const Fragment fragment = device.fragment.value_or(Fragment{});
  const std::int64_t subgroups = count_threads(tiling, device) / device.subgroup_size;
  const std::int64_t stage = (rows + channels) * (4 * tiling.stage_runs + 1) * kVectorBytes;
  return std::max(stage, 4 * subgroups * fragment.rows * fragment.channels) + 4 * channels;
}

// Other operands would lose bits in float16, or are exact as integers.
bool suits_matrices(const Product& product) {
  const WeightInfo& info = product.layout.info;
  return product.type == FloatType::kFloat16 && !quantizes_activations(info.scheme) &&
         (info.scheme != kUnquantized || info.scale_type == ScaleType::kFloat16);
}

// A workgroup takes one panel, so that even a small weight has many. Each thread has 64 bytes of
// 4-bit codes on their way, and uses each value of x for two channels.
void add_few_rows(std::vector<Tiling>& tilings, const Product& product, const PanelLayout& panel,
                  const DeviceTraits& device) {
  constexpr std::uint32_t kLanes = 8;
  const std::uint32_t rows =
      std::bit_ceil(static_cast<std::uint32_t>(std::min<std::int64_t>(product.rows, 4)));
  const std::uint32_t stage_runs = panel.bits == 4 && rows <= 2 ? 2 : 1;
  const std::int64_t wanted = std::min(std::int64_t{device.cores} * 8192 / (panel.panels * kLanes),
                                       panel.runs / stage_runs);
  const auto most = static_cast<std::uint32_t>(std::clamp<std::int64_t>(wanted, 16, 64));
  for (std::uint32_t slices = std::bit_floor(most); slices >= 16; slices /= 2) {
    tilings.push_back({Kernel::kFewRows, rows, shader::kPanelChannels, rows,
                       shader::kPanelChannels / kLanes, slices, stage_runs});
  }
}

// The tilings to try, best first. Any device can run the last.
std::vector<Tiling> list_candidates(const Product& product, const PanelLayout& panel,
                                    const DeviceTraits& device) {
  // An emulator gains nothing from them, and takes a minute to compile a large tile.
  const bool has_matrices =
      device.fragment && device.kind != DeviceKind::kEmulator && suits_matrices(product);
  std::vector<Tiling> tilings;
  if (product.rows <= (has_matrices ? 4 : 8)) add_few_rows(tilings, product, panel, device);
  if (has_matrices) {
    if (product.rows > 64) tilings.push_back({Kernel::kMatrix, 128, 128, 64, 32, 1, 2, 1});
    if (product.rows > 32) tilings.push_back({Kernel::kMatrix, 64, 128, 64, 32, 1, 1, 2});
    if (product.rows > 16) tilings.push_back({Kernel::kMatrix, 32, 64, 32, 16, 1, 2, 2});
    tilings.push_back({Kernel::kMatrix, 16, 64, 16, 16, 1, 2, 2});
  }
  const std::uint32_t stage_runs = quantizes_activations(product.layout.info.scheme) ? 2 : 1;
  if (product.rows > 32) tilings.push_back({Kernel::kTiled, 64, 64, 8, 4, 1, stage_runs});
  tilings.push_back({Kernel::kTiled, 16, 64, 4, 4, 1, stage_runs});
  return tilings;
}

// Splits K if the tiles alone would leave cores idle, throughout or in the last wave. Costs are in
// runs. Starting and ending a workgroup takes about as long as 16, and so does adding the parts.
std::uint32_t choose_parts(const Tiling& tiling, const Product& product, const PanelLayout& panel,
                           const DeviceTraits& device) {
  constexpr std::int64_t kOverhead = 16;
  if (tiling.kernel == Kernel::kFewRows) return 1;
  // An H100's times show that a core's workgroups together get the shared memory that one may use.
  const std::int64_t on_a_core =
      std::min<std::int64_t>(device.most_shared_bytes / count_shared_bytes(tiling, product, device),
                             512 / count_threads(tiling, device));
  const std::int64_t tiles =
      divide_up(product.rows, tiling.rows) * divide_up(product.layout.info.n, tiling.channels);
  const auto cost = [&](std::int64_t parts) {
    const std::int64_t waves =
        divide_up(tiles * parts, device.cores * std::max<std::int64_t>(on_a_core, 1));
    return waves * (divide_up(panel.runs, parts) + kOverhead) + (parts > 1 ? kOverhead : 0);
  };
  // Past a few waves the last matters little, and the parts' sums would take much memory.
  const std::int64_t most = std::clamp<std::int64_t>(
      std::min(panel.runs / kOverhead, 4 * on_a_core * device.cores / tiles), 1, 32);
  std::int64_t best = 1;
  for (std::int64_t parts = 2; parts <= most; ++parts) {
    if (cost(parts) < cost(best)) best = parts;
  }
  return best;
}

}  // namespace

std::string to_string(const Tiling& tiling) {
  return concatenate(kKernelNames.at(static_cast<std::size_t>(tiling.kernel)), ":", tiling.rows,
                     "x", tiling.channels, ":", tiling.worker_rows, "x", tiling.worker_channels,
                     ":s", tiling.slices, ":r", tiling.stage_runs, ":d", tiling.depth, ":p",
                     tiling.parts);
}

Tiling Tiling::parse(std::string_view text) {
  std::string_view rest = text;
  const auto take_until = [&](std::string_view end) {
    const std::string_view found = rest.substr(0, end.empty() ? rest.size() : rest.find(end));
    rest.remove_prefix(std::min(rest.size(), found.size() + end.size()));
    return found;
  };
  const auto number = [&](std::string_view end) {
    return parse_positive<std::uint32_t>(take_until(end)).value_or(0);
  };
  const auto kernel = std::ranges::find(kKernelNames, take_until(":")) - kKernelNames.begin();
  const Tiling tiling{static_cast<Kernel>(kernel),
                      number("x"),
                      number(":"),
                      number("x"),
                      number(":s"),
                      number(":r"),
                      number(":d"),
                      number(":p"),
                      number("")};
  require(kernel < std::ssize(kKernelNames) && to_string(tiling) == text,
          "vulkan: a tiling must be written as in tiled:64x64:8x4:s1:r1:d1:p1, got ", Quoted{text});
  return tiling;
}

std::uint32_t count_threads(const Tiling& tiling, const DeviceTraits& device) {
  return tiling.rows / tiling.worker_rows * (tiling.channels / tiling.worker_channels) *
         (tiling.kernel == Kernel::kMatrix ? device.subgroup_size : tiling.slices);
}

bool can_run(const Tiling& tiling, const Product& product, const DeviceTraits& device) {
  const auto& [kernel, rows, channels, worker_rows, worker_channels, slices, stage_runs, depth,
               parts] = tiling;
  const auto is_size = [](std::uint32_t size) {
    return std::has_single_bit(size) && size <= kLargestSize;
  };
  const std::array sizes{rows, channels, worker_rows, worker_channels, slices, stage_runs, depth};
  if (!std::ranges::all_of(sizes, is_size) || parts < 1 || parts > kLargestSize) return false;
  if (depth > 1 && kernel != Kernel::kMatrix) return false;
  if (worker_rows > rows || worker_channels > channels || channels < 4) return false;
  switch (kernel) {
    case Kernel::kFewRows:
      if (worker_rows != rows) return false;
      break;
    case Kernel::kTiled:
      if (slices != 1 || worker_channels < 4) return false;
      break;
    case Kernel::kMatrix:
      if (slices != 1 || !device.fragment || !suits_matrices(product)) return false;
      if (worker_rows < device.fragment->rows || worker_channels < device.fragment->channels)
        return false;
      break;
  }
  return count_threads(tiling, device) <= device.most_threads &&
         count_shared_bytes(tiling, product, device) <= device.most_shared_bytes;
}

Tiling choose_tiling(const Product& product, const DeviceTraits& device) {
  const PanelLayout panel(product.layout);
  const std::vector<Tiling> candidates = list_candidates(product, panel, device);
  Tiling chosen =
      *std::find_if(candidates.begin(), candidates.end() - 1,
                    [&](const Tiling& tiling) { return can_run(tiling, product, device); });
  chosen.parts = choose_parts(chosen, product, panel, device);
  return chosen;
}

}  // namespace needlefish::vulkan
