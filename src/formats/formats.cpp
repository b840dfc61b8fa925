#include "needlefish/formats.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <vector>

#include "core/bit_packing.h"
#include "core/checks.h"
#include "core/codes.h"
#include "core/errors.h"
#include "core/integers.h"
#include "core/parallel.h"
#include "formats/storage.h"
#include "formats/stored_codes.h"

namespace needlefish {
namespace {

using formats::FieldStorage;
using formats::ScaleOrder;
using formats::Storage;

template <typename Bytes>
void check_sizes(std::string_view operation, const Stored<StoredShape>& shapes,
                 const Stored<Bytes>& stored) {
  const auto check = [&](std::string_view name, const StoredShape& shape, Bytes bytes) {
    require(std::ssize(bytes) == shape.bytes(), operation, ": the stored ", name, " must take ",
            shape.bytes(), " bytes, got ", bytes.size());
  };
  check("codes", shapes.codes, stored.codes);
  check("scales", shapes.scales, stored.scales);
  check("zero_points", shapes.zero_points, stored.zero_points);
  check("group_index", shapes.group_index, stored.group_index);
  check("channel_scales", shapes.channel_scales, stored.channel_scales);
  check("input_scale", shapes.input_scale, stored.input_scale);
  check("input_zero_point", shapes.input_zero_point, stored.input_zero_point);
}

std::span<const std::uint8_t> as_fields(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()};
}

std::span<std::uint8_t> as_fields(std::span<std::byte> bytes) {
  return {reinterpret_cast<std::uint8_t*>(bytes.data()), bytes.size()};
}

// `from` and `to` may be the same.
void add_to_fields(int offset, std::uint8_t mask, std::span<const std::uint8_t> from,
                   std::span<std::uint8_t> to, const ParallelFor& parallel_for) {
  run_parallel(parallel_for, std::ssize(from), [&](std::int64_t begin, std::int64_t end) {
    std::ranges::transform(from.subspan(begin, end - begin), to.begin() + begin,
                           [offset, mask](std::uint8_t field) { return (field + offset) & mask; });
  });
}

void read_fields(const FieldStorage& storage, std::span<const std::byte> stored,
                 std::span<std::uint8_t> fields, const ParallelFor& parallel_for) {
  if (storage.tiles) {
    unpack_tiles(*storage.tiles, stored, fields, parallel_for);
  } else if (storage.words) {
    unpack_words(*storage.words, stored, fields, parallel_for);
  } else {
    return add_to_fields(storage.offset, storage.mask, as_fields(stored), fields, parallel_for);
  }
  if (storage.offset != 0)
    add_to_fields(storage.offset, storage.mask, fields, fields, parallel_for);
}

void write_fields(const FieldStorage& storage, std::span<const std::uint8_t> fields,
                  std::span<std::byte> stored, const ParallelFor& parallel_for) {
  std::vector<std::uint8_t> offset_fields;
  if (storage.offset != 0) {
    offset_fields.resize(fields.size());
    add_to_fields(-storage.offset, storage.mask, fields, offset_fields, parallel_for);
    fields = offset_fields;
  }
  if (storage.tiles) return pack_tiles(*storage.tiles, fields, stored, parallel_for);
  if (storage.words) return pack_words(*storage.words, fields, stored, parallel_for);
  std::ranges::copy(std::as_bytes(fields), stored.begin());
}

// Multiplies float32 scales, at any alignment, by a power of two.
void rescale(std::string_view operation, float factor, std::span<std::byte> scales) {
  if (factor == 1) return;
  for (std::size_t offset = 0; offset < scales.size(); offset += sizeof(float)) {
    float scale = 0;
    std::memcpy(&scale, &scales[offset], sizeof scale);
    const float scaled = scale * factor;
    require(scaled / factor == scale, operation, ": ", FieldName{"scales"}, " times ", factor,
            " must be exact in float32, got ", scale);
    std::memcpy(&scales[offset], &scaled, sizeof scaled);
  }
}

// An [N, G] array, and the smaller or transposed one that stores it.
struct GroupArray {
  std::string_view name;
  std::int64_t n = 0;
  std::int64_t groups = 0;
  int element_bytes = 0;
  std::int64_t shared_rows = 1;
  bool transposed = false;
  ScaleOrder order = ScaleOrder::kPlain;

  [[nodiscard]] std::int64_t plain_offset(std::int64_t row, std::int64_t group) const {
    return (row * groups + group) * element_bytes;
  }

  [[nodiscard]] std::int64_t stored_offset(std::int64_t row, std::int64_t group) const {
    const std::int64_t place = stored_column(order, row / shared_rows);
    return (transposed ? group * n + place : place * groups + group) * element_bytes;
  }

  // Calls copy(row, group, bytes) for runs that are contiguous in both arrays.
  template <typename Copy>
  void for_each_run(const ParallelFor& parallel_for, const Copy& copy) const {
    const std::int64_t run = transposed ? 1 : groups;
    run_parallel(parallel_for, n, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t row = begin; row < end; ++row) {
        for (std::int64_t group = 0; group < groups; group += run) {
          copy(row, group, run * element_bytes);
        }
      }
    });
  }

  void expand(const std::byte* stored, std::byte* plain, const ParallelFor& parallel_for) const {
    for_each_run(parallel_for, [&](std::int64_t row, std::int64_t group, std::size_t bytes) {
      std::memcpy(plain + plain_offset(row, group), stored + stored_offset(row, group), bytes);
    });
  }

  void compact(const std::byte* plain, std::byte* stored, const ParallelFor& parallel_for) const {
    for_each_run(parallel_for, [&](std::int64_t row, std::int64_t group, std::size_t bytes) {
      const std::byte* const run = plain + plain_offset(row, group);
      const std::int64_t first = row - row % shared_rows;
      if (row == first) {
        std::memcpy(stored + stored_offset(row, group), run, bytes);
      } else {
        require(std::memcmp(run, plain + plain_offset(first, group), bytes) == 0,
                "encode: rows that share their stored ", name,
                " must have the same, got others in row ", row, " than in row ", first);
      }
    });
  }
};

GroupArray scale_array(const Storage& storage, const WeightInfo& info) {
  return {"scales",
          info.n,
          info.groups,
          size_of(info.scale_type),
          storage.rows_per_scale,
          storage.transposed_scales,
          storage.scale_order};
}

GroupArray zero_point_array(const Storage& storage, const WeightInfo& info) {
  return {"zero points", info.n, info.groups, 1, storage.rows_per_scale};
}

GroupArray channel_scale_array(const Storage& storage, const WeightInfo& info) {
  return {
      "channel scales",           info.n, 1, sizeof(float), storage.rows_per_channel_scale, false,
      storage.channel_scale_order};
}

// Decodes all that goes with the codes, and returns the weight that `out` then holds.
QuantizedView decode_scales(const Storage& storage, const WeightInfo& info,
                            const StoredView& stored, const QuantizedBuffers& out,
                            const ParallelFor& parallel_for) {
  scale_array(storage, info).expand(stored.scales.data(), out.scales.data(), parallel_for);
  rescale("decode", storage.scale_factor, out.scales);
  if (!out.zero_points.empty()) {
    const GroupArray array = zero_point_array(storage, info);
    std::vector<std::byte> shared(divide_up(info.n, array.shared_rows) * info.groups);
    read_fields(storage.zero_points, stored.zero_points, as_fields(std::span(shared)),
                parallel_for);
    array.expand(shared.data(), std::as_writable_bytes(out.zero_points).data(), parallel_for);
  }
  std::ranges::copy(stored.group_index, std::as_writable_bytes(out.group_index).begin());
  if (!out.channel_scales.empty()) {
    channel_scale_array(storage, info)
        .expand(stored.channel_scales.data(), std::as_writable_bytes(out.channel_scales).data(),
                parallel_for);
  }
  std::ranges::copy(stored.input_scale, std::as_writable_bytes(out.input_scale).begin());
  std::ranges::transform(stored.input_zero_point, out.input_zero_point.begin(),
                         [](std::byte code) { return std::to_integer<std::int8_t>(code); });
  return {info,
          out.codes,
          out.scales,
          out.zero_points,
          out.group_index,
          out.channel_scales,
          out.input_scale,
          out.input_zero_point};
}

}  // namespace

Stored<StoredShape> stored_shapes(const StoredLayout& layout, const WeightInfo& info) {
  return formats::plan_storage("stored_shapes", layout, info).shapes;
}

void decode(const StoredLayout& layout, const WeightInfo& info, const StoredView& stored,
            const QuantizedBuffers& out, const ParallelFor& parallel_for) {
  const Storage storage = formats::plan_storage("decode", layout, info);
  check_sizes("decode", storage.shapes, stored);
  check_buffers("decode", info, out);

  if (info.scheme.weight == WeightElement::kFp4) {
    unpack_bits(WeightElement::kFp4, info.k, as_fields(stored.codes), out.codes, parallel_for);
  } else {
    read_fields(storage.codes, stored.codes, out.codes, parallel_for);
  }
  check_weight("decode", decode_scales(storage, info, stored, out, parallel_for), parallel_for);
}

void formats::decode_all_but_codes(const StoredLayout& layout, const WeightInfo& info,
                                   const StoredView& stored, const QuantizedBuffers& out,
                                   const ParallelFor& parallel_for) {
  const Storage storage = plan_storage("decode", layout, info);
  check_sizes("decode", storage.shapes, stored);
  check_buffers_but_codes("decode", info, out);
  check_all_but_codes("decode", decode_scales(storage, info, stored, out, parallel_for),
                      parallel_for);
  // Only a byte that holds a single code can hold a bad one.
  if (storage.codes.words || info.scheme.weight == WeightElement::kFp4) return;
  StoredCodes codes;
  codes.add_layer(layout, info, stored.codes);
  run_parallel(parallel_for, info.n, [&](std::int64_t begin, std::int64_t end) {
    std::vector<std::uint8_t> row_codes(info.k);
    for (std::int64_t row = begin; row < end; ++row) {
      codes.read({&row, 1}, 0, row_codes);
      check_codes("decode", "codes", info.scheme.weight, row, row_codes);
    }
  });
}

void encode(const StoredLayout& layout, const QuantizedView& weight, const StoredBuffers& out,
            const ParallelFor& parallel_for) {
  const WeightInfo& info = weight.info;
  const Storage storage = formats::plan_storage("encode", layout, info);
  check_sizes("encode", storage.shapes, out);
  check_weight("encode", weight, parallel_for);

  if (info.scheme.weight == WeightElement::kFp4) {
    pack_bits(WeightElement::kFp4, info.k, weight.codes, as_fields(out.codes), parallel_for);
  } else {
    write_fields(storage.codes, weight.codes, out.codes, parallel_for);
  }
  scale_array(storage, info).compact(weight.scales.data(), out.scales.data(), parallel_for);
  rescale("encode", 1 / storage.scale_factor, out.scales);
  if (!out.zero_points.empty()) {
    const GroupArray array = zero_point_array(storage, info);
    std::vector<std::byte> shared(divide_up(info.n, array.shared_rows) * info.groups,
                                  static_cast<std::byte>(middle_code(info.scheme.weight)));
    if (!weight.zero_points.empty()) {
      array.compact(std::as_bytes(weight.zero_points).data(), shared.data(), parallel_for);
    }
    write_fields(storage.zero_points, as_fields(std::span(shared)), out.zero_points, parallel_for);
  }
  std::ranges::copy(std::as_bytes(weight.group_index), out.group_index.begin());
  if (!weight.channel_scales.empty()) {
    channel_scale_array(storage, info)
        .compact(std::as_bytes(weight.channel_scales).data(), out.channel_scales.data(),
                 parallel_for);
  }
  std::ranges::copy(std::as_bytes(weight.input_scale), out.input_scale.begin());
  std::ranges::transform(weight.input_zero_point, out.input_zero_point.begin(),
                         [](std::int32_t code) { return static_cast<std::byte>(code); });
}

}  // namespace needlefish
