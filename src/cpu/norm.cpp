#include "cpu/norm.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/float_bits.h"
#include "core/parallel.h"
#include "cpu/tokens.h"

namespace needlefish::cpu {
namespace {

constexpr std::size_t kPiece = 64;

// Separate partial sums let the loop vectorise, and lose less to rounding.
float sum_of_squares(std::span<const float> row) {
  std::array<float, kPiece> sums{};
  for (std::size_t first = 0; first < row.size(); first += kPiece) {
    const std::span piece = row.subspan(first, std::min(kPiece, row.size() - first));
    for (std::size_t i = 0; i < piece.size(); ++i) sums[i] += piece[i] * piece[i];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

}  // namespace

void normalize(std::span<float> row, const RmsNorm& norm, FloatType type) {
  const float mean = sum_of_squares(row) / static_cast<float>(row.size());
  const float factor = 1 / std::sqrt(mean + norm.epsilon);
  std::array<float, kPiece> buffer{};
  for (std::size_t first = 0; first < row.size(); first += kPiece) {
    const std::span piece = row.subspan(first, std::min(kPiece, row.size() - first));
    load_floats(norm.weight, type, static_cast<std::int64_t>(first), 1,
                std::span(buffer).first(piece.size()));
    for (std::size_t i = 0; i < piece.size(); ++i) piece[i] = piece[i] * factor * buffer[i];
    // A round trip through the buffer rounds the values.
    store_floats(buffer.data(), type, 0, piece);
    load_floats(buffer.data(), type, 0, 1, piece);
  }
}

Buffer<std::byte> normalized_copy(const MatrixView& x, const RmsNorm& norm,
                                  const Context& context) {
  Buffer<std::byte> copy(x.rows * x.columns * size_of(x.type), context.memory);
  const ParallelFor this_thread;
  run_parallel(x.rows * x.columns < kLeastParallelInputs ? this_thread : context.parallel_for,
               x.rows, [&](std::int64_t begin, std::int64_t end) {
                 const Buffer<float> values(x.columns, context.memory);
                 for (std::int64_t row = begin; row < end; ++row) {
                   load_row(x, row, values);
                   normalize(values, norm, x.type);
                   store_floats(copy.data(), x.type, row * x.columns, values);
                 }
               });
  return copy;
}

}  // namespace needlefish::cpu
