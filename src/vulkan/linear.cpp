#include "vulkan/linear.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "core/errors.h"
#include "core/integers.h"
#include "core/scales.h"
#include "core/token_code.h"
#include "vulkan/packed_layout.h"

namespace needlefish::vulkan {
namespace {

constexpr std::int64_t kGridBytes = sizeof(shader::Grid);

std::int64_t aligned(std::int64_t bytes) {
  return divide_up(bytes, kBindingAlignment) * kBindingAlignment;
}

// Whole words, from `offset` on. An operand that was left out stays so.
BufferRange part_of(const BufferRange& range, std::int64_t offset, std::int64_t bytes) {
  if (!is_given(range) || bytes == 0) return {};
  return {range.buffer, range.offset + offset, static_cast<VkDeviceSize>(divide_up(bytes, 4) * 4)};
}

struct Function {
  std::uint32_t number;
  float gate_limit = std::numeric_limits<float>::infinity();
};

Function function_of(Activation activation) {
  // clang-format off
  switch (activation) {
    case Activation::kNone:          return {shader::kIdentity};
    case Activation::kRelu:          return {shader::kRelu};
    case Activation::kRelu2:         return {shader::kSquaredRelu};
    case Activation::kSilu:
    case Activation::kSwiglu:        return {shader::kSilu};
    case Activation::kGelu:
    case Activation::kGeglu:         return {shader::kGelu};
    case Activation::kGegluTanh:     return {shader::kGeluTanh};
    case Activation::kSwigluClamped: return {shader::kSteepSilu, 7};
    case Activation::kSwigluLimit10: return {shader::kSilu, 10};
  }
  // clang-format on
  refuse("linear: the activation must be an Activation, got the number ",
         static_cast<int>(activation));
}

std::uint32_t preparation_of(const Call& call) {
  const Scheme& scheme = call.layout.info.scheme;
  if (call.pt2e) return is_given(call.pt2e->grids) ? shader::kGivenGrid : shader::kPt2eRange;
  if (!quantizes_activations(scheme)) return shader::kKeepFloats;
  if (scheme.static_activations) return shader::kStoredGrid;
  return scheme.activation_zero_points ? shader::kAsymmetricRange : shader::kSymmetricRange;
}

// How a call is cut up to fit the device's limits, and where its scratch memory lies.
class Plan {
 public:
  // The call has rows, and has passed check_options.
  Plan(const Call& call, const DeviceTraits& device)
      : call_(call),
        device_(device),
        panel_(call.layout),
        is_int8_(quantizes_activations(call.layout.info.scheme)) {
    const Product product{call.layout, call.type, call.rows};
    tiling_ = call.tiling ? *call.tiling : choose_tiling(product, device);
    require(can_run(tiling_, product, device),
            "linear: the tiling must suit the layer and the device, got ", tiling_);
    const std::int64_t loop_runs = std::int64_t{tiling_.stage_runs} * tiling_.depth;
    part_runs_ = divide_up(divide_up(panel_.runs, tiling_.parts), loop_runs) * loop_runs;
    parts_ = divide_up(panel_.runs, part_runs_);

    const std::int64_t positions = panel_.runs * shader::kRunInputs;
    if (is_int8_ || call.norm || positions != call.layout.info.k ||
        panel_.group_positions != panel_.group_columns) {
      prepared_row_bytes_ = positions * (is_int8_ ? 1 : size_of(call.type));
    }
    if (parts_ > 1) sums_row_bytes_ = parts_ * divide_up(call.layout.info.n, 4) * 16;
    batch_rows_ = choose_batch_rows();
    bound_panels_ = std::min(device.most_bound_bytes / panel_.panel_bytes,
                             device.most_workgroups * tiling_.channels / shader::kPanelChannels);
    require(bound_panels_ > 0, "linear: the device binds at most ", device.most_bound_bytes,
            " bytes, got a weight whose panels each have ", panel_.panel_bytes);
    tokens_at_ = aligned(batch_rows_ * prepared_row_bytes_);
    sums_at_ = tokens_at_ + (is_int8_ ? aligned(batch_rows_ * kGridBytes) : 0);
  }

  [[nodiscard]] std::int64_t scratch_bytes() const {
    return sums_at_ + batch_rows_ * sums_row_bytes_;
  }

  void compile(Pipelines& pipelines) const { pipelines.get(product_variant()); }

  void record(Commands& commands) const {
    for (std::int64_t first = 0; first < call_.rows; first += batch_rows_) {
      record_batch(commands, first, std::min(batch_rows_, call_.rows - first));
    }
  }

 private:
  // As many as one binding and one dispatch can hold. Each batch must start at an aligned offset.
  [[nodiscard]] std::int64_t choose_batch_rows() const {
    const std::int64_t widest = std::max({call_.x_row_bytes(), call_.residual_row_bytes(),
                                          prepared_row_bytes_, sums_row_bytes_, kGridBytes});
    const std::int64_t most = std::min(device_.most_bound_bytes / widest, device_.most_workgroups);
    if (call_.rows <= most) return call_.rows;
    const std::int64_t alignment = std::max<std::int64_t>(device_.offset_alignment, 4);
    std::int64_t common = std::gcd(alignment, std::gcd(call_.x_row_bytes(), call_.y_row_bytes()));
    if (call_.pt2e) common = std::gcd(common, kGridBytes);
    const std::int64_t step = alignment / common;
    require(most >= step, "linear: the device binds at most ", device_.most_bound_bytes,
            " bytes, got a layer that needs ", step, " rows of ", widest, " together");
    return most / step * step;
  }

  [[nodiscard]] shader::Parameters parameters_for(std::int64_t rows) const {
    const auto word = [](std::int64_t value) { return static_cast<std::uint32_t>(value); };
    const Pt2eOptions pt2e = call_.pt2e.value_or(Pt2eOptions{});
    const OutputScale output = pt2e.output_scale.value_or(OutputScale{});
    const Function function = function_of(call_.activation);
    return {.rows = word(rows),
            .n = word(call_.layout.info.n),
            .k = word(call_.layout.info.k),
            .runs = word(panel_.runs),
            .part_runs = word(part_runs_),
            .parts = word(parts_),
            .panel_words = word(panel_.panel_bytes / 4),
            .scales_at = word(panel_.scales_at / 4),
            .zero_points_at = word(panel_.zero_points_at / 4),
            .units_at = word(panel_.units_at / 4),
            .input_grid_at = word(panel_.input_grid_at / 4),
            .slot_shift = word(panel_.slot_shift),
            .group_columns = word(panel_.group_columns),
            .group_positions = word(panel_.group_positions),
            .options = (is_given(call_.bias) ? shader::kHasBias : 0) |
                       (call_.norm ? shader::kHasNorm : 0) |
                       (is_given(call_.residual) ? shader::kHasResidual : 0) |
                       (is_gated(call_.activation) ? shader::kIsGated : 0) |
                       (pt2e.output_scale ? shader::kRoundsToInt8 : 0),
            .x_type = call_.x_type(),
            .float_type = static_cast<std::uint32_t>(call_.type),
            .y_type = call_.y_type(),
            .preparation = preparation_of(call_),
            .epsilon = call_.norm ? call_.norm->epsilon : 0,
            .function = function.number,
            .gate_limit = function.gate_limit,
            .y_scale = output.scale,
            .y_inverse_scale = 1 / output.scale,
            .y_zero_point = output.zero_point,
            .one = 1};
  }

  [[nodiscard]] Shader product_shader() const {
    if (tiling_.kernel == Kernel::kMatrix) return Shader::kMatrix;
    const bool is_tiled = tiling_.kernel == Kernel::kTiled;
    if (!is_int8_) return is_tiled ? Shader::kTiled : Shader::kFewRows;
    if (device_.has_dot_product) return is_tiled ? Shader::kTiledDot : Shader::kFewRowsDot;
    return is_tiled ? Shader::kTiledInt8 : Shader::kFewRowsInt8;
  }

  [[nodiscard]] Variant product_variant() const {
    const WeightInfo& info = call_.layout.info;
    const Fragment fragment = device_.fragment.value_or(Fragment{});
    Variant variant{product_shader()};
    auto& constants = variant.constants;
    constants[shader::kThreadsId] = count_threads(tiling_, device_);
    constants[shader::kWeightBitsId] = panel_.bits;
    constants[shader::kScaleTypeId] = static_cast<std::uint32_t>(float_type_of(info.scale_type));
    constants[shader::kHasZeroPointsId] = info.scheme.zero_points == ZeroPoints::kNone ? 0 : 1;
    constants[shader::kPiecesId] = std::max(shader::kRunInputs >> panel_.slot_shift, 1U);
    constants[shader::kXTypeId] = is_int8_ ? shader::kInt8 : call_.x_type();
    constants[shader::kTileRowsId] = tiling_.rows;
    constants[shader::kTileChannelsId] = tiling_.channels;
    constants[shader::kWorkerRowsId] = tiling_.worker_rows;
    constants[shader::kWorkerChannelsId] = tiling_.worker_channels;
    constants[shader::kStageRunsId] = tiling_.stage_runs;
    constants[shader::kDepthId] = tiling_.depth;
    constants[shader::kFragmentRowsId] = fragment.rows;
    constants[shader::kFragmentChannelsId] = fragment.channels;
    constants[shader::kFragmentInputsId] = fragment.inputs;
    return variant;
  }

  // The other two shaders have one pipeline each, for all layers.
  [[nodiscard]] Variant helper_variant(Shader helper) const {
    Variant variant{helper};
    variant.constants[shader::kThreadsId] = std::bit_floor(std::min(device_.most_threads, 256U));
    return variant;
  }

  void record_batch(Commands& commands, std::int64_t first_row, std::int64_t rows) const {
    const WeightInfo& info = call_.layout.info;
    const Pt2eOptions pt2e = call_.pt2e.value_or(Pt2eOptions{});
    const auto rows_of = [&](const BufferRange& range, std::int64_t row_bytes) {
      return part_of(range, first_row * row_bytes, rows * row_bytes);
    };
    const BufferRange y = rows_of(call_.y, call_.y_row_bytes());
    const BufferRange sums = part_of(call_.scratch, sums_at_, rows * sums_row_bytes_);
    shader::Parameters parameters = parameters_for(rows);
    Bindings bindings{};
    bindings[shader::kInputBinding] = rows_of(call_.x, call_.x_row_bytes());
    bindings[shader::kTokensBinding] =
        part_of(call_.scratch, tokens_at_, is_int8_ ? rows * kGridBytes : 0);

    if (prepared_row_bytes_ > 0) {
      bindings[shader::kWeightBinding] = part_of(call_.weight, 0, panel_.panel_bytes);
      bindings[shader::kOutputBinding] = part_of(call_.scratch, 0, rows * prepared_row_bytes_);
      if (call_.norm)
        bindings[shader::kVectorBinding] =
            part_of(call_.norm->weight, 0, info.k * size_of(call_.type));
      bindings[shader::kGridsBinding] = rows_of(pt2e.grids, kGridBytes);
      commands.dispatch(helper_variant(Shader::kPrepare), bindings, parameters, {rows});
      bindings[shader::kInputBinding] = bindings[shader::kOutputBinding];
    }

    bindings[shader::kOutputBinding] = parts_ > 1 ? sums : y;
    bindings[shader::kVectorBinding] = part_of(call_.bias, 0, info.n * size_of(call_.type));
    bindings[shader::kResidualBinding] = rows_of(call_.residual, call_.residual_row_bytes());
    bindings[shader::kStatusBinding] = part_of(pt2e.status, 0, 4);
    const Variant product = product_variant();
    for (std::int64_t first = 0; first < panel_.panels; first += bound_panels_) {
      const std::int64_t panels = std::min(bound_panels_, panel_.panels - first);
      parameters.first_channel = first * shader::kPanelChannels;
      parameters.channels =
          std::min(panels * shader::kPanelChannels, info.n - parameters.first_channel);
      bindings[shader::kWeightBinding] =
          part_of(call_.weight, first * panel_.panel_bytes, panels * panel_.panel_bytes);
      commands.dispatch(product, bindings, parameters,
                        {divide_up(rows, tiling_.rows),
                         divide_up(parameters.channels, tiling_.channels), parts_});
    }

    if (parts_ > 1) {
      bindings[shader::kInputBinding] = sums;
      bindings[shader::kOutputBinding] = y;
      const Variant adder = helper_variant(Shader::kAddParts);
      commands.dispatch(adder, bindings, parameters,
                        {divide_up(info.n, 4 * adder.constants[shader::kThreadsId]), rows});
    }
  }

  const Call& call_;
  const DeviceTraits& device_;
  PanelLayout panel_;
  bool is_int8_;
  Tiling tiling_{};
  std::int64_t part_runs_;
  std::int64_t parts_;
  std::int64_t prepared_row_bytes_ = 0;  // Zero if the product reads x where it is.
  std::int64_t sums_row_bytes_ = 0;      // Zero if the product writes y.
  std::int64_t batch_rows_;
  std::int64_t bound_panels_;
  std::int64_t tokens_at_;  // In the scratch memory, after the prepared x.
  std::int64_t sums_at_;
};

}  // namespace

std::int64_t scratch_bytes(const Call& call, const DeviceTraits& device) {
  check_options(call);
  return call.rows == 0 ? 0 : Plan(call, device).scratch_bytes();
}

void compile_product(Pipelines& pipelines, const Call& call) {
  check_options(call);
  if (call.rows > 0) Plan(call, pipelines.driver.traits).compile(pipelines);
}

void record_linear(Commands& commands, const Call& call) {
  check_options(call);
  if (call.rows == 0) return;
  const Plan plan(call, commands.traits());
  check_buffers(call, plan.scratch_bytes(), commands.traits());
  plan.record(commands);
}

}  // namespace needlefish::vulkan
