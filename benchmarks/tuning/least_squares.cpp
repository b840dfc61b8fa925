#include "benchmarks/tuning/least_squares.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>
#include <thread>

namespace needlefish::tuning {
namespace {

using Matrix = std::vector<Vector>;

constexpr double kDifference = 1e-4;
constexpr double kLongestStep = 0.5;  // Of any one parameter.
constexpr double kLeastGain = 1e-4;   // As a share of the sum.
constexpr int kTriesOfAStep = 10;

double dot(const Vector& left, const Vector& right) {
  return std::transform_reduce(left.begin(), left.end(), right.begin(), 0.0);
}

// A row for each parameter.
Matrix slopes_of(const std::function<Vector(const Vector&)>& residuals, const Vector& parameters,
                 const Vector& here) {
  Matrix slopes(parameters.size());
  const std::size_t threads = std::max(std::thread::hardware_concurrency(), 1U);
  std::vector<std::future<void>> workers(threads);
  for (std::size_t first = 0; first < threads; ++first) {
    workers[first] = std::async(std::launch::async, [&, first] {
      for (std::size_t i = first; i < parameters.size(); i += threads) {
        Vector moved = parameters;
        moved[i] += kDifference;
        slopes[i] = residuals(moved);
        for (std::size_t j = 0; j < here.size(); ++j) {
          slopes[i][j] = (slopes[i][j] - here[j]) / kDifference;
        }
      }
    });
  }
  for (std::future<void>& worker : workers) worker.get();
  return slopes;
}

// The matrix is positive definite, so elimination needs no pivots.
Vector solve(Matrix matrix, Vector right) {
  const std::size_t size = right.size();
  for (std::size_t i = 0; i < size; ++i) {
    for (std::size_t row = 0; row < size; ++row) {
      if (row == i) continue;
      const double factor = matrix[row][i] / matrix[i][i];
      for (std::size_t j = i; j < size; ++j) matrix[row][j] -= factor * matrix[i][j];
      right[row] -= factor * right[i];
    }
  }
  for (std::size_t i = 0; i < size; ++i) right[i] /= matrix[i][i];
  return right;
}

}  // namespace

Vector least_squares(const std::function<Vector(const Vector&)>& residuals, Vector parameters,
                     int most_steps) {
  const std::size_t size = parameters.size();
  Vector here = residuals(parameters);
  double damping = 0.01 * dot(here, here);
  for (int step = 0; step < most_steps && damping > 0; ++step) {
    const Matrix slopes = slopes_of(residuals, parameters, here);
    Matrix curvature(size, Vector(size));
    Vector descent(size);
    for (std::size_t i = 0; i < size; ++i) {
      descent[i] = -dot(slopes[i], here);
      for (std::size_t j = 0; j <= i; ++j) {
        curvature[i][j] = curvature[j][i] = dot(slopes[i], slopes[j]);
      }
    }
    const double before = dot(here, here);
    for (int tries = 0; tries < kTriesOfAStep; ++tries, damping *= 4) {
      Matrix damped = curvature;
      for (std::size_t i = 0; i < size; ++i) damped[i][i] += damping;
      Vector moved = solve(damped, descent);
      for (std::size_t i = 0; i < size; ++i) {
        moved[i] = parameters[i] + std::clamp(moved[i], -kLongestStep, kLongestStep);
      }
      if (Vector there = residuals(moved); dot(there, there) < before) {
        parameters = std::move(moved);
        here = std::move(there);
        damping /= 4;
        break;
      }
    }
    if (dot(here, here) > (1 - kLeastGain) * before) break;
  }
  return parameters;
}

}  // namespace needlefish::tuning
