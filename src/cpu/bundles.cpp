#include "cpu/bundles.h"

#include <array>

#include "core/sparsity.h"
#include "cpu/packed_layout.h"

namespace needlefish::cpu {
namespace {

struct Bundle {
  std::array<std::uint8_t, kBundlePositions / 2> kept{};
  std::array<std::uint8_t, kBundlePositions / layout::kQuadInputs> metadata{};
};

// Calls visit(field, offset in the panel, shift, mask) for each of a channel's fields in a bundle.
template <typename Visit>
void for_each_field(const Scheme& scheme, std::int64_t channel, std::int64_t position,
                    Bundle& bundle, Visit visit) {
  const int bits = takes_nibbles(scheme.weight) ? 4 : 8;
  const bool in_words = bits == 4 || multiplies_integers(scheme);
  const std::int64_t kept_bytes = std::ssize(bundle.kept) * bits / 8 * kPanelChannels;
  const std::int64_t first = position / kBundlePositions * (kept_bytes + kBundleMetadataBytes);
  // Channels take turns, with `unit` bytes each.
  const auto visit_all = [&](std::span<std::uint8_t> fields, std::int64_t offset, int width,
                             int unit) {
    for (int i = 0; i < std::ssize(fields); ++i) {
      const int byte = i * width / 8;
      visit(fields[i],
            offset + (byte / unit * kPanelChannels + channel % kPanelChannels) * unit + byte % unit,
            i * width % 8, (1 << width) - 1);
    }
  };
  visit_all(bundle.kept, first, bits, in_words ? kWordBytes : 1);
  visit_all(bundle.metadata, first + kept_bytes, 4, in_words ? 2 : 1);
}

}  // namespace

void write_bundles(const QuantizedView& weight, const ColumnPlan& plan, std::int64_t channel,
                   std::span<std::uint8_t> ordered, std::byte* panel) {
  const WeightInfo& info = weight.info;
  for (std::int64_t first = 0; first < std::ssize(ordered); first += kBundlePositions) {
    const std::uint8_t zero =
        zero_code_of(info, weight.zero_points, channel, plan.slot_group[first / plan.slot_size]);
    for (std::int64_t position = first; position < first + kBundlePositions; ++position) {
      const bool is_padding = plan.source_column.empty()
                                  ? position >= info.k
                                  : plan.source_column[position] == kNoColumn;
      if (is_padding) ordered[position] = zero;
    }
    Bundle bundle;
    compress_quads(info.scheme.weight, zero, ordered.subspan(first, kBundlePositions),
                   bundle.kept.data(), bundle.metadata.data());
    for_each_field(info.scheme, channel, first, bundle,
                   [&](std::uint8_t field, std::int64_t offset, int shift, int /*mask*/) {
                     panel[offset] |= std::byte{field} << shift;
                   });
  }
}

void read_bundles(const std::byte* panel, const WeightInfo& info,
                  std::span<const std::uint8_t> zero_points,
                  std::span<const std::int32_t> slot_group, std::int64_t channel,
                  std::span<std::uint8_t> ordered) {
  const std::int64_t slot_size = std::ssize(ordered) / std::ssize(slot_group);
  for (std::int64_t first = 0; first < std::ssize(ordered); first += kBundlePositions) {
    Bundle bundle;
    for_each_field(info.scheme, channel, first, bundle,
                   [&](std::uint8_t& field, std::int64_t offset, int shift, int mask) {
                     field = std::to_integer<int>(panel[offset] >> shift) & mask;
                   });
    expand_quads(zero_code_of(info, zero_points, channel, slot_group[first / slot_size]),
                 bundle.kept.data(), bundle.metadata.data(),
                 ordered.subspan(first, kBundlePositions));
  }
}

}  // namespace needlefish::cpu
