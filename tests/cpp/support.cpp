#include "tests/cpp/support.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <random>
#include <stdexcept>
#include <thread>

#include "core/float_bits.h"
#include "core/integers.h"

namespace needlefish::testing_support {
namespace {

std::size_t round_up(std::size_t size, std::size_t step) { return (size + step - 1) / step * step; }

}  // namespace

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

QuantizedWeight random_weight(std::string_view scheme, std::int64_t n, std::int64_t k,
                              FloatType scale_type, std::int64_t indexed_groups) {
  WeightInfo info{Scheme::parse(scheme), scale_type, n, k, indexed_groups, indexed_groups != 0};
  if (!info.has_group_index) {
    info.groups = info.scheme.group_size == 0 ? 1 : divide_up(k, info.scheme.group_size);
  }
  QuantizedWeight weight(info);
  std::mt19937 random(n * 1000 + k);
  for (std::uint8_t& code : weight.codes) code = random() % 16;
  for (std::uint8_t& zero_point : weight.zero_points) zero_point = random() % 16;
  for (std::int32_t& group : weight.group_index) {
    group = static_cast<std::int32_t>(random() % info.groups);
    if (group % 3 == 2) --group;
  }
  std::vector<float> scales = normal_values(n * info.groups, random());
  for (std::size_t i = 0; i < scales.size(); ++i) scales[i] *= i % 29 == 28 ? 0 : 0.01F;
  weight.scales = to_bytes(scales, scale_type);
  return weight;
}

std::vector<double> exact_values(const QuantizedWeight& weight) {
  const WeightInfo& info = weight.info;
  const std::int64_t group_size = info.scheme.group_size == 0 ? info.k : info.scheme.group_size;
  std::vector<double> values;
  values.reserve(weight.codes.size());
  for (std::int64_t n = 0; n < info.n; ++n) {
    for (std::int64_t k = 0; k < info.k; ++k) {
      const std::int64_t index =
          n * info.groups + (info.has_group_index ? weight.group_index[k] : k / group_size);
      const int zero_point = info.scheme.zero_points ? weight.zero_points[index] : 8;
      const double scale = load_float(weight.scales.data(), info.scale_type, index);
      values.push_back((weight.codes[n * info.k + k] - zero_point) * scale);
    }
  }
  return values;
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
