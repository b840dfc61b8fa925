// Private operators on a weight whose codes are still as a checkpoint stores them. Among its
// fields, the codes are [0, K]. Every tensor here is in host memory.
#include "formats/stored_codes.h"

#include <algorithm>
#include <vector>

#include "api/checks.h"
#include "api/pack.h"
#include "core/checks.h"
#include "core/names.h"
#include "core/parallel.h"
#include "needlefish/experts.h"
#include "torch/fields.h"
#include "torch/formats.h"

namespace needlefish::binding {
namespace {

using std::int64_t;

// The fields of Python's StoredCodes.
constexpr std::string_view kCodesArguments =
    "str format, bool ten_codes_a_word, str stored_scheme, int stored_k, Tensor[] layers, "
    "int[] layer_rows, Tensor rows, int first_column";

formats::StoredCodes codes_of(const Text& format, bool ten_codes_a_word, const Text& scheme,
                              int64_t k, const std::vector<Tensor>& layers,
                              const std::vector<int64_t>& layer_rows) {
  require(layers.size() == layer_rows.size(), "decode: each layer needs its number of rows");
  formats::StoredCodes codes;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    if (const formats::BlockCodes* const blocks = formats::find_block_codes(format)) {
      codes.add_layer(*blocks, layer_rows[i], k, stored_bytes(layers[i]));
      continue;
    }
    codes.add_layer({format_named(format), ten_codes_a_word},
                    info_of("decode", scheme, layer_rows[i], k, ScalarType::Float,
                            /*has_group_index=*/false, /*has_channel_scales=*/false),
                    stored_bytes(layers[i]));
  }
  return codes;
}

std::span<const int64_t> row_numbers(const Tensor& rows) {
  check_array("decode", "rows", rows, ScalarType::Long, 1);
  return elements<const int64_t>(rows);
}

void validate_all_but_codes(const QuantizedView& weight) {
  check_all_but_codes("QuantizedWeight", weight, torch_threads);
}

Tensor read_codes(const Text& format, bool ten_codes_a_word, const Text& scheme, int64_t stored_k,
                  const std::vector<Tensor>& layers, const std::vector<int64_t>& layer_rows,
                  const Tensor& rows, int64_t first_column, int64_t k) {
  const auto stored = codes_of(format, ten_codes_a_word, scheme, stored_k, layers, layer_rows);
  const std::span numbers = row_numbers(rows);
  Tensor codes = allocate({std::ssize(numbers), k}, ScalarType::Byte);
  const std::span out = elements<std::uint8_t>(codes);
  run_parallel(torch_threads, std::ssize(numbers), [&](int64_t begin, int64_t end) {
    stored.read(numbers.subspan(begin, end - begin), first_column,
                out.subspan(begin * k, (end - begin) * k));
  });
  return codes;
}

// One of `count` equal runs of a weight's rows.
QuantizedView part_of(QuantizedView weight, int64_t index, int64_t count) {
  require(weight.info.n % count == 0, "pack: ", count, " experts cannot share ", weight.info.n,
          " rows");
  const auto cut = [&](auto& array) {
    array = array.subspan(array.size() / count * index, array.size() / count);
  };
  weight.info.n /= count;
  cut(weight.scales);
  cut(weight.zero_points);
  cut(weight.channel_scales);
  return weight;
}

// The layout and the bytes of each of `experts` that lie one above another. 0 is a plain weight.
std::tuple<std::string, int64_t> plan_stored(const QuantizedView& weight, int64_t experts,
                                             const Text& family) {
  if (experts != 0) check_expert_count("pack", experts);
  const WeightInfo info = part_of(weight, 0, std::max<int64_t>(experts, 1)).info;
  const PackedLayout layout =
      plan_layout(info, weight.group_index, parse_device_family("pack", family));
  return {to_string(layout), experts == 0 ? packed_bytes(layout) : expert_stride(layout)};
}

// `packed` has a row for each expert, or a single one.
void pack_stored(const QuantizedView& weight, const Text& format, bool ten_codes_a_word,
                 const Text& scheme, int64_t stored_k, const std::vector<Tensor>& layers,
                 const std::vector<int64_t>& layer_rows, const Tensor& rows, int64_t first_column,
                 const Tensor& packed, const Text& layout_text) {
  const auto stored = codes_of(format, ten_codes_a_word, scheme, stored_k, layers, layer_rows);
  const std::span numbers = row_numbers(rows);
  require(std::ssize(numbers) == weight.info.n, "pack: the codes must have ", weight.info.n,
          " rows, got ", numbers.size());
  check_array("pack", "the packed bytes", packed, ScalarType::Byte, 2);
  const PackedLayout layout = PackedLayout::parse(layout_text);
  const int64_t count = packed.size(0);
  for (int64_t index = 0; index < count; ++index) {
    const QuantizedView part = part_of(weight, index, count);
    const auto read = [&](int64_t first_row, std::span<std::uint8_t> codes) {
      stored.read(numbers.subspan(index * part.info.n + first_row, codes.size() / part.info.k),
                  first_column, codes);
    };
    const auto bytes = elements<std::byte>(packed).subspan(index * packed.size(1), packed.size(1));
    const std::size_t size = std::min(packed_bytes(layout), bytes.size());
    pack(part, read, layout, bytes.first(size), torch_threads);
    std::ranges::fill(bytes.subspan(size), std::byte{0});
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  define(library, "_validate_all_but_codes(", kFieldArguments, ") -> ()");
  define(library, "_read_codes(", kCodesArguments, ", int k) -> Tensor");
  define(library, "_plan_stored(", kFieldArguments, ", int experts, str family) -> (str, int)");
  define(library, "_pack_stored(", kFieldArguments, ", ", kCodesArguments,
         ", Tensor(a!) packed, str layout) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CPU, library) {
  library.impl("_validate_all_but_codes", TORCH_BOX(kWithFields<validate_all_but_codes>));
  library.impl("_read_codes", TORCH_BOX(&read_codes));
  library.impl("_plan_stored", TORCH_BOX(kWithFields<plan_stored>));
  library.impl("_pack_stored", TORCH_BOX(kWithFields<pack_stored>));
}

}  // namespace needlefish::binding
