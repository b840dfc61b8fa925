// A layout is written as in "cpu:v1:w4a16-g128:bfloat16:none:n1024:k4096:g32:32x128:direct":
// family, version, scheme, type of the scales, use of channel scales, N, K, G, slots and their
// size, and the order of columns.
#include <algorithm>
#include <array>
#include <optional>

#include "api/checks.h"
#include "core/errors.h"
#include "core/integers.h"
#include "needlefish/packed_weight.h"

namespace needlefish {
namespace {

enum class ColumnOrder : std::uint8_t { kDirect, kSpaced, kIndexed };

std::string_view to_string(ColumnOrder order) {
  if (order == ColumnOrder::kDirect) return "direct";
  return order == ColumnOrder::kSpaced ? "spaced" : "indexed";
}

std::string_view to_string(ChannelScales use) {
  if (use == ChannelScales::kNone) return "none";
  return use == ChannelScales::kMultiply ? "multiply" : "divide";
}

ColumnOrder column_order(const PackedLayout& layout) {
  if (!layout.gathers) return ColumnOrder::kDirect;
  return layout.info.has_group_index ? ColumnOrder::kIndexed : ColumnOrder::kSpaced;
}

// The reader allocates nothing, because PyTorch's operator reads a layout on every call.
class FieldReader {
 public:
  explicit FieldReader(std::string_view text) : text_(text) {}

  std::string_view field(char separator = ':') {
    expect(next_ <= text_.size());
    const std::size_t end = std::min(text_.find(separator, next_), text_.size());
    const std::string_view found = text_.substr(next_, end - next_);
    next_ = end + 1;
    return found;
  }

  std::int32_t number(std::string_view prefix, char separator = ':') {
    const std::string_view found = field(separator);
    expect(found.starts_with(prefix));
    const std::int32_t value =
        parse_positive<std::int32_t>(found.substr(prefix.size())).value_or(0);
    expect(value != 0);
    return value;
  }

  template <typename Enum, std::size_t kCount>
  Enum one_of(const std::array<Enum, kCount>& values) {
    const std::string_view found = field();
    const auto match =
        std::ranges::find(values, found, [](Enum value) { return to_string(value); });
    expect(match != values.end());
    return *match;
  }

  void expect_end() const { expect(next_ > text_.size()); }

 private:
  void expect(bool holds) const {
    require(holds, "layout: must be text that pack wrote, got ", Quoted{text_});
  }

  std::string_view text_;
  std::size_t next_ = 0;
};

}  // namespace

std::string to_string(const PackedLayout& layout) {
  const WeightInfo& info = layout.info;
  return concatenate(layout.family, ":v", layout.version, ":", info.scheme, ":", info.scale_type,
                     ":", to_string(info.channel_scales), ":n", info.n, ":k", info.k, ":g",
                     info.groups, ":", layout.slots, "x", layout.slot_size, ":",
                     to_string(column_order(layout)));
}

PackedLayout PackedLayout::parse(std::string_view text) {
  FieldReader reader(text);
  PackedLayout layout;
  layout.family = reader.one_of(kDeviceFamilies);
  layout.version = reader.number("v");
  layout.info.scheme = Scheme::parse(reader.field());
  layout.info.scale_type =
      reader.one_of(std::array{ScaleType::kFloat32, ScaleType::kFloat16, ScaleType::kBFloat16,
                               ScaleType::kFloat8E4M3, ScaleType::kFloat8E8M0});
  layout.info.channel_scales = reader.one_of(
      std::array{ChannelScales::kNone, ChannelScales::kMultiply, ChannelScales::kDivide});
  layout.info.n = reader.number("n");
  layout.info.k = reader.number("k");
  layout.info.groups = reader.number("g");
  layout.slots = reader.number("", 'x');
  layout.slot_size = reader.number("");
  const ColumnOrder order =
      reader.one_of(std::array{ColumnOrder::kDirect, ColumnOrder::kSpaced, ColumnOrder::kIndexed});
  reader.expect_end();
  layout.gathers = order != ColumnOrder::kDirect;
  layout.info.has_group_index = order == ColumnOrder::kIndexed;
  check_layout("layout", layout);
  return layout;
}

}  // namespace needlefish
