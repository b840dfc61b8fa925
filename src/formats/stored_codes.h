// Decoding in two steps: all else at once, and the codes a few rows at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "formats/blocks.h"
#include "formats/storage.h"
#include "needlefish/formats.h"

namespace needlefish::formats {

// Works as `decode` does, and checks the codes too, but does not write them: out.codes is empty.
void decode_all_but_codes(const StoredLayout& layout, const WeightInfo& info,
                          const StoredView& stored, const QuantizedBuffers& out,
                          const ParallelFor& parallel_for);

// The codes of layers that are stored alike and have one K. Rows count on from layer to layer.
class StoredCodes {
 public:
  void add_layer(const StoredLayout& layout, const WeightInfo& info,
                 std::span<const std::byte> codes);
  // `layout` must outlive this object.
  void add_layer(const BlockCodes& layout, std::int64_t n, std::int64_t k,
                 std::span<const std::byte> blocks);

  // `codes` has a row for each of `rows`, which starts at `first_column`. Any rows may be asked
  // for, and neighbours are the quickest.
  void read(std::span<const std::int64_t> rows, std::int64_t first_column,
            std::span<std::uint8_t> codes) const;

 private:
  struct Layer {
    std::int64_t first_row;
    std::int64_t rows;
    std::int64_t columns;
    FieldStorage storage;
    std::span<const std::byte> bytes;
    const BlockCodes* blocks = nullptr;  // If there are any, `storage` is not used.
  };

  std::vector<Layer> layers_;
  std::int64_t rows_ = 0;
};

}  // namespace needlefish::formats
