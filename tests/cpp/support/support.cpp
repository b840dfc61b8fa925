#include "tests/cpp/support/support.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <new>
#include <numeric>
#include <random>
#include <stdexcept>
#include <thread>

#include "core/checks.h"
#include "core/errors.h"
#include "core/float_bits.h"
#include "core/integers.h"
#include "core/scales.h"
#include "core/sparsity.h"
#include "needlefish/quantize.h"

namespace needlefish::testing_support {
namespace {

constexpr std::array kNormalFloats{-1.0F,        -0.6961928F,  -0.52507305F,  -0.39491749F,
                                   -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
                                   0.0795803F,   0.1609302F,   0.2461123F,    0.33791524F,
                                   0.44070983F,  0.562617F,    0.72295684F,   1.0F};
constexpr std::array kIq4Gaps{23, 21, 18, 16, 14, 13, 12, 11, 12, 12, 13, 15, 16, 20, 24};
constexpr std::array kBnbFp4Twelfths{0.0F, 0.0625F, 8.0F, 12.0F, 4.0F, 6.0F, 2.0F, 3.0F};

std::size_t round_up(std::size_t size, std::size_t step) { return (size + step - 1) / step * step; }

double value_of_small_float(int code, int exponent_bits, int fraction_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const int sign = 1 << (exponent_bits + fraction_bits);
  const int one = 1 << fraction_bits;
  const int exponent = code % sign / one;
  const double magnitude = std::ldexp(code % one + (exponent == 0 ? 0 : one),
                                      std::max(exponent, 1) - bias - fraction_bits);
  return code < sign ? magnitude : -magnitude;
}

}  // namespace

std::vector<std::string> gguf_schemes(std::string_view activation) {
  std::vector<std::string> schemes;
  for (const auto& [element, groups] : {std::pair{"w4", "-g32-min"},
                                        {"w5", "-g32-min"},
                                        {"w2", "-g16-min-k4"},
                                        {"w3", "-g16-k8"},
                                        {"w4", "-g32-min-k8"},
                                        {"w5", "-g32-min-k8"},
                                        {"w6", "-g16-k8"},
                                        {"wiq4", "-g32-k8"}}) {
    schemes.push_back(concatenate(element, activation, groups));
  }
  return schemes;
}

double unit_roundoff(FloatType type) {
  if (type == FloatType::kFloat32) return 0x1p-24;
  return type == FloatType::kFloat16 ? 0x1p-11 : 0x1p-8;
}

double smallest_positive(FloatType type) {
  if (type == FloatType::kFloat32) return 0x1p-149;
  return type == FloatType::kFloat16 ? 0x1p-24 : 0x1p-133;
}

ParallelFor threads(int count) {
  return [count](std::int64_t size, const RangeTask& task) {
    std::vector<std::thread> workers;
    workers.reserve(count);
    for (int i = 0; i < count; ++i) {
      workers.emplace_back(task, size * i / count, size * (i + 1) / count);
    }
    for (std::thread& worker : workers) worker.join();
  };
}

std::vector<std::byte> to_bytes(std::span<const float> values, FloatType type) {
  std::vector<std::byte> bytes(values.size() * size_of(type));
  store_floats(bytes.data(), type, 0, values);
  return bytes;
}

std::vector<float> normal_values(std::int64_t count, std::uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

// Quads get each of the six patterns, and the five that are underfull.
static void prune_at_random(QuantizedWeight& weight, std::mt19937& random) {
  constexpr std::array kKept{0, 1, 2, 4, 8, 3, 5, 6, 9, 10, 12, 3, 5, 6, 9, 10, 12};
  const WeightInfo& info = weight.info;
  int kept = 0;
  for (std::int64_t i = 0; i < info.n * info.k; ++i, kept /= 2) {
    if (i % 4 == 0) kept = kKept.at(random() % kKept.size());
    const std::int64_t group = i % info.k / columns_per_group(info);
    weight.codes[i] = kept % 2 == 1 ? without_negative_zero(info.scheme.weight, weight.codes[i])
                                    : zero_code_of(info, weight.zero_points, i / info.k, group);
  }
}

// Multipliers take their whole range, and some factors are zero or subnormal.
static void fill_superblocks(std::span<std::byte> floats, const Scheme& scheme, float typical,
                             std::mt19937& random) {
  const int highest = highest_multiplier(scheme.multiplier_bits);
  std::uniform_int_distribution<int> multiplier(lowest_multiplier(scheme.multiplier_bits), highest);
  std::normal_distribution<float> normal(0, typical / static_cast<float>(highest));
  float factor = 0;
  for (std::int64_t i = 0; i < std::ssize(floats) / size_of(FloatType::kFloat32); ++i) {
    if (i % superblock_groups(scheme) == 0) {
      factor = i % 29 == 28 ? 0 : round_to(FloatType::kFloat16, normal(random));
    }
    const float product = factor * static_cast<float>(multiplier(random));
    store_float(floats.data(), FloatType::kFloat32, i, product == 0 ? 0 : product);
  }
}

QuantizedWeight random_weight(std::string_view scheme, std::int64_t n, std::int64_t k,
                              FloatType scale_type, std::int64_t indexed_groups,
                              ChannelScales channel_scales) {
  WeightInfo info{
      Scheme::parse(scheme), scale_type_of(scale_type), n, k, indexed_groups, indexed_groups != 0,
      channel_scales};
  const WeightElement element = info.scheme.weight;
  info.scale_type = fixed_scale_type(info.scheme).value_or(info.scale_type);
  if (!info.has_group_index) {
    info.groups = info.scheme.group_size == 0 ? 1 : divide_up(k, info.scheme.group_size);
  }
  if (info.scheme == kUnquantized) {
    const std::vector<std::byte> values = to_bytes(normal_values(n * k, 7), scale_type);
    return quantize({values.data(), scale_type, n, k, k}, info.scheme);
  }
  QuantizedWeight weight(info);
  std::mt19937 random(n * 1000 + k);
  const int count = 1 << code_bits(element);
  for (std::uint8_t& code : weight.codes) {
    code = random() % count;
    if (element == WeightElement::kFp8 && code % 128 == 127) --code;
  }
  for (std::int32_t& group : weight.group_index) {
    group = static_cast<std::int32_t>(random() % info.groups);
    if (group % 3 == 2) --group;
  }
  std::normal_distribution<float> normal;
  const float typical_scale =
      0.16F / (element == WeightElement::kIq4 ? 256 : static_cast<float>(count));
  for (std::int64_t i = 0; i < n * info.groups; ++i) {
    const float scale = normal(random) * (i % 29 == 28 ? 0 : typical_scale);
    store_scale(weight.scales.data(), info.scale_type, i, scale);
    if (info.scheme.zero_points == ZeroPoints::kInteger) weight.zero_points[i] = random() % count;
    if (info.scheme.zero_points == ZeroPoints::kFloat) {
      const float zero_point = (1 + normal(random)) * static_cast<float>(count) / 2;
      store_scale(weight.zero_points.data(), info.scale_type, i, zero_point);
    }
    if (info.scheme.zero_points == ZeroPoints::kMinimum) {
      store_scale(weight.zero_points.data(), info.scale_type, i, 0.08F * normal(random));
    }
  }
  if (has_superblocks(info.scheme)) {
    fill_superblocks(weight.scales, info.scheme, typical_scale, random);
    fill_superblocks(std::as_writable_bytes(std::span(weight.zero_points)), info.scheme, 0.08F,
                     random);
  }
  if (info.scheme.sparsity == Sparsity::kWeights) prune_at_random(weight, random);
  for (float& scale : weight.channel_scales) {
    scale = normal(random);
    scale += std::copysign(0.5F, scale);
  }
  return weight;
}

double value_of_code(WeightElement element, int code) {
  switch (element) {
    case WeightElement::kInt2:
    case WeightElement::kInt3:
    case WeightElement::kInt4:
    case WeightElement::kInt5:
    case WeightElement::kInt6:
    case WeightElement::kInt8:
      return code;
    case WeightElement::kNf4:
      return kNormalFloats.at(code);
    case WeightElement::kIq4:
      return std::accumulate(kIq4Gaps.begin(), kIq4Gaps.begin() + code, -127);
    case WeightElement::kBnbFp4:
      return kBnbFp4Twelfths.at(code % 8) / (code < 8 ? 12.0F : -12.0F);
    case WeightElement::kFp8:
      return value_of_small_float(code, /*exponent_bits=*/4, /*fraction_bits=*/3);
    case WeightElement::kFp4:
      return value_of_small_float(code, /*exponent_bits=*/2, /*fraction_bits=*/1);
    case WeightElement::kFloat:
      break;
  }
  throw std::logic_error("float weights have no codes of one byte");
}

double scale_at(const QuantizedWeight& weight, std::int64_t index) {
  const WeightInfo& info = weight.info;
  const float scale = load_scale(weight.scales.data(), info.scale_type, index);
  if (info.channel_scales == ChannelScales::kNone) return scale;
  const float channel_scale = weight.channel_scales[index / info.groups];
  return info.channel_scales == ChannelScales::kDivide ? scale / channel_scale
                                                       : double{scale} * channel_scale;
}

double zero_point_at(const QuantizedWeight& weight, std::int64_t index) {
  const Scheme& scheme = weight.info.scheme;
  if (scheme.zero_points == ZeroPoints::kInteger) return weight.zero_points[index];
  if (scheme.zero_points == ZeroPoints::kFloat) {
    return load_scale(weight.zero_points.data(), weight.info.scale_type, index);
  }
  if (scheme.zero_points == ZeroPoints::kMinimum) return 0;
  return is_integer(scheme.weight) ? 1 << (code_bits(scheme.weight) - 1) : 0;
}

double minimum_at(const QuantizedWeight& weight, std::int64_t index) {
  if (weight.info.scheme.zero_points != ZeroPoints::kMinimum) return -0.0;  // It keeps any sign.
  return load_scale(weight.zero_points.data(), weight.info.scale_type, index);
}

// Gives combine(scaled code, minimum) for each weight.
static std::vector<double> combine_terms(const QuantizedWeight& weight, auto combine) {
  struct Group {
    double zero_point, scale, minimum;
  };
  const WeightInfo& info = weight.info;
  const bool has_floats = info.scheme == kUnquantized;
  const std::int64_t group_size = info.scheme.group_size == 0 ? info.k : info.scheme.group_size;
  std::vector<double> code_values(has_floats ? 0 : 1 << code_bits(info.scheme.weight));
  for (int code = 0; code < std::ssize(code_values); ++code) {
    code_values[code] = value_of_code(info.scheme.weight, code);
  }
  std::vector<Group> groups(info.groups);
  std::vector<double> values(info.n * info.k);
  for (std::int64_t n = 0; n < info.n; ++n) {
    for (std::int64_t group = 0; group < info.groups; ++group) {
      const std::int64_t index = n * info.groups + group;
      groups[group] = {zero_point_at(weight, index), scale_at(weight, index),
                       minimum_at(weight, index)};
    }
    for (std::int64_t k = 0; k < info.k; ++k) {
      const Group& group = groups[info.has_group_index ? weight.group_index[k] : k / group_size];
      const std::int64_t index = n * info.k + k;
      const double value = has_floats ? load_scale(weight.codes.data(), info.scale_type, index)
                                      : code_values[weight.codes[index]];
      values[index] = combine((value - group.zero_point) * group.scale, group.minimum);
    }
  }
  return values;
}

std::vector<double> exact_values(const QuantizedWeight& weight) {
  return combine_terms(weight, [](double scaled, double minimum) { return scaled + minimum; });
}

ExactProduct::ExactProduct(const QuantizedWeight& weight)
    : values_(exact_values(weight)),
      magnitudes_(combine_terms(weight, [](double scaled, double minimum) {
        return std::abs(scaled) + std::abs(minimum);
      })) {}

ExactProduct::Sum ExactProduct::of(std::span<const double> row, std::int64_t channel) const {
  const double* weight = &values_[channel * row.size()];
  const double* size = &magnitudes_[channel * row.size()];
  double value = 0;
  double magnitude = 0;
  for (const double input : row) {
    value += input * *weight++;
    magnitude += std::abs(input) * *size++;
  }
  return {value, magnitude};
}

std::vector<double> row_of(const MatrixView& x, std::int64_t row) {
  std::vector<float> values(x.columns);
  load_floats(x.data, x.type, row * x.row_stride, x.column_stride, values);
  return {values.begin(), values.end()};
}

GuardedBytes::GuardedBytes(std::size_t size) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t open = round_up(size, page) + page;
  void* const start = mmap(nullptr, open + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start, open, PROT_READ | PROT_WRITE) != 0) {
    throw std::bad_alloc();
  }
  mapping_ = {static_cast<std::byte*>(start), open + page};
  std::ranges::fill(mapping_.first(open), kPoison);
  bytes_ = mapping_.subspan(open - size, size);
}

GuardedBytes::GuardedBytes(std::span<const std::byte> contents) : GuardedBytes(contents.size()) {
  std::ranges::copy(contents, bytes_.begin());
}

GuardedBytes::~GuardedBytes() {
  EXPECT_TRUE(std::all_of(mapping_.data(), data(), [](std::byte byte) { return byte == kPoison; }))
      << "memory before a buffer was written";
  munmap(mapping_.data(), mapping_.size());
}

Packed::Packed(const QuantizedWeight& weight, const ParallelFor& parallel_for)
    : layout(plan_layout(weight.info, weight.group_index, DeviceFamily::kCpu)),
      memory(round_up(packed_bytes(layout), 16)),
      bytes(memory.bytes().first(packed_bytes(layout))) {
  pack(weight.view(), layout, bytes, parallel_for);
}

testing::AssertionResult refuses(const std::function<void()>& call,
                                 std::initializer_list<std::string_view> parts) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    for (const std::string_view part : parts) {
      if (std::string_view(error.what()).find(part) == std::string_view::npos) {
        return testing::AssertionFailure() << '"' << part << "\" is not in: " << error.what();
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace needlefish::testing_support
