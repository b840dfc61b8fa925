// A block of experts sorts the tokens' choices by expert, runs both layers on those rows, and sums
// the rows of each token.
#include <algorithm>
#include <cstddef>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "core/errors.h"
#include "core/float_bits.h"
#include "core/parallel.h"
#include "cpu/backend.h"
#include "cpu/tokens.h"

namespace needlefish::cpu {
namespace {

constexpr std::int32_t kElsewhere = -1;

// A row is one token at one expert.
struct Routes {
  explicit Routes(const ExpertBlockCall& call)
      : offsets(call.gate_up.experts.size()),
        row_of_choice(call.x.rows * call.weights.columns, kElsewhere) {
    const std::span indices(call.indices, row_of_choice.size());
    const std::int64_t experts = std::ssize(offsets);
    const auto is_here = [=](std::int64_t index) { return index >= 0 && index < experts; };
    for (const std::int64_t index : indices) {
      require(index >= -1 && index <= experts, "Experts: an index must be from 0 to ", experts - 1,
              ", or -1 or ", experts, " for none, got ", index);
      if (is_here(index)) ++offsets[index];
    }
    std::exclusive_scan(offsets.begin(), offsets.end(), offsets.begin(), 0);
    for (std::size_t choice = 0; choice < indices.size(); ++choice) {
      if (is_here(indices[choice])) row_of_choice[choice] = offsets[indices[choice]]++;
    }
  }

  std::vector<std::int32_t> offsets;        // As in GroupedCall.
  std::vector<std::int32_t> row_of_choice;  // [T][choices]
};

// A contiguous matrix that starts out uninitialised.
struct Rows {
  Rows(FloatType type, std::int64_t rows, std::int64_t columns)
      : bytes(std::make_unique_for_overwrite<std::byte[]>(rows * columns * size_of(type))),
        view{bytes.get(), type, rows, columns, columns} {}

  std::unique_ptr<std::byte[]> bytes;
  MatrixView view;
};

class Block {
 public:
  Block(const ExpertBlockCall& call, const Context& context)
      : call_(call), context_(context), routes_(call), choices_(call.weights.columns) {}

  void run() const {
    const Rows hidden = multiply(gather(), call_.gate_up);
    add_up(multiply(hidden, call_.down));
  }

 private:
  [[nodiscard]] Rows gather() const {
    const MatrixView& x = call_.x;
    Rows rows(x.type, routes_.offsets.back(), x.columns);
    for_tokens([&](std::int64_t begin, std::int64_t end) {
      std::vector<float> values(x.columns);
      for (std::int64_t token = begin; token < end; ++token) {
        load_row(x, token, values);
        for (const std::int32_t row : rows_of(token)) {
          if (row != kElsewhere) store_floats(rows.bytes.get(), x.type, row * x.columns, values);
        }
      }
    });
    return rows;
  }

  [[nodiscard]] Rows multiply(const Rows& x, const ExpertLayer& layer) const {
    Rows y(x.view.type, x.view.rows, output_columns(layer.experts.layout, layer.options));
    cpu::grouped_linear(
        {x.view, layer.experts, routes_.offsets.data(), y.bytes.get(), layer.options}, context_);
    return y;
  }

  void add_up(const Rows& outputs) const {
    const MatrixView& rows = outputs.view;
    const MatrixView& given = call_.weights;
    for_tokens([&](std::int64_t begin, std::int64_t end) {
      std::vector<float> weights(choices_);
      std::vector<float> values(rows.columns);
      std::vector<float> sums;
      for (std::int64_t token = begin; token < end; ++token) {
        load_row(given, token, weights);
        sums.assign(rows.columns, 0);
        for (std::int64_t choice = 0; choice < choices_; ++choice) {
          const std::int32_t row = rows_of(token)[choice];
          if (row == kElsewhere) continue;
          load_floats(rows.data, rows.type, row * rows.columns, 1, values);
          const float weight = weights[choice];
          for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += weight * values[i];
        }
        store_floats(call_.y, rows.type, token * rows.columns, sums);
      }
    });
  }

  [[nodiscard]] std::span<const std::int32_t> rows_of(std::int64_t token) const {
    return std::span(routes_.row_of_choice).subspan(token * choices_, choices_);
  }

  void for_tokens(const RangeTask& task) const {
    const bool is_small = call_.x.rows * choices_ * call_.x.columns < kLeastParallelInputs;
    run_parallel(is_small ? ParallelFor() : context_.parallel_for, call_.x.rows, task);
  }

  const ExpertBlockCall& call_;
  const Context& context_;
  Routes routes_;
  std::int64_t choices_;
};

}  // namespace

void expert_block(const ExpertBlockCall& call, const Context& context) {
  Block(call, context).run();
}

}  // namespace needlefish::cpu
