// What the products that use a TileKernel share: x in tiles, and their blocking.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <numeric>

#include "core/buffer.h"
#include "cpu/packed_layout.h"
#include "cpu/product.h"
#include "cpu/run_panels.h"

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
        run_size(sections.positions / runs),
        pass_rows(std::min(call.x.rows, TiledProduct::blocking().pass)),
        memory(working_memory),
        as_stored_(kernel.multiply_stored != nullptr && prefers_stored_form(call)),
        panels_(weight, sections, tables, runs, as_stored_, expansion),
        step_(std::gcd(run_size, kernel.most_step_positions)),
        inputs_(pass_rows * sections.positions + kernel.tile_rows * step_, memory),
        input_sums_(has_minimums() ? pass_rows * runs : 0, memory) {}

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
    const std::int64_t together = as_stored_ ? kernel.stored_row_panels : kernel.row_panels;
    return rows == 1 && panels_.scratch_bytes() == 0 && left >= together ? together : 1;
  }

  void multiply(Range rows, Range panels, float* sums, OutputRows y) const final {
    const Buffer<std::byte> scratch(panels_.scratch_bytes(), memory);
    for_each_block([&](Range block) {
      const std::int64_t offset = offset_of(block, rows.first);
      const TiledBand band{
          .inputs = reinterpret_cast<const std::byte*>(&inputs_[offset * run_size]),
          .rows = rows.count,
          .step_positions = step_,
          .input_sums = has_minimums() ? &input_sums_[offset] : nullptr,
          .outputs = block.first + block.count == runs ? y : OutputRows{}};
      multiply_block({panels_.read(panels, block, scratch.data()), band, rows, panels, block},
                     sums);
    });
  }

 protected:
  // The kernel's arguments for a block, and what they cover.
  struct Block {
    RunPanel weights;
    TiledBand band;
    Range rows;
    Range panels;
    Range runs;
  };

  // A product may add to the arguments first.
  virtual void multiply_block(Block block, float* sums) const {
    (as_stored_ ? kernel.multiply_stored : kernel.multiply)(block.weights, block.band, sums);
  }

  [[nodiscard]] bool has_minimums() const {
    return weight.layout.info.scheme.zero_points == ZeroPoints::kMinimum;
  }

  // Calls visit(run, entry) for each of a row's runs. An entry is as offset_of() counts them.
  void for_each_run(Range tile, std::int64_t row, auto visit) const {
    for_each_block([&](Range block) {
      const std::int64_t first = offset_of(block, tile.first) + row - tile.first;
      for (std::int64_t i = 0; i < block.count; ++i) visit(block.first + i, first + i * tile.count);
    });
  }

  // Over a run with scale s and minimum m, Σ (c s + m) x = s Σ c x + m Σ x. This is that last sum.
  void store_input_sum(std::int64_t entry, float sum) { input_sums_[entry] = sum; }

  // Gives `visit` the runs of each.
  void for_each_block(auto visit) const {
    const std::int64_t size = panels_.block_runs();
    for (std::int64_t first = 0; first < runs; first += size) {
      visit(Range{first, std::min(size, runs - first)});
    }
  }

  // Where a tile starts, in an array of [blocks][tiles] with an entry for each row and run.
  [[nodiscard]] std::int64_t offset_of(Range block, std::int64_t first_row) const {
    return block.first * pass_rows + first_row * block.count;
  }

  // The tile that holds `row`, among rows that are prepared together.
  [[nodiscard]] Range tile_of(Range rows, std::int64_t row) const {
    return part_of(rows, kernel.tile_rows, (row - rows.first) / kernel.tile_rows);
  }

  // `ordered` has an element for each position.
  void store_inputs(const Input* ordered, Range tile, std::int64_t row) {
    const auto copy_steps = [&](auto step) {
      for_each_block([&](Range block) {
        Input* const first =
            &inputs_[offset_of(block, tile.first) * run_size + (row - tile.first) * step];
        const Input* const source = ordered + block.first * run_size;
        const std::int64_t positions = block.count * run_size;
        for (std::int64_t position = 0; position < positions; position += step) {
          std::memcpy(first + position * tile.count, source + position, step * sizeof(Input));
        }
      });
    };
    if (step_ != kWordPositions) return copy_steps(step_);
    copy_steps(std::integral_constant<std::int64_t, kWordPositions>());  // It compiles to moves.
  }

  const PackedView& weight;
  const TileKernel& kernel;
  const Sections sections;
  const ColumnTables tables;
  const std::int64_t runs;
  const std::int64_t run_size;
  const std::int64_t pass_rows;
  std::pmr::memory_resource* const memory;

 private:
  bool as_stored_;
  RunPanels panels_;
  std::int64_t step_;
  Buffer<Input> inputs_;
  Buffer<float> input_sums_;
};

}  // namespace needlefish::cpu
