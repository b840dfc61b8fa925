// Rows that are stored as blocks of a few bytes, as GGUF's are. Each block can be read alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "formats/words.h"
#include "needlefish/quantized_weight.h"

namespace needlefish::formats {

// Where a block has its codes. Any bits are valid codes.
struct BlockCodes {
  int count = 0;  // In a block.
  int bytes = 0;  // Of a block.
  void (*read)(const std::uint8_t* blocks, std::int64_t block_count, std::uint8_t* codes) = nullptr;
};

// One of GGUF's quantised types, whose blocks hold their own scales.
struct GgufType {
  std::string_view name;
  std::string_view scheme;  // It holds the same values exactly.
  ScaleType scale_type = ScaleType::kFloat16;
  BlockCodes codes;
  // Each array has an element of scale_type for each group. Only "-min" has minimums.
  void (*read_scales)(const std::uint8_t* blocks, std::int64_t first_block, std::int64_t end_block,
                      std::byte* scales, std::byte* minimums) = nullptr;
};

// Takes a name such as "Q4_K". It returns null for a type that no scheme holds.
const GgufType* find_gguf_type(std::string_view name);

// Takes the name of a GGUF type, or "high_first" for bitsandbytes' pairs of 4-bit codes. It returns
// null for any other.
const BlockCodes* find_block_codes(std::string_view name);

// Refuses a K that is not whole blocks, and an array of another size than N such rows take.
void check_blocks(const BlockCodes& codes, std::int64_t n, std::int64_t k,
                  std::span<const std::byte> blocks);

// Describes an [N, K] tensor of this type.
WeightInfo gguf_info(const GgufType& type, std::int64_t n, std::int64_t k);

// Fills the scales and the minimums of `out`, which is sized for gguf_info(type, n, k).
void read_gguf_scales(const GgufType& type, std::int64_t n, std::int64_t k,
                      std::span<const std::byte> blocks, const QuantizedBuffers& out,
                      const ParallelFor& parallel_for);

// Reads the window from rows of `k` codes, on this thread. It may start or end inside a block.
void read_block_rows(const BlockCodes& codes, std::int64_t k, std::span<const std::byte> blocks,
                     const RowWindow& window);

}  // namespace needlefish::formats
