#include "needlefish/prune.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/checks.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/parallel.h"
#include "core/sparsity.h"

namespace needlefish {
namespace {

using layout::kQuadInputs;

// Calls prune_row(row, its values as floats), on any of the threads.
template <typename PruneRow>
void prune_rows(const MatrixView& weight, std::span<std::byte> out, const ParallelFor& parallel_for,
                const PruneRow& prune_row) {
  check_dimension("prune", "N", weight.rows);
  check_dimension("prune", "K", weight.columns);
  require(weight.data != nullptr, "prune: the weight must have data, got a null pointer");
  require(weight.columns % kQuadInputs == 0, "prune: K must be a multiple of 4, got ",
          weight.columns);
  const std::int64_t bytes = weight.rows * weight.columns * size_of(weight.type);
  require(std::ssize(out) == bytes, "prune: the output must take ", bytes, " bytes, got ",
          out.size());
  run_parallel(parallel_for, weight.rows, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> values(weight.columns);
    for (std::int64_t row = begin; row < end; ++row) {
      load_row(weight, row, values);
      check_finite("prune", "the weight", row, values);
      prune_row(row, std::span(values));
      store_floats(out.data(), weight.type, row * weight.columns, values);
    }
  });
}

}  // namespace

void prune_by_score(const MatrixView& weight, const MatrixView& scores, std::span<std::byte> out,
                    const ParallelFor& parallel_for) {
  require(scores.data != nullptr && scores.rows == weight.rows && scores.columns == weight.columns,
          "prune: the scores must be [N, K] = [", weight.rows, ", ", weight.columns, "], got [",
          scores.rows, ", ", scores.columns, "]");
  prune_rows(weight, out, parallel_for, [&](std::int64_t row, std::span<float> values) {
    std::vector<float> keys(values.size());
    load_row(scores, row, keys);
    const auto nan = std::ranges::find_if(keys, [](float key) { return std::isnan(key); });
    require(nan == keys.end(), "prune: a score must not be NaN, got one at row ", row, ", column ",
            nan - keys.begin());
    for (std::size_t i = 0; i < keys.size(); i += kQuadInputs) {
      keep_only(layout::pattern_of_largest(keys[i], keys[i + 1], keys[i + 2], keys[i + 3]),
                &values[i]);
    }
  });
}

void prune_by_mask(const MatrixView& weight, std::span<const bool> mask, std::span<std::byte> out,
                   const ParallelFor& parallel_for) {
  require(std::ssize(mask) == weight.rows * weight.columns, "prune: the mask must be [N, K] = [",
          weight.rows, ", ", weight.columns, "], got ", mask.size(), " elements");
  prune_rows(weight, out, parallel_for, [&](std::int64_t row, std::span<float> values) {
    const std::span keeps = mask.subspan(row * values.size(), values.size());
    for (std::size_t i = 0; i < values.size(); i += kQuadInputs) {
      const auto count = std::ranges::count(keeps.subspan(i, kQuadInputs), true);
      require(count <= 2, "prune: the mask may keep two weights in four, got ", count, " at row ",
              row, ", column ", i, " and the next three");
    }
    std::ranges::transform(values, keeps, values.begin(),
                           [](float value, bool is_kept) { return is_kept ? value : 0; });
  });
}

}  // namespace needlefish
