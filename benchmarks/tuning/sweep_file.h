// The text that a sweep reads and writes. Each line is one of
//
//   # a comment
//   gpu CAPABILITY MULTIPROCESSORS SHARED_BYTES NAME
//   scheme SCHEME [OPTION...]
//   N K M all
//   N K M chosen
//   N K M small|wgmma|mma tokens width slices cluster blocks_per_sm stages staged_tokens
//         strip_warps swaps folds multicast shares_strip [parts microseconds expected error]
//
// A list of points leaves out the GPU and what is in the last brackets, and results have both.
#pragma once

#include <cstdint>
#include <istream>
#include <optional>
#include <string>
#include <vector>

#include "cuda/tuning/plan.h"
#include "needlefish/packed_weight.h"

namespace needlefish::tuning {

struct Gpu {
  cuda::Architecture architecture;
  int multiprocessors = 0;
  std::string name;
};

// A scheme and its options. x is bf16.
struct Format {
  static Format parse(const std::string& text);

  [[nodiscard]] PackedLayout layout_for(std::int64_t n, std::int64_t k) const;

  std::string text;
  Scheme scheme;
  FloatType scale_type = FloatType::kBFloat16;  // "float16"
  bool fast_accum = false;                      // "fast"
  bool is_given = false;                        // "given": quantising x is not timed.
  bool has_outliers = false;  // "outliers": one column is so large that no strip folds.
  bool is_held_out = false;   // "held-out": its times judge a fit, and play no part in it.
  int experts = 0;            // "experts=E": M counts their rows, which go to them at random.
};

struct Point {
  cuda::Plan plan;
  double microseconds = 0;
  double error = 0;  // The largest, as a share of a bound that leaves no room for folding.
};

// Plans for one call.
struct Contest {
  std::int64_t k = 0;
  cuda::Problem problem;
  std::vector<Point> points;
};

struct Section {
  Format format;
  std::vector<Contest> contests;
};

struct Sweep {
  Gpu gpu;
  std::vector<Section> sections;
};

// These throw std::invalid_argument, with the line. A list loses the tilings that do not fit.
Sweep read_list(std::istream& text, const Gpu& gpu);
Sweep read_results(std::istream& text);

// Whether their lines would name the same tiling and parts.
bool are_alike(cuda::Plan left, cuda::Plan right);

// Lines of results, each with its end.
std::string lines_of(const Gpu& gpu);
std::string line_of(const Format& format);
std::string line_of(const Contest& contest, const Point& point);

}  // namespace needlefish::tuning
