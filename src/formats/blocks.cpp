#include "formats/blocks.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>

#include "core/checks.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/parallel.h"
#include "formats/gguf_types.h"

namespace needlefish::formats {
namespace {

constexpr int kMostCodes = 256;  // In a block.

struct HighFirstPair {
  static constexpr int kCodes = 2, kBytes = 1;
  static gguf::Fields<2> codes(gguf::Block pair) {
    return {static_cast<std::uint8_t>(*pair >> 4), static_cast<std::uint8_t>(*pair & 0xF)};
  }
};

// Stores a block's values in their place among those of all blocks.
template <typename Values>
void store(const Values& values, std::int64_t block, void* array) {
  std::memcpy(static_cast<std::byte*>(array) + block * sizeof(values), &values, sizeof(values));
}

template <typename Type>
void read_codes(const std::uint8_t* blocks, std::int64_t block_count, std::uint8_t* codes) {
  for (std::int64_t i = 0; i < block_count; ++i) {
    store(Type::codes(blocks + i * Type::kBytes), i, codes);
  }
}

template <typename Type>
void read_scales(const std::uint8_t* blocks, std::int64_t first_block, std::int64_t end_block,
                 std::byte* scales, [[maybe_unused]] std::byte* minimums) {
  for (std::int64_t i = first_block; i < end_block; ++i) {
    const gguf::Block block = blocks + i * Type::kBytes;
    store(Type::scales(block), i, scales);
    if constexpr (requires { Type::minimums(block); }) store(Type::minimums(block), i, minimums);
  }
}

template <typename Type>
constexpr BlockCodes kCodesOf{Type::kCodes, Type::kBytes, read_codes<Type>};

template <typename Type>
constexpr GgufType gguf_type(std::string_view name, std::string_view scheme, ScaleType scale_type) {
  static_assert(Type::kCodes <= kMostCodes);
  return {name, scheme, scale_type, kCodesOf<Type>, read_scales<Type>};
}

constexpr std::array kGgufTypes{
    gguf_type<gguf::Q4_0>("Q4_0", "w4a16-g32", ScaleType::kFloat16),
    gguf_type<gguf::Q4_1>("Q4_1", "w4a16-g32-min", ScaleType::kFloat16),
    gguf_type<gguf::Q5_0>("Q5_0", "w5a16-g32", ScaleType::kFloat16),
    gguf_type<gguf::Q5_1>("Q5_1", "w5a16-g32-min", ScaleType::kFloat16),
    gguf_type<gguf::Q8_0>("Q8_0", "w8a16-g32", ScaleType::kFloat16),
    gguf_type<gguf::Q2_K>("Q2_K", "w2a16-g16-min-k4", ScaleType::kFloat32),
    gguf_type<gguf::Q3_K>("Q3_K", "w3a16-g16-k8", ScaleType::kFloat32),
    gguf_type<gguf::Q4_K>("Q4_K", "w4a16-g32-min-k8", ScaleType::kFloat32),
    gguf_type<gguf::Q5_K>("Q5_K", "w5a16-g32-min-k8", ScaleType::kFloat32),
    gguf_type<gguf::Q6_K>("Q6_K", "w6a16-g16-k8", ScaleType::kFloat32),
    gguf_type<gguf::Q4_0>("IQ4_NL", "wiq4a16-g32", ScaleType::kFloat16),
    gguf_type<gguf::IQ4_XS>("IQ4_XS", "wiq4a16-g32-k8", ScaleType::kFloat32),
    gguf_type<gguf::MXFP4>("MXFP4", "mxfp4", ScaleType::kFloat8E8M0),
};

const std::uint8_t* first_byte(std::span<const std::byte> blocks) {
  return reinterpret_cast<const std::uint8_t*>(blocks.data());
}

}  // namespace

const GgufType* find_gguf_type(std::string_view name) {
  const auto* const found = std::ranges::find(kGgufTypes, name, &GgufType::name);
  return found == kGgufTypes.end() ? nullptr : found;
}

const BlockCodes* find_block_codes(std::string_view name) {
  if (name == "high_first") return &kCodesOf<HighFirstPair>;
  const GgufType* const type = find_gguf_type(name);
  return type == nullptr ? nullptr : &type->codes;
}

void check_blocks(const BlockCodes& codes, std::int64_t n, std::int64_t k,
                  std::span<const std::byte> blocks) {
  check_dimension("decode", "N", n);
  check_dimension("decode", "K", k);
  require(k % codes.count == 0, "decode: K must be whole blocks of ", codes.count, ", got ", k);
  const std::int64_t bytes = n * (k / codes.count) * codes.bytes;
  require(std::ssize(blocks) == bytes, "decode: the stored codes must take ", bytes, " bytes, got ",
          blocks.size());
}

WeightInfo gguf_info(const GgufType& type, std::int64_t n, std::int64_t k) {
  WeightInfo info{
      .scheme = Scheme::parse(type.scheme), .scale_type = type.scale_type, .n = n, .k = k};
  require(k % type.codes.count == 0, "decode: ", type.name, " needs K to be a multiple of ",
          type.codes.count, ", got ", k);
  info.groups = k / info.scheme.group_size;
  check_info("decode", info);
  return info;
}

void read_gguf_scales(const GgufType& type, std::int64_t n, std::int64_t k,
                      std::span<const std::byte> blocks, const QuantizedBuffers& out,
                      const ParallelFor& parallel_for) {
  const WeightInfo info = gguf_info(type, n, k);
  check_blocks(type.codes, n, k, blocks);
  const std::int64_t scale_bytes = n * info.groups * size_of(info.scale_type);
  const std::int64_t minimum_bytes = has_float_zero_points(info.scheme) ? scale_bytes : 0;
  require(std::ssize(out.scales) == scale_bytes && std::ssize(out.zero_points) == minimum_bytes,
          "decode: the scales and minimums must take ", scale_bytes, " and ", minimum_bytes,
          " bytes, got ", out.scales.size(), " and ", out.zero_points.size());
  const std::int64_t row_blocks = k / type.codes.count;
  run_parallel(parallel_for, n, [&](std::int64_t begin, std::int64_t end) {
    type.read_scales(first_byte(blocks), begin * row_blocks, end * row_blocks, out.scales.data(),
                     std::as_writable_bytes(out.zero_points).data());
  });
}

void read_block_rows(const BlockCodes& codes, std::int64_t k, std::span<const std::byte> blocks,
                     const RowWindow& window) {
  const std::int64_t end = window.first_column + window.columns;
  for (const auto [row, fields] : window.rows) {
    for (std::int64_t column = window.first_column; column < end;) {
      const std::uint8_t* const block =
          first_byte(blocks) + (row * k + column) / codes.count * codes.bytes;
      std::uint8_t* const target = fields + (column - window.first_column);
      const std::int64_t skipped = column % codes.count;
      const std::int64_t whole_blocks = (end - column) / codes.count;
      if (skipped == 0 && whole_blocks > 0) {
        codes.read(block, whole_blocks, target);
        column += whole_blocks * codes.count;
      } else {
        std::array<std::uint8_t, kMostCodes> whole{};
        codes.read(block, 1, whole.data());
        const std::int64_t taken = std::min(codes.count - skipped, end - column);
        std::copy_n(&whole[skipped], taken, target);
        column += taken;
      }
    }
  }
}

}  // namespace needlefish::formats
