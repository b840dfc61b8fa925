// What the products that use a TileKernel share: x in tiles, and their blocking.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <numeric>

#include "core/buffer.h"
#include "cpu/packed_layout.h"
#include "cpu/product.h"

namespace needlefish::cpu {

template <typename Input>
class TiledProduct : public Product {
 public:
  TiledProduct(const Gemm& call, const TileKernel& tile_kernel, const ExpansionKernels& expansion,
               std::int64_t run_count, std::pmr::memory_resource* working_memory)
      : weight(call.weight),
        kernel(tile_kernel),
        sections(weight.layout),
        tables(read_column_tables("linear", weight)),
        runs(run_count),
        pass_rows(std::min(call.x.rows, TiledProduct::blocking().pass)),
        memory(working_memory),
        step_(std::gcd(sections.positions / runs, kernel.most_step_positions)),
        expand_(expansion_for(weight.layout.info.scheme, expansion)),
        inputs_(pass_rows * sections.positions + kernel.tile_rows * step_, memory) {}

  [[nodiscard]] RowBlocking blocking() const final {
    // With fewer, fetching the weights again for each band costs more than missing the cache.
    constexpr std::int64_t kLeastRows = 48;
    const std::int64_t row_bytes = sections.positions * std::int64_t{sizeof(Input)};
    const std::int64_t tile = kernel.tile_rows;
    const std::int64_t band = std::clamp(kernel.band_bytes / row_bytes,
                                         std::max(kLeastRows, 2 * tile), kernel.most_band_rows) /
                              tile * tile;
    return {tile, tile, band, rows_in_pass(band, row_bytes)};
  }

  [[nodiscard]] std::int64_t panels_at_once(std::int64_t rows, std::int64_t left) const final {
    return rows == 1 && expand_ == nullptr && left >= kernel.row_panels ? kernel.row_panels : 1;
  }

 protected:
  using Expanded = Buffer<std::byte>;

  // The tile that holds `row`, among rows that are prepared together.
  [[nodiscard]] Range tile_of(Range rows, std::int64_t row) const {
    return part_of(rows, kernel.tile_rows, (row - rows.first) / kernel.tile_rows);
  }

  // `ordered` has an element for each position.
  void store_inputs(const Input* ordered, Range tile, std::int64_t row) {
    const std::int64_t positions = sections.positions;
    Input* const first = &inputs_[tile.first * positions + (row - tile.first) * step_];
    const auto copy_steps = [&](auto step) {
      for (std::int64_t position = 0; position < positions; position += step) {
        std::memcpy(first + position * tile.count, ordered + position, step * sizeof(Input));
      }
    };
    if (step_ != kWordPositions) return copy_steps(step_);
    copy_steps(std::integral_constant<std::int64_t, kWordPositions>());  // It compiles to moves.
  }

  // `expanded` comes to hold the codes of a 2:4 weight, and must outlive the result.
  [[nodiscard]] RunPanel run_panel(Range panels, Expanded& expanded) const {
    PanelBlock block =
        slots_of(weight, sections, tables, panels.first, 0, runs, sections.positions / runs);
    const std::int64_t stride = panels.first + 1 < sections.panels ? sections.panel_size : 0;
    const std::byte* const next_panel = block.codes + stride;
    if (expand_ != nullptr) {
      expanded = {sections.positions * sections.dense_position_size, memory};
      expand_(block, expanded.data());
      block.codes = expanded.data();
    }
    return {.panel = block,
            .panels = {panels.count, stride},
            .next_panel = next_panel,
            .is_fp4 = weight.layout.info.scheme.weight == WeightElement::kFp4};
  }

  [[nodiscard]] TiledBand band_of(Range rows) const {
    return {reinterpret_cast<const std::byte*>(&inputs_[rows.first * sections.positions]),
            rows.count, step_};
  }

  const PackedView& weight;
  const TileKernel& kernel;
  const Sections sections;
  const ColumnTables tables;
  const std::int64_t runs;
  const std::int64_t pass_rows;
  std::pmr::memory_resource* const memory;

 private:
  std::int64_t step_;
  Expand expand_;
  Buffer<Input> inputs_;
};

}  // namespace needlefish::cpu
