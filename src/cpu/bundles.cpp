#include "cpu/bundles.h"

#include <algorithm>
#include <array>

#include "core/sparsity.h"
#include "cpu/packed_layout.h"

namespace needlefish::cpu {
namespace {

struct Bundle {
  std::array<std::uint8_t, kBundlePositions / 2> kept{};
  std::array<std::uint8_t, kBundlePositions / layout::kQuadInputs> metadata{};
};

// Some of a field's bits, and where they lie in a panel.
struct Place {
  std::int64_t offset;
  int shift;  // Within that byte.
  int bits;
  int field_shift = 0;
};

// Calls visit(field, place) for each of a channel's fields in a bundle. A narrow code that goes on
// in the next row of words has two places.
template <typename Visit>
void for_each_field(const Scheme& scheme, int bits, std::int64_t channel, std::int64_t position,
                    Bundle& bundle, Visit visit) {
  const bool in_words = bits < 8 || multiplies_integers(scheme);
  const std::int64_t lane = channel % kPanelChannels;
  const std::int64_t together = is_narrow(bits) ? kCycleBundles : 1;
  const std::int64_t index = position / kBundlePositions % together;
  const std::int64_t kept_bytes = std::ssize(bundle.kept) * bits / 8 * kPanelChannels;
  const std::int64_t first =
      (position / kBundlePositions - index) * (kept_bytes + kBundleMetadataBytes);
  // Channels take turns, with `unit` bytes each.
  const auto visit_all = [&](std::span<std::uint8_t> fields, std::int64_t offset, int width,
                             int unit) {
    for (int i = 0; i < std::ssize(fields); ++i) {
      const int byte = i * width / 8;
      visit(fields[i], Place{offset + (byte / unit * kPanelChannels + lane) * unit + byte % unit,
                             i * width % 8, width});
    }
  };
  if (is_narrow(bits)) {
    for (int i = 0; i < std::ssize(bundle.kept); ++i) {
      const auto bit =
          static_cast<int>((index * std::ssize(bundle.kept) + i) / kQuadPositions * bits);
      const std::int64_t offset =
          first + bit / 8 * kWordRowBytes + lane * kWordBytes + i % kQuadPositions;
      const int room = 8 - bit % 8;
      visit(bundle.kept[i], Place{offset, bit % 8, std::min(room, bits)});
      if (room < bits) visit(bundle.kept[i], Place{offset + kWordRowBytes, 0, bits - room, room});
    }
  } else {
    visit_all(bundle.kept, first, bits, in_words ? kWordBytes : 1);
  }
  visit_all(bundle.metadata, first + together * kept_bytes + index * kBundleMetadataBytes, 4,
            in_words ? 2 : 1);
}

}  // namespace

void write_bundles(const QuantizedView& weight, const ColumnPlan& plan, int code_bits,
                   std::int64_t channel, std::span<std::uint8_t> ordered, std::byte* panel) {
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
    for_each_field(info.scheme, code_bits, channel, first, bundle,
                   [&](std::uint8_t field, Place place) {
                     panel[place.offset] |= std::byte{field} >> place.field_shift << place.shift;
                   });
  }
}

void read_bundles(const std::byte* panel, const WeightInfo& info, int code_bits,
                  std::span<const std::uint8_t> zero_points,
                  std::span<const std::int32_t> slot_group, std::int64_t channel,
                  std::span<std::uint8_t> ordered) {
  const std::int64_t slot_size = std::ssize(ordered) / std::ssize(slot_group);
  for (std::int64_t first = 0; first < std::ssize(ordered); first += kBundlePositions) {
    Bundle bundle;
    for_each_field(info.scheme, code_bits, channel, first, bundle,
                   [&](std::uint8_t& field, Place place) {
                     const int bits = std::to_integer<int>(panel[place.offset] >> place.shift);
                     field |= (bits & ((1 << place.bits) - 1)) << place.field_shift;
                   });
    expand_quads(zero_code_of(info, zero_points, channel, slot_group[first / slot_size]),
                 bundle.kept.data(), bundle.metadata.data(),
                 ordered.subspan(first, kBundlePositions));
  }
}

}  // namespace needlefish::cpu
