#include "formats/stored_codes.h"

#include <algorithm>
#include <iterator>

#include "core/errors.h"

namespace needlefish::formats {
namespace {

// A row is `row_bytes` of FP4 codes in pairs.
void read_pairs(const std::byte* bytes, std::int64_t row_bytes, const RowWindow& window) {
  const std::int64_t skipped = window.first_column % 2;
  const std::int64_t pairs = (window.columns - skipped) / 2;
  for (const auto& [row, fields] : window.rows) {
    const auto* source =
        reinterpret_cast<const std::uint8_t*>(bytes) + row * row_bytes + window.first_column / 2;
    if (skipped != 0) fields[0] = *source++ >> 4;
    split_nibbles(source, pairs, fields + skipped);
    if (skipped + 2 * pairs < window.columns) fields[window.columns - 1] = source[pairs] & 0xF;
  }
}

void read_bytes(const FieldStorage& storage, const std::byte* bytes, std::int64_t row_bytes,
                const RowWindow& window) {
  for (const auto& [row, fields] : window.rows) {
    const auto* const source =
        reinterpret_cast<const std::uint8_t*>(bytes) + row * row_bytes + window.first_column;
    std::transform(source, source + window.columns, fields,
                   [offset = storage.offset](std::uint8_t field) { return field + offset; });
  }
}

}  // namespace

void StoredCodes::add_layer(const StoredLayout& layout, const WeightInfo& info,
                            std::span<const std::byte> codes) {
  const Storage storage = plan_storage("decode", layout, info);
  require(!storage.codes.tiles, "decode: codes in tiles must be decoded whole");
  require(std::ssize(codes) == storage.shapes.codes.bytes(), "decode: the stored codes must take ",
          storage.shapes.codes.bytes(), " bytes, got ", codes.size());
  layers_.push_back({rows_, info.n, info.k, storage.codes, codes});
  rows_ += info.n;
}

void StoredCodes::add_layer(const BlockCodes& layout, std::int64_t n, std::int64_t k,
                            std::span<const std::byte> blocks) {
  check_blocks(layout, n, k, blocks);
  layers_.push_back({rows_, n, k, {}, blocks, &layout});
  rows_ += n;
}

void StoredCodes::read(std::span<const std::int64_t> rows, std::int64_t first_column,
                       std::span<std::uint8_t> codes) const {
  if (rows.empty()) return;
  const std::int64_t columns = std::ssize(codes) / std::ssize(rows);
  const auto [lowest, highest] = std::ranges::minmax(rows);
  require(lowest >= 0 && highest < rows_, "decode: rows must be from 0 to ", rows_ - 1);
  std::vector<RowTarget> targets;
  for (const Layer& layer : layers_) {
    require(first_column >= 0 && columns > 0 && first_column <= layer.columns - columns,
            "decode: columns must be from 0 to ", layer.columns - 1);
    targets.clear();
    for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
      const std::int64_t row = rows[i] - layer.first_row;
      if (row >= 0 && row < layer.rows) targets.push_back({row, &codes[i * columns]});
    }
    const RowWindow window{targets, first_column, columns};
    const std::int64_t row_bytes = std::ssize(layer.bytes) / layer.rows;
    if (layer.blocks != nullptr) {
      read_block_rows(*layer.blocks, layer.columns, layer.bytes, window);
    } else if (const auto& words = layer.storage.words) {
      unpack_rows(*words, layer.bytes, window);
    } else if (row_bytes < layer.columns) {
      read_pairs(layer.bytes.data(), row_bytes, window);
    } else {
      read_bytes(layer.storage, layer.bytes.data(), row_bytes, window);
    }
  }
}

}  // namespace needlefish::formats
