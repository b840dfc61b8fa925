#include "core/feedback_rounding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <vector>

#include "core/codes.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/integers.h"
#include "core/parallel.h"

namespace needlefish {
namespace {

// A trial is one row on one grid. The columns of a trial depend on each other, so the loops are
// vectorised across this many trials instead.
constexpr std::int64_t kLanes = 32;
using Lanes = std::array<float, kLanes>;

// Every target has vectors of this size.
constexpr std::size_t kVectorLanes = 4;
using Vector [[gnu::vector_size(kVectorLanes * sizeof(float))]] = float;

// Finds the nearest of the values that an element's codes stand for.
class NearestValue {
 public:
  explicit NearestValue(WeightElement element)
      : element_(element),
        sorted_(traits_of(element).values.begin(), traits_of(element).values.end()) {
    std::ranges::sort(sorted_);
    sorted_.erase(std::ranges::unique(sorted_).begin(), sorted_.end());
  }

  Lanes operator()(Lanes wanted) const {
    switch (traits_of(element_).kind) {
      case ElementKind::kInteger:
        return integers(wanted);
      case ElementKind::kE4m3:
        for (float& value : wanted) value = e4m3_to_float(float_to_e4m3(value));
        return wanted;
      case ElementKind::kTable:
        return from_table(wanted);
      case ElementKind::kFloat:
        break;
    }
    refuse("round_tiles: only quantised weights have codes, got floats");
  }

 private:
  [[nodiscard]] Lanes integers(Lanes wanted) const {
    const auto largest = static_cast<float>(largest_code(element_));
    for (float& value : wanted) {
      constexpr float kRounder = 0x1.8p23F;  // Floats near it are 1 apart.
      value = std::min(std::max(value + kRounder - kRounder, 0.0F), largest);
    }
    return wanted;
  }

  [[nodiscard]] Lanes from_table(const Lanes& wanted) const {
    Lanes nearest;
    nearest.fill(sorted_.front());
    for (std::size_t i = 1; i < sorted_.size(); ++i) {
      const float value = sorted_[i];
      const float boundary = std::midpoint(sorted_[i - 1], value);
      for (std::int64_t lane = 0; lane < kLanes; ++lane) {
        nearest[lane] = wanted[lane] > boundary ? value : nearest[lane];
      }
    }
    return nearest;
  }

  WeightElement element_;
  std::vector<float> sorted_;
};

// Runs trials a vector at a time, in working memory for one thread.
class Trials {
 public:
  Trials(WeightElement element, const Tiles& tiles)
      : tiles_(tiles), nearest_(element), errors_(tiles.columns), values_(tiles.columns) {}

  // The rows are those of one tile, counted from the first row of all.
  void round_rows(std::int64_t begin, std::int64_t end, std::span<float> values,
                  std::span<std::int64_t> choices) {
    float least_loss = 0;
    for (std::int64_t first = begin * tiles_.grids; first < end * tiles_.grids; first += kLanes) {
      const std::int64_t count = std::min(kLanes, end * tiles_.grids - first);
      load(first, count);
      const Lanes losses = run(begin / tiles_.rows);
      for (std::int64_t lane = 0; lane < count; ++lane) {
        const std::int64_t row = rows_[lane];
        const std::int64_t grid = first + lane - row * tiles_.grids;
        const bool is_best = grid == 0 || losses[lane] < least_loss;
        if (!is_best) continue;
        least_loss = losses[lane];
        choices[row] = grid;
        for (std::int64_t j = 0; j < tiles_.columns; ++j) {
          values[row * tiles_.columns + j] = values_[j][lane];
        }
      }
    }
  }

 private:
  // Spare lanes repeat the last trial.
  void load(std::int64_t first, std::int64_t count) {
    for (std::int64_t lane = 0; lane < kLanes; ++lane) {
      const std::int64_t trial = first + std::min(lane, count - 1);
      rows_[lane] = trial / tiles_.grids;
      steps_[lane] = tiles_.steps[trial];
      zero_points_[lane] = tiles_.zero_points[trial];
    }
  }

  template <typename Element>
  [[nodiscard]] Lanes column_of(std::span<const Element> matrix, std::int64_t column) const {
    Lanes lanes;
    if (rows_.front() == rows_.back()) {
      lanes.fill(matrix[rows_.front() * tiles_.columns + column]);
    } else {
      for (std::int64_t lane = 0; lane < kLanes; ++lane) {
        lanes[lane] = matrix[rows_[lane] * tiles_.columns + column];
      }
    }
    return lanes;
  }

  // Most of the time goes here. Left to itself, GCC would not keep the sums in vector registers.
  [[nodiscard]] Lanes with_feedback(const Lanes& targets, std::int64_t tile,
                                    std::int64_t column) const {
    const std::span shares =
        tiles_.feedback.subspan((tile * tiles_.columns + column) * tiles_.columns);
    std::array<Vector, kLanes / kVectorLanes> sums;
    std::memcpy(sums.data(), targets.data(), sizeof sums);
    for (std::int64_t k = column + 1; k < tiles_.columns; ++k) {
      for (std::size_t i = 0; i < sums.size(); ++i) {
        Vector errors;
        std::memcpy(&errors, &errors_[k][i * kVectorLanes], sizeof errors);
        sums[i] += shares[k] * errors;
      }
    }
    return std::bit_cast<Lanes>(sums);
  }

  // Fills values_, and returns each trial's loss.
  Lanes run(std::int64_t tile) {
    Lanes losses{};
    for (std::int64_t j = tiles_.columns - 1; j >= 0; --j) {
      const Lanes targets = column_of(tiles_.targets, j);
      const Lanes wanted = tiles_.feedback.empty() ? targets : with_feedback(targets, tile, j);
      Lanes values;
      for (std::int64_t lane = 0; lane < kLanes; ++lane) {
        values[lane] = wanted[lane] / steps_[lane] + zero_points_[lane];
      }
      values = nearest_(values);
      if (!tiles_.keep.empty()) {
        const Lanes keep = column_of(tiles_.keep, j);
        for (std::int64_t lane = 0; lane < kLanes; ++lane) {
          values[lane] = keep[lane] != 0 ? values[lane] : zero_points_[lane];
        }
      }
      const float pivot = tiles_.pivots[tile * tiles_.columns + j];
      Lanes errors;
      for (std::int64_t lane = 0; lane < kLanes; ++lane) {
        const float weight = (values[lane] - zero_points_[lane]) * steps_[lane];
        errors[lane] = targets[lane] - weight;
        losses[lane] += pivot * (wanted[lane] - weight) * (wanted[lane] - weight);
      }
      errors_[j] = errors;
      values_[j] = values;
    }
    return losses;
  }

  const Tiles& tiles_;
  NearestValue nearest_;
  std::array<std::int64_t, kLanes> rows_{};
  Lanes steps_{};
  Lanes zero_points_{};
  std::vector<Lanes> errors_;  // By column, as is the next.
  std::vector<Lanes> values_;
};

void check_sizes(const Tiles& tiles, std::span<const float> values,
                 std::span<const std::int64_t> choices) {
  require(tiles.columns > 0 && tiles.grids > 0, "round_tiles: a row needs columns and grids, got ",
          tiles.columns, " and ", tiles.grids);
  const auto check = [](std::string_view name, auto array, std::int64_t size) {
    require(std::ssize(array) == size, "round_tiles: ", name, " must have ", size,
            " elements, got ", array.size());
  };
  const std::int64_t rows = tiles.count * tiles.rows;
  check("targets", tiles.targets, rows * tiles.columns);
  if (!tiles.keep.empty()) check("keep", tiles.keep, rows * tiles.columns);
  check("pivots", tiles.pivots, tiles.count * tiles.columns);
  if (!tiles.feedback.empty()) {
    check("feedback", tiles.feedback, tiles.count * tiles.columns * tiles.columns);
  }
  check("steps", tiles.steps, rows * tiles.grids);
  check("zero_points", tiles.zero_points, rows * tiles.grids);
  check("values", values, rows * tiles.columns);
  check("choices", choices, rows);
}

}  // namespace

void round_tiles(WeightElement element, const Tiles& tiles, std::span<float> values,
                 std::span<std::int64_t> choices, const ParallelFor& parallel_for) {
  check_sizes(tiles, values, choices);
  run_parallel(parallel_for, tiles.count * tiles.rows, [&](std::int64_t begin, std::int64_t end) {
    Trials trials(element, tiles);
    while (begin < end) {
      const std::int64_t stop = std::min(end, divide_up(begin + 1, tiles.rows) * tiles.rows);
      trials.round_rows(begin, stop, values, choices);
      begin = stop;
    }
  });
}

}  // namespace needlefish
