// What each format holds, and how it lays out each array. Decoding and encoding both follow this.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "formats/marlin.h"
#include "formats/words.h"
#include "needlefish/formats.h"

namespace needlefish::formats {

// Codes or zero points.
struct FieldStorage {
  std::optional<WordLayout> words;  // Without this or `tiles` they are in bytes, row-major.
  std::optional<TileLayout> tiles;
  int offset = 0;            // Each field is stored less this,
  std::uint8_t mask = 0xFF;  // modulo mask + 1.
};

struct Storage {
  Stored<StoredShape> shapes;
  FieldStorage codes;
  FieldStorage zero_points;
  std::int64_t rows_per_scale = 1;              // Rows that share their scales and zero points.
  bool transposed_scales = false;               // [G, N],
  ScaleOrder scale_order = ScaleOrder::kPlain;  // with the channels in this order.
  float scale_factor = 1;  // A power of two. Scales, if float32, are stored divided by it.
  std::int64_t rows_per_channel_scale = 1;
  ScaleOrder channel_scale_order = ScaleOrder::kPlain;
};

Storage plan_storage(std::string_view operation, const StoredLayout& layout,
                     const WeightInfo& info);

}  // namespace needlefish::formats
