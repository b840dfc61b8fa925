#include "cpu/run_panels.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/column_plan.h"
#include "core/integers.h"

namespace needlefish::cpu {
namespace {

// The positions of a block. Bytes then take half of the smallest first-level cache. Nibbles are
// read fast enough from the second, and gain more from having fewer blocks to start.
constexpr std::int64_t kByteBlock = 512;
constexpr std::int64_t kNibbleBlock = 4096;

// Expanded scales are those of the block alone.
constexpr auto kOwnGroups = [] {
  std::array<std::int32_t, kNibbleBlock / kSmallestSlot> groups{};
  std::iota(groups.begin(), groups.end(), 0);
  return groups;
}();

Expand code_expansion(const Scheme& scheme, int stored_bits, const ExpansionKernels& kernels) {
  if (scheme.sparsity == Sparsity::kWeights) return bundle_expansion(scheme, kernels);
  if (looks_up_bytes(scheme)) return kernels.look_up;
  return is_narrow(stored_bits) ? kernels.widen : nullptr;
}

}  // namespace

bool prefers_stored_form(const Gemm& call) {
  const Scheme& scheme = call.weight.layout.info.scheme;
  if (call.x.rows > 1 || scheme.sparsity == Sparsity::kWeights || code_bits(scheme.weight) >= 8) {
    return false;
  }
  return code_bits(scheme.weight) != 4 || looks_up_bytes(scheme) || has_superblocks(scheme) ||
         scheme.zero_points == ZeroPoints::kMinimum;
}

RunPanels::RunPanels(const PackedView& weight, const Sections& sections, const ColumnTables& tables,
                     std::int64_t runs, bool as_stored, const ExpansionKernels& kernels)
    : sections_(sections),
      stored_(weight, sections, tables, sections.positions / runs),
      kernels_(kernels),
      looks_up_(looks_up_bytes(weight.layout.info.scheme)),
      run_scale_bytes_((sections.zero_points - sections.scales) / runs),
      block_runs_(runs) {
  const Scheme& scheme = weight.layout.info.scheme;
  const bool has_minimums = scheme.zero_points == ZeroPoints::kMinimum;
  if (as_stored) return;
  expand_ = code_expansion(scheme, sections.code_bits, kernels);
  if (expand_ == nullptr && !has_superblocks(scheme) && !has_minimums) return;

  const bool has_nibbles = multiplies_nibbles(scheme);
  // A run is never cut, so the block of a weight with one group may be a whole panel.
  const std::int64_t run_size = sections.positions / runs;
  if (run_size == weight.layout.slot_size) {
    block_runs_ = std::min(runs, (has_nibbles ? kNibbleBlock : kByteBlock) / run_size);
  }
  if (expand_ != nullptr) {
    const int bits = has_nibbles ? 4 : 8;
    code_bytes_ = divide_up(block_runs_ * run_size, kCycleCodes) * bits * kWordRowBytes;
  }
  const std::int64_t float_bytes = block_runs_ * kPanelChannels * std::int64_t{sizeof(float)};
  if (has_superblocks(scheme)) scale_bytes_ = float_bytes;
  if (has_minimums) minimum_bytes_ = float_bytes;
}

RunPanel RunPanels::read(Range panels, Range runs, std::byte* scratch) const {
  const std::int64_t stride = panels.first + 1 < sections_.panels ? sections_.panel_size : 0;
  const PanelBlock stored = stored_.block(panels.first, runs.first, runs.count);
  RunPanel weights{.panel = stored,
                   .panels = {panels.count, stride},
                   .ahead = stored.codes + stride,
                   .ahead_bytes = stride,
                   .groups_ahead = stored.scales + stride + runs.first * kCacheLine,
                   .run_scale_bytes = run_scale_bytes_};
  PanelBlock& panel = weights.panel;
  if (looks_up_) panel.zero_code = kByteZero;
  if (scratch_bytes() == 0) return weights;

  weights.ahead_bytes = runs.count * stored.slot_size * sections_.position_size;
  if (code_bytes_ != 0) {
    expand_(stored, scratch);
    panel.codes = scratch;
  }
  if (scale_bytes_ != 0) {
    std::byte* const scales = scratch + code_bytes_;
    kernels_.groups_to_floats(stored, stored.scales, reinterpret_cast<float*>(scales));
    panel.scales = scales;
    panel.slot_group = kOwnGroups.data();
  }
  if (minimum_bytes_ != 0) {
    auto* const minimums = reinterpret_cast<float*>(scratch + code_bytes_ + scale_bytes_);
    kernels_.groups_to_floats(stored, stored.zero_points, minimums);
    weights.minimums = minimums;
  }
  return weights;
}

}  // namespace needlefish::cpu
