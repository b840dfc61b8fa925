#include "tests/cpp/cuda/kernel_samples.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iterator>
#include <random>
#include <span>

#include "cuda/launch/kernel_text.h"
#include "cuda/tuning/tilings.h"
#include "needlefish/elements.h"

namespace needlefish::cuda {
namespace {

using layout::Code;
using layout::Element;
using layout::Operands;
using layout::TokenParameters;

constexpr layout::RecordFormat squeezed(int bits, layout::RecordFormat format) {
  format.squeezed_bits = bits;
  return format;
}

constexpr layout::RecordFormat with_table(WeightElement element, layout::RecordFormat format) {
  format.code = Code::kTable;
  format.table = static_cast<layout::u8>(element);
  return format;
}

// The formats of GGUF's K-quants, or of Q4_1 and Q5_1 if there are no multipliers.
constexpr layout::RecordFormat gguf(int bits, int slots, bool has_minimums,
                                    layout::u8 multiplier_bits) {
  return squeezed(bits == 4 ? 0 : bits,
                  {.code = bits > 4 ? Code::kInt8 : Code::kInt4,
                   .scale = Element::kFloat16,
                   .zero_point = has_minimums ? Element::kFloat16 : Element::kNone,
                   .slots = slots,
                   .has_minimums = has_minimums,
                   .multiplier_bits = multiplier_bits});
}

constexpr std::array kFileFormats{
    with_table(WeightElement::kNf4, {.scale = Element::kFloat32, .slots = 2}),
    with_table(WeightElement::kIq4, gguf(4, 4, false, 8)),
    gguf(5, 4, true, 0),
    gguf(2, 8, true, 4),
    gguf(3, 8, false, 8),
    gguf(4, 4, true, 8),
    gguf(6, 8, false, 8)};

std::vector<layout::RecordFormat> all_formats() {
  std::vector<layout::RecordFormat> formats{{Code::kFp4, Element::kFloat8E4M3, Element::kNone, 8},
                                            {Code::kFp4, Element::kFloat8E8M0, Element::kNone, 4},
                                            {Code::kFp4},
                                            {Code::kFp8}};
  for (const Code code : {Code::kInt4, Code::kInt8}) {
    formats.push_back({code});
    formats.push_back({code, Element::kNone, Element::kUInt8});
  }
  for (const int slots : {8, 4, 2, 1}) {
    for (const Element scale : {Element::kFloat32, Element::kFloat16, Element::kBFloat16}) {
      formats.push_back({Code::kFp8, scale, Element::kNone, slots});
      for (const Element zero_point : {scale, Element::kUInt8, Element::kNone}) {
        // The widths take turns.
        constexpr std::array kNibbles{0, 0, 2, 3};
        constexpr std::array kBytes{0, 5, 0, 6};
        const std::size_t turn = formats.size() / 2 % 4;
        formats.push_back(squeezed(kNibbles.at(turn), {Code::kInt4, scale, zero_point, slots}));
        formats.push_back(squeezed(kBytes.at(turn), {Code::kInt8, scale, zero_point, slots}));
      }
    }
  }
  formats.insert(formats.begin() + 4, kFileFormats.begin(), kFileFormats.end());
  return formats;
}

// With 8-bit x. The first kUsualQuantized are those of the schemes that the docs time.
constexpr std::size_t kUsualQuantized = 8;

std::vector<Operands> quantized_operands() {
  constexpr Element kInt8 = Element::kInt8;
  constexpr Element kFp8 = Element::kFloat8E4M3;
  constexpr TokenParameters kScale = TokenParameters::kScale;
  std::vector<Operands> all{
      {kInt8, {Code::kInt4ToInt8}, kScale},
      {kInt8, {Code::kInt4ToInt8, Element::kBFloat16}, kScale},
      {kInt8, {Code::kInt8Direct}, kScale},
      {kFp8, {Code::kFp8Direct}, kScale},
      {kFp8, {Code::kFp8Direct}, kScale, /*fast_accum=*/true},
      {kFp8, {Code::kInt4ToFp8, Element::kBFloat16}, kScale},
      {kFp8, {Code::kInt4ToFp8, Element::kBFloat16}, kScale, /*fast_accum=*/true},
      {kFp8, {Code::kFp8Direct, Element::kFloat32}, TokenParameters::kScaleForEachRecord},
      {kFp8, {Code::kFp8Direct}, TokenParameters::kScaleForEachRecord},
      {kFp8, {Code::kFp8Direct, Element::kFloat16}, kScale},
      {kFp8, {Code::kInt4ToFp8}, kScale},
      {kInt8, {Code::kInt8Direct, Element::kFloat32}, kScale},
      {kInt8, {Code::kInt8Direct}, TokenParameters::kScaleAndZeroPoint},
      {kInt8,
       {Code::kInt4ToInt8, Element::kNone, Element::kUInt8},
       TokenParameters::kScaleAndZeroPoint},
      {Element::kFloat16,
       {Code::kInt8, Element::kBFloat16, Element::kUInt8, 4},
       kScale},  // Widened.
  };
  for (const int slots : {8, 4, 2, 1}) {
    all.push_back({kInt8, {Code::kInt4ToInt8, Element::kFloat16, Element::kNone, slots}, kScale});
    all.push_back({kInt8, {Code::kInt4ToInt8, Element::kFloat32, Element::kUInt8, slots}, kScale});
  }
  all.push_back(
      {kInt8, squeezed(3, {Code::kInt4ToInt8, Element::kFloat16, Element::kUInt8, 4}), kScale});
  all.push_back({kInt8, squeezed(5, {Code::kInt8ToInt8, Element::kBFloat16}), kScale});
  all.push_back({kFp8, squeezed(2, {Code::kInt4ToFp8, Element::kBFloat16}), kScale});
  return all;
}

// The first kUsualSparse are timed too.
constexpr std::size_t kUsualSparse = 4;

std::vector<Operands> sparse_operands() {
  constexpr Element kNone = Element::kNone;
  constexpr Element kFp8 = Element::kFloat8E4M3;
  constexpr TokenParameters kScale = TokenParameters::kScale;
  return {
      {.format = {Code::kInt4, Element::kBFloat16, kNone, 1, true}},
      {.format = {Code::kInt8, Element::kBFloat16, kNone, 1, true}},
      {kFp8, {Code::kFp8Direct, kNone, kNone, 1, true}, kScale},
      {Element::kInt8, {Code::kInt8Direct, kNone, kNone, 1, true}, kScale},
      {.x = kFp8, .format = {Code::kFp8Direct}, .token_parameters = kScale, .x_is_pruned = true},
      {.format = {Code::kInt4, Element::kFloat32, Element::kUInt8, 8, true}},
      {.format = {Code::kFp8, kNone, kNone, 1, true}},
      {Element::kInt8, {Code::kInt4ToInt8, Element::kFloat16, kNone, 4, true}, kScale},
      {kFp8, {Code::kInt4ToFp8, Element::kBFloat16, kNone, 1, true}, kScale},
      {kFp8,
       {Code::kFp8Direct, Element::kFloat32, kNone, 1, true},
       TokenParameters::kScaleForEachRecord},
  };
}

// Other libraries' layouts. Their x and y are bf16 unless they say otherwise.
std::vector<Operands> foreign_operands() {
  using enum Element;
  using enum layout::Order;
  constexpr TokenParameters kScale = TokenParameters::kScale;
  return {
      {.format = {Code::kInt4, kBFloat16, kNone, 1, false, kMarlin}},
      {.x = kFloat16, .format = {Code::kInt4, kFloat16, kNone, 1, true, kMarlin}, .y = kFloat16},
      {kInt8, {Code::kInt4ToInt8, kFloat16, kNone, 1, false, kMarlin}, kScale, false, kFloat16},
      {kInt8, {Code::kInt4ToInt8, kNone, kNone, 1, false, kRows}, kScale},
      {kFloat8E4M3, {Code::kFp8Direct, kNone, kNone, 1, true, kRows}, kScale},
      {.format = {Code::kInt8, kBFloat16, kUInt8, 0, false, kMarlin}},
      {.x = kFloat16, .format = {Code::kInt4, kFloat16, kUInt8, 4, false, kMarlin}, .y = kFloat16},
      {.format = {Code::kInt8, kNone, kBFloat16, 1, false, kMarlin}},
      {.format = {Code::kFp8, kNone, kNone, 1, false, kMarlin}},
      {kInt8, {Code::kInt4ToInt8, kNone, kNone, 1, false, kMarlin}, kScale, false, kFloat16},
  };
}

std::vector<Operands> float_operands() {
  std::vector<Operands> all;
  for (const layout::RecordFormat& format : all_formats()) all.push_back({.format = format});
  return all;
}

// Takes `count` of them in turn, each time with another tiling, type and epilogue.
void add_sample(std::span<const Operands> all, const Architecture& architecture, std::size_t count,
                std::vector<KernelSource>& sources) {
  std::mt19937 random(architecture.capability);
  for (std::size_t turn = 0; turn < count; ++turn) {
    Operands operands = all[turn % all.size()];
    if (!is_foreign(operands.format)) {
      operands.y = random() % 2 == 0 ? Element::kFloat16 : Element::kBFloat16;
      if (operands.token_parameters == TokenParameters::kNone) operands.x = operands.y;
      operands.activation = static_cast<layout::Activation>(random() % 8);
      const auto role = random() % 4;
      operands.is_grouped = role == 0;
      operands.adds_residual = role == 1;
      operands.follows_norm = role == 2 && operands.token_parameters == TokenParameters::kNone;
    }
    operands.y_alignment = std::array{16, 16, 4, 2}.at(random() % 4);
    const auto tilings = tilings_for(operands, architecture);
    // From the largest down, since those are the shortest of registers.
    const std::size_t rank = (turn % all.size() + turn / all.size()) % tilings.size();
    sources.push_back(
        linear_source(operands, tilings.rbegin()[static_cast<std::ptrdiff_t>(rank)], architecture));
  }
}

void add_those(const Operands& operands, const Architecture& architecture,
               std::vector<KernelSource>& sources, auto is_wanted) {
  for (const layout::Tiling& tiling : tilings_for(operands, architecture)) {
    if (is_wanted(tiling)) sources.push_back(linear_source(operands, tiling, architecture));
  }
}

void add_helpers(const Architecture& architecture, std::vector<KernelSource>& sources) {
  using layout::TokenCode;
  for (const layout::Quantizer& quantizer : std::initializer_list<layout::Quantizer>{
           {},
           {.source = Element::kNone, .unpacks = true},
           {.normalizes = true},
           {.code = TokenCode::kFp8,
            .parameters = TokenParameters::kScaleForEachRecord,
            .is_regular = false,
            .normalizes = true},
           {.code = TokenCode::kFp8, .squared_relu = true, .pruning = layout::Pruning::kCompresses},
           {.code = TokenCode::kFp8, .pruning = layout::Pruning::kZeroes},
           {.code = TokenCode::kFp8, .parameters = TokenParameters::kScaleForEachRecord},
           {.code = TokenCode::kFp8,
            .parameters = TokenParameters::kScaleForEachRecord,
            .gathers = true},
           {.source = Element::kFloat16,
            .parameters = TokenParameters::kScaleAndZeroPoint,
            .is_static = true,
            .widens = true,
            .is_regular = false},
           {.source = Element::kNone,
            .code = TokenCode::kFp8,
            .widens = true,
            .is_regular = false}}) {
    sources.push_back(quantize_source(quantizer, architecture));
  }
  sources.insert(
      sources.end(),
      {normalize_source(Element::kBFloat16, /*is_regular=*/true, architecture),
       normalize_source(Element::kFloat16, /*is_regular=*/false, architecture),
       embedding_source({.scale = Element::kBFloat16, .zero_point = Element::kUInt8, .slots = 4},
                        Element::kFloat16, architecture),
       embedding_source({.code = Code::kInt8Direct}, Element::kFloat32, architecture),
       embedding_source({Code::kInt8, Element::kFloat32, Element::kFloat32}, Element::kBFloat16,
                        architecture),
       embedding_source(kFileFormats[0], Element::kFloat16, architecture),
       embedding_source(kFileFormats[3], Element::kFloat16, architecture),
       route_source(architecture), gather_source(/*is_regular=*/true, architecture),
       gather_source(/*is_regular=*/false, architecture), combine_source({}, architecture),
       combine_source({.y_alignment = 2}, architecture)});
}

// Every code, dense and sparse, with every type of scales and of zero points among them.
void add_expanders(const Architecture& architecture, std::vector<KernelSource>& sources) {
  for (const layout::RecordFormat& format : std::initializer_list<layout::RecordFormat>{
           {Code::kInt4, Element::kBFloat16},
           {Code::kInt4, Element::kFloat16, Element::kUInt8, 4, /*is_sparse=*/true},
           {Code::kInt8, Element::kFloat32, Element::kFloat32, 8},
           {Code::kFp4, Element::kFloat8E4M3, Element::kNone, 8},
           {Code::kFp4, Element::kFloat8E8M0, Element::kNone, 4},
           {Code::kFp8},
           {Code::kInt4ToInt8, Element::kNone, Element::kUInt8},
           {Code::kInt4ToFp8, Element::kBFloat16},
           {Code::kInt8Direct},
           squeezed(5, {Code::kInt8ToInt8}),
           kFileFormats[1],
           kFileFormats[2],
           {Code::kFp8Direct, Element::kFloat32, Element::kNone, 1, /*is_sparse=*/true}}) {
    const Element type = sources.size() % 2 == 0 ? Element::kFloat16 : Element::kBFloat16;
    sources.push_back(expand_source(format, type, architecture));
  }
}

// Only NVRTC can tell that a code has no decoder, so none may be left out of the samples.
TEST(KernelSamples, HaveEveryCode) {
  std::vector<Operands> all = float_operands();
  std::ranges::copy(quantized_operands(), std::back_inserter(all));
  for (int number = 0; bits_of(static_cast<Code>(number)) != 0; ++number) {
    const auto has_it = [=](const Operands& each) {
      return each.format.code == static_cast<Code>(number);
    };
    EXPECT_TRUE(std::ranges::any_of(all, has_it)) << "code " << number;
  }
}

}  // namespace

std::vector<KernelSource> sources_to_compile() {
  const char* const variable = std::getenv("NEEDLEFISH_COMPILE_DEPTH");
  const std::size_t depth = variable != nullptr ? std::stoul(variable) : 0;
  const Operands usual{.format = {.scale = Element::kBFloat16}};
  const std::vector<Operands> floats = float_operands();
  const std::vector<Operands> quantized = quantized_operands();
  const std::vector<Operands> sparse = sparse_operands();
  const std::vector<Operands> foreign = foreign_operands();
  std::vector<KernelSource> sources;
  for (const std::string_view name : {"sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"}) {
    const Architecture architecture = architecture_named(name);
    sources.push_back(prepare_source(architecture));
    sources.push_back(add_parts_source(usual, layout::Scaling::kInWeights, architecture));
    const bool in_full = depth > 0 || name == "sm_80" || name == "sm_90";
    const auto tilings = tilings_for(usual, architecture);
    for (std::size_t i = 0; i < tilings.size(); ++i) {
      if (in_full || (tilings.size() - i + architecture.capability / 3) % 4 == 0) {
        sources.push_back(linear_source(usual, tilings[i], architecture));
      }
    }
    const std::size_t rounds = std::max<std::size_t>(depth, 1);
    add_sample(floats, architecture, in_full ? rounds * floats.size() : 8, sources);
    add_sample(quantized, architecture, in_full ? rounds * quantized.size() : kUsualQuantized,
               sources);
    add_sample(sparse, architecture, in_full ? 2 * rounds * sparse.size() : kUsualSparse, sources);
    add_sample(foreign, architecture, in_full ? rounds * foreign.size() : 1, sources);
    if (in_full) add_helpers(architecture, sources);
    if (in_full) add_expanders(architecture, sources);
  }
  // The samples seldom meet these.
  const Architecture hopper = architecture_named("sm_90");
  for (const Operands& operands : std::span(quantized).first(kUsualQuantized)) {
    add_those(operands, hopper, sources, [&](const layout::Tiling& tiling) {
      return tiling.swaps || pass_columns(tiling, operands) < accumulator_columns(tiling);
    });
  }
  Operands first_layer = quantized[kUsualQuantized - 1];
  first_layer.activation = layout::Activation::kSwiglu;
  first_layer.is_grouped = first_layer.quantizes_y = true;
  add_those(first_layer, hopper, sources,
            [&](const auto& tiling) { return can_quantize_y(tiling, first_layer); });
  Operands last_layer = quantized[kUsualQuantized - 1];
  last_layer.adds_residual = true;
  add_those(last_layer, hopper, sources, [](const auto& tiling) { return tiling.swaps; });
  add_those(sparse[kUsualSparse], hopper, sources, [](const auto& tiling) { return tiling.swaps; });
  add_those({.format = usual.format, .activation = layout::Activation::kSwiglu}, hopper, sources,
            [](const auto& tiling) { return tiling.loop == layout::MainLoop::kSmallM; });
  return sources;
}

}  // namespace needlefish::cuda
