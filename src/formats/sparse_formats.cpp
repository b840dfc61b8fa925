#include "needlefish/sparse_formats.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/checks.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/integers.h"
#include "core/parallel.h"
#include "formats/marlin.h"
#include "layout/sparsity.h"

namespace needlefish {
namespace {

using formats::kMetaTileQuads;
using formats::kTileChannels;
using formats::kTileInputs;
using formats::ScaleOrder;
using layout::kept_position;
using layout::kQuadInputs;

constexpr int kRowInputs = 2 * kTileInputs;  // Of the codes' rows and of the metadata's.

// The kept codes are a matrix of K / 2 inputs, in tiles. This counts fields from its start.
std::int64_t marlin_24_field(std::int64_t n, int bits, std::int64_t channel, std::int64_t input) {
  const std::int64_t tile = input / kTileInputs * (n / kTileChannels) + channel / kTileChannels;
  return tile * formats::kTileFields + tile_field(formats::TileOrder::kSparse, bits,
                                                  static_cast<int>(channel % kTileChannels),
                                                  static_cast<int>(input % kTileInputs));
}

// Likewise, in nibbles of the metadata.
std::int64_t marlin_24_nibble(std::int64_t n, std::int64_t channel, std::int64_t quad) {
  const std::int64_t tile = quad / kMetaTileQuads * (n / kTileChannels) + channel / kTileChannels;
  return tile * kMetaTileQuads * kTileChannels +
         formats::meta_tile_nibble(static_cast<int>(channel % kTileChannels),
                                   static_cast<int>(quad % kMetaTileQuads));
}

int field_at(std::span<const std::byte> bytes, int bits, std::int64_t index) {
  return std::to_integer<int>(bytes[index * bits / 8] >> index * bits % 8) & ((1 << bits) - 1);
}

void check_bytes(std::string_view name, std::span<const std::byte> bytes, std::int64_t size) {
  require(std::ssize(bytes) == size, "decode: the stored ", name, " must take ", size,
          " bytes, got ", bytes.size());
}

}  // namespace

void decode_marlin_24(const WeightInfo& info, const Marlin24View& stored,
                      const QuantizedBuffers& out, const ParallelFor& parallel_for) {
  const Scheme& scheme = info.scheme;
  const int bits = code_bits(scheme.weight);
  check_info("decode", info);
  check_buffers("decode", info, out);
  const Scheme held{.weight = bits == 4 ? WeightElement::kInt4 : WeightElement::kInt8,
                    .group_size = scheme.group_size,
                    .sparsity = Sparsity::kWeights};
  require(scheme == held && info.channel_scales == ChannelScales::kNone,
          "decode: marlin-24 holds w4a16-2of4 or w8a16-2of4, by channel or group, got ", scheme);
  require(info.n % kTileChannels == 0 && info.k % kRowInputs == 0,
          "decode: marlin-24 needs N to be a multiple of ", kTileChannels, " and K of ", kRowInputs,
          ", got ", info.n, " and ", info.k);
  check_bytes("codes", stored.codes, info.n * info.k * bits / 16);
  check_bytes("meta", stored.meta, info.n * info.k / 8);
  check_bytes("scales", stored.scales, std::ssize(out.scales));

  // The writer compared the group size with the compressed K.
  const bool are_reordered = scheme.group_size != 0 && scheme.group_size < info.k / 2;
  const ScaleOrder scale_order = are_reordered ? ScaleOrder::kSparseGrouped : ScaleOrder::kPlain;
  const int scale_size = size_of(info.scale_type);
  run_parallel(parallel_for, info.n, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t channel = begin; channel < end; ++channel) {
      const std::span codes = out.codes.subspan(channel * info.k, info.k);
      std::ranges::fill(codes, middle_code(scheme.weight));
      for (std::int64_t quad = 0; quad < info.k / kQuadInputs; ++quad) {
        const int pattern = field_at(stored.meta, 4, marlin_24_nibble(info.n, channel, quad));
        require(kept_position(pattern, 0) < kept_position(pattern, 1),
                "decode: meta must name two positions in order, got the nibble ", pattern,
                " for row ", channel, ", column ", quad * kQuadInputs);
        for (int i = 0; i < 2; ++i) {
          codes[quad * kQuadInputs + kept_position(pattern, i)] =
              field_at(stored.codes, bits, marlin_24_field(info.n, bits, channel, 2 * quad + i));
        }
      }
      const std::int64_t column = stored_column(scale_order, channel);
      for (std::int64_t group = 0; group < info.groups; ++group) {
        std::memcpy(&out.scales[(channel * info.groups + group) * scale_size],
                    &stored.scales[(group * info.n + column) * scale_size], scale_size);
      }
    }
  });
  check_weight("decode", {info, out.codes, out.scales}, parallel_for);
}

void expand_bitmask(std::int64_t n, std::int64_t k, std::span<const std::byte> kept,
                    std::span<const std::byte> bitmask, std::span<std::byte> out,
                    const ParallelFor& parallel_for) {
  check_dimension("decode", "N", n);
  check_dimension("decode", "K", k);
  require(k % kQuadInputs == 0, "decode: a 2:4 bitmask needs K to be a multiple of 4, got ", k);
  const std::int64_t size = std::ssize(out) / (n * k);
  require(size > 0 && std::ssize(out) == n * k * size,
          "decode: the output must have N * K = ", n * k, " elements, got ", out.size(), " bytes");
  const std::int64_t row_bytes = divide_up(k, 8);
  check_bytes("kept values", kept, std::ssize(out) / 2);
  check_bytes("bitmask", bitmask, n * row_bytes);
  run_parallel(parallel_for, n, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      std::ranges::fill(out.subspan(row * k * size, k * size), std::byte{0});
      for (std::int64_t column = 0; column < k; column += kQuadInputs) {
        const int mask = field_at(bitmask.subspan(row * row_bytes), 4, column / kQuadInputs);
        const int count = std::popcount(static_cast<unsigned>(mask));
        require(count == 2, "decode: the bitmask must keep two in four, got ", count, " at row ",
                row, ", column ", column);
        const std::int64_t first = row * k + column;
        for (int i = 0; i < 2; ++i) {
          std::memcpy(&out[(first + kept_position(layout::pattern_holding(mask), i)) * size],
                      &kept[(first / 2 + i) * size], size);
        }
      }
    }
  });
}

}  // namespace needlefish
