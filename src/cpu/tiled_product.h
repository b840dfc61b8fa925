// What the products that use a TileKernel share: x in tiles, and their blocking.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <memory>

#include "core/integers.h"
#include "cpu/packed_layout.h"
#include "cpu/product.h"

namespace needlefish::cpu {

template <typename Input>
class TiledProduct : public Product {
 public:
  TiledProduct(const Gemm& call, const TileKernel& tile_kernel, const ExpansionKernels& expansion,
               std::int64_t run_count)
      : weight(call.weight),
        kernel(tile_kernel),
        sections(weight.layout),
        tables(read_column_tables("linear", weight)),
        runs(run_count),
        pass_rows(std::min(call.x.rows, TiledProduct::blocking().pass)),
        expand_(expansion_for(weight.layout.info.scheme, expansion)),
        inputs_(std::make_unique_for_overwrite<Input[]>(pass_rows * sections.positions)) {}

  [[nodiscard]] RowBlocking blocking() const final {
    // With a panel beside them, these fit a second-level cache of 512 KiB.
    constexpr std::int64_t kBandBytes = 384 * 1024;
    // With fewer, fetching the weights again for each band costs more than missing that cache.
    constexpr std::int64_t kLeastRows = 48;
    constexpr std::int64_t kMostRows = 240;
    const std::int64_t row_bytes = sections.positions * std::int64_t{sizeof(Input)};
    const std::int64_t tile = kernel.tile_rows;
    const std::int64_t band =
        std::clamp(kBandBytes / row_bytes, kLeastRows, kMostRows) / tile * tile;
    return {tile, tile, band, rows_in_pass(band, row_bytes)};
  }

  [[nodiscard]] std::int64_t panels_at_once(std::int64_t rows, std::int64_t left) const final {
    return rows == 1 && expand_ == nullptr && left >= kernel.row_panels ? kernel.row_panels : 1;
  }

 protected:
  // Aligned, because a vector that straddles two lines costs two loads.
  struct alignas(kCacheLine) Line : std::array<std::byte, kCacheLine> {};
  using Expanded = std::unique_ptr<Line[]>;

  // The tile that holds `row`, among rows that are prepared together.
  [[nodiscard]] Range tile_of(Range rows, std::int64_t row) const {
    return part_of(rows, kernel.tile_rows, (row - rows.first) / kernel.tile_rows);
  }

  // `ordered` has an element for each position.
  void store_inputs(const Input* ordered, Range tile, std::int64_t row) {
    const std::int64_t positions = sections.positions;
    Input* const first = &inputs_[tile.first * positions + (row - tile.first) * kWordPositions];
    for (std::int64_t position = 0; position < positions; position += kWordPositions) {
      std::memcpy(first + position * tile.count, ordered + position,
                  kWordPositions * sizeof(Input));
    }
  }

  // `expanded` comes to hold the codes of a 2:4 weight, and must outlive the result.
  [[nodiscard]] RunPanel run_panel(Range panels, Expanded& expanded) const {
    PanelBlock block =
        slots_of(weight, sections, tables, panels.first, 0, runs, sections.positions / runs);
    const std::int64_t stride = panels.first + 1 < sections.panels ? sections.panel_size : 0;
    const std::byte* const next_panel = block.codes + stride;
    if (expand_ != nullptr) {
      expanded = std::make_unique_for_overwrite<Line[]>(
          divide_up(sections.positions * sections.dense_position_size, kCacheLine));
      auto* const dense = reinterpret_cast<std::byte*>(expanded.get());
      expand_(block, dense);
      block.codes = dense;
    }
    return {.panel = block,
            .panels = {panels.count, stride},
            .next_panel = next_panel,
            .is_fp4 = weight.layout.info.scheme.weight == WeightElement::kFp4};
  }

  [[nodiscard]] TiledBand band_of(Range rows) const {
    return {reinterpret_cast<const std::byte*>(&inputs_[rows.first * sections.positions]),
            rows.count};
  }

  const PackedView& weight;
  const TileKernel& kernel;
  const Sections sections;
  const ColumnTables tables;
  const std::int64_t runs;
  const std::int64_t pass_rows;

 private:
  Expand expand_;
  std::unique_ptr<Input[]> inputs_;
};

}  // namespace needlefish::cpu
