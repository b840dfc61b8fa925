#include "benchmarks/tuning/sweep_file.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <sstream>
#include <tuple>

#include "benchmarks/tuning/candidates.h"
#include "core/errors.h"
#include "cuda/launch/product.h"
#include "cuda/tuning/chooser.h"
#include "cuda/tuning/cost_model.h"
#include "cuda/tuning/tilings.h"
#include "needlefish/quantize.h"

namespace needlefish::tuning {
namespace {

constexpr std::array kLoopNames{"small", "wgmma", "mma"};
constexpr const char* kColumns =
    "# N K M loop tokens width slices cluster blocks_per_sm stages staged_tokens strip_warps swaps "
    "folds multicast shares_strip parts microseconds expected error\n";

auto numbers_of(layout::Tiling& tiling) {
  auto& [loop, tokens, width, slices, cluster, blocks_per_sm, stages, staged_tokens, strip_warps,
         swaps, folds, multicast, shares_strip] = tiling;
  return std::tie(tokens, width, slices, cluster, blocks_per_sm, stages, staged_tokens, strip_warps,
                  swaps, folds, multicast, shares_strip);
}

std::string rest_of(std::istream& words) {
  std::string rest;
  std::getline(words >> std::ws, rest);
  return rest;
}

Gpu read_gpu(std::istream& words) {
  Gpu gpu;
  words >> gpu.architecture.capability >> gpu.multiprocessors >>
      gpu.architecture.shared_bytes_per_sm;
  require(words && gpu.multiprocessors > 0, "a GPU needs three positive numbers");
  gpu.name = rest_of(words);
  return gpu;
}

layout::Tiling read_tiling(const std::string& loop, std::istream& words) {
  const auto* const name = std::ranges::find(kLoopNames, loop);
  require(name != kLoopNames.end(), "M must be followed by all, chosen, small, wgmma or mma");
  layout::Tiling tiling{.loop = static_cast<layout::MainLoop>(name - kLoopNames.begin())};
  std::apply([&](auto&... numbers) { (words >> ... >> numbers); }, numbers_of(tiling));
  const int least =
      std::min({tiling.tokens, tiling.width, tiling.slices, tiling.cluster, tiling.blocks_per_sm,
                tiling.stages, tiling.strip_warps, tiling.multicast});
  require(words && least > 0, "a tiling needs 12 numbers, and its counts must be positive");
  return tiling;
}

cuda::Problem problem_of(const Format& format, std::int64_t m, std::int64_t n, std::int64_t k,
                         const Gpu& gpu) {
  const Gemm outline{.x = {nullptr, FloatType::kBFloat16, m, k, k},
                     .weight = {.layout = format.layout_for(n, k)},
                     .options = {.fast_accum = format.fast_accum}};
  cuda::Problem problem =
      cuda::problem_of(cuda::product_of(outline), gpu.multiprocessors, gpu.architecture);
  problem.operands.is_grouped = format.experts > 0;
  problem.experts = format.experts;
  return problem;
}

// Reads "N K M". Neighbouring lines of one call share a contest.
Contest& read_contest(std::istream& words, Sweep& sweep) {
  require(sweep.gpu.multiprocessors > 0, "a gpu line must come before any point");
  require(!sweep.sections.empty(), "a scheme line must come before any point");
  std::int64_t n = 0, k = 0, m = 0;
  words >> n >> k >> m;
  require(words && std::min({n, k, m}) > 0, "a point must start with a positive N, K and M");
  auto& [format, contests] = sweep.sections.back();
  if (contests.empty() || contests.back().k != k || contests.back().problem.n != n ||
      contests.back().problem.m != m) {
    contests.push_back({k, problem_of(format, m, n, k, sweep.gpu)});
  }
  return contests.back();
}

void read_wanted_points(std::istream& words, Contest& contest) {
  const cuda::Problem& problem = contest.problem;
  std::string kind;
  words >> kind;
  if (kind == "all") {
    for (const cuda::Plan& plan : plans_worth_timing(problem)) contest.points.push_back({plan});
  } else if (kind == "chosen") {
    contest.points.push_back({cuda::choose_plan(problem)});
  } else if (const auto tiling =
                 cuda::fit(read_tiling(kind, words), problem.operands, problem.architecture)) {
    contest.points.push_back({cuda::plan_with(*tiling, problem)});
  }
}

void read_timed_point(std::istream& words, Contest& contest) {
  std::string loop, error;
  words >> loop;
  const layout::Tiling tiling = read_tiling(loop, words);
  Point point;
  int parts = 0;
  double expected = 0;
  words >> parts >> point.microseconds >> expected >> error;
  require(words && parts > 0 && point.microseconds > 0,
          "a result must end in positive parts and microseconds, an estimate and an error");
  point.plan = cuda::plan_with(tiling, contest.problem, parts);
  point.error = std::stod(error);  // Unlike a stream, it takes "nan".
  contest.points.push_back(point);
}

Sweep read(std::istream& text, Sweep sweep, void (*read_points)(std::istream&, Contest&)) {
  int number = 0;
  for (std::string line; std::getline(text, line);) {
    ++number;
    std::istringstream words(line);
    std::string first;
    if (!(words >> first) || first.starts_with('#')) continue;
    try {
      if (first == "gpu") {
        const Gpu gpu = read_gpu(words);
        require(sweep.gpu.multiprocessors == 0 || lines_of(gpu) == lines_of(sweep.gpu),
                "a sweep must be of one GPU and architecture");
        sweep.gpu = gpu;
      } else if (first == "scheme") {
        sweep.sections.push_back({Format::parse(rest_of(words))});
      } else {
        words.seekg(0);
        read_points(words, read_contest(words, sweep));
      }
    } catch (const std::invalid_argument& error) {
      refuse("line ", number, ": ", error.what(), ", in ", Quoted{line});
    }
  }
  for (Section& section : sweep.sections) {
    std::erase_if(section.contests, [](const Contest& contest) { return contest.points.empty(); });
  }
  return sweep;
}

}  // namespace

Format Format::parse(const std::string& text) {
  std::istringstream words(text);
  std::string word;
  words >> word;
  Format format{text, Scheme::parse(word)};
  while (words >> word) {
    if (word == "float16") {
      format.scale_type = FloatType::kFloat16;
    } else if (word == "fast") {
      format.fast_accum = true;
    } else if (word == "given") {
      format.is_given = true;
    } else if (word == "outliers") {
      format.has_outliers = true;
    } else if (word == "held-out") {
      format.is_held_out = true;
    } else {
      std::istringstream count(word.substr(word.find('=') + 1));
      require(word.starts_with("experts=") && count >> format.experts && format.experts > 0 &&
                  format.experts <= kMaxExperts,
              "an option must be float16, fast, given, outliers, held-out or experts=E, got ",
              Quoted{word});
    }
  }
  return format;
}

PackedLayout Format::layout_for(std::int64_t n, std::int64_t k) const {
  return plan_layout(quantized_info({nullptr, scale_type, n, k, k, 1}, scheme), {},
                     DeviceFamily::kCuda);
}

Sweep read_list(std::istream& text, const Gpu& gpu) {
  return read(text, {gpu}, read_wanted_points);
}

Sweep read_results(std::istream& text) { return read(text, {}, read_timed_point); }

bool are_alike(cuda::Plan left, cuda::Plan right) {
  return left.tiling.loop == right.tiling.loop && left.parts == right.parts &&
         numbers_of(left.tiling) == numbers_of(right.tiling);
}

std::string lines_of(const Gpu& gpu) {
  return concatenate("gpu ", gpu.architecture.capability, " ", gpu.multiprocessors, " ",
                     gpu.architecture.shared_bytes_per_sm, " ", gpu.name, "\n", kColumns);
}

std::string line_of(const Format& format) { return "scheme " + format.text + "\n"; }

std::string line_of(const Contest& contest, const Point& point) {
  layout::Tiling tiling = point.plan.tiling;
  std::ostringstream line;
  line << contest.problem.n << ' ' << contest.k << ' ' << contest.problem.m << ' '
       << kLoopNames.at(static_cast<std::size_t>(tiling.loop));
  std::apply([&](auto... numbers) { ((line << ' ' << numbers), ...); }, numbers_of(tiling));
  line << ' ' << point.plan.parts << std::fixed << std::setprecision(2) << ' ' << point.microseconds
       << ' ' << cuda::expected_microseconds(point.plan, contest.problem) << ' ' << point.error
       << '\n';
  return line.str();
}

}  // namespace needlefish::tuning
