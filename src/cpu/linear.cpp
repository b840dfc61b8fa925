// Blocking and threading, for every product and instruction set.
//
// Rows of x are taken in passes. A pass first prepares its rows, in the weight's order of columns.
// Threads then share out blocks of y, each a band of rows by one panel. One thread sums a block
// over all of K, so the bits do not depend on how many threads there are.
#include "needlefish/linear.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <functional>
#include <memory>
#include <numbers>
#include <span>
#include <vector>

#include "core/errors.h"
#include "core/float_bits.h"
#include "core/integers.h"
#include "core/parallel.h"
#include "cpu/backend.h"
#include "cpu/instruction_sets.h"
#include "cpu/packed_layout.h"
#include "cpu/product.h"
#include "cpu/tokens.h"

namespace needlefish::cpu {
namespace {

// Below this, waking threads costs more than it saves.
constexpr std::int64_t kLeastParallelProducts = std::int64_t{1} << 17;

// A vector that straddles two cache lines is slow to store.
struct alignas(kCacheLine) RowSums {
  std::array<float, kPanelChannels> values;
};

// Parts `begin` to `end` of `count` rows, cut into parts of `size`.
Range parts_of(std::int64_t count, std::int64_t size, std::int64_t begin, std::int64_t end) {
  return {begin * size, std::min(end * size, count) - begin * size};
}

// NaN passes through each.
void activate(std::span<float> values, Activation activation) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      for (float& value : values) value = value < 0 ? 0 : value;
      break;
    case Activation::kSilu:
      for (float& value : values) value /= 1 + std::exp(-value);
      break;
    case Activation::kGelu:
      for (float& value : values) {
        value = 0.5F * value * std::erfc(-value / std::numbers::sqrt2_v<float>);
      }
  }
}

class Schedule {
 public:
  Schedule(const LinearCall& call, Product& product)
      : call_(call),
        product_(product),
        blocking_(product.blocking()),
        sections_(call.weight.layout),
        token_scales_(std::min(call.x.rows, blocking_.pass), 1) {}

  void run(const ParallelFor& threads) {
    const ParallelFor this_thread;
    const std::int64_t together = blocking_.prepared_together;
    for (std::int64_t index = 0; index < divide_up(call_.x.rows, blocking_.pass); ++index) {
      pass_ = part_of({0, call_.x.rows}, blocking_.pass, index);
      const std::int64_t inputs = pass_.count * sections_.positions;
      run_parallel(inputs < kLeastParallelInputs ? this_thread : threads,
                   divide_up(pass_.count, together), [&](std::int64_t begin, std::int64_t end) {
                     product_.prepare(pass_.first, parts_of(pass_.count, together, begin, end),
                                      token_scales_);
                   });
      const std::int64_t products = inputs * sections_.panels * kPanelChannels;
      share_blocks(products < kLeastParallelProducts ? this_thread : threads);
    }
  }

 private:
  [[nodiscard]] std::int64_t bands() const { return divide_up(pass_.count, blocking_.band); }

  // Bands differ by a tile at most, so that equal numbers of blocks are equal work.
  [[nodiscard]] Range rows_of(std::int64_t band) const {
    const std::int64_t tiles = divide_up(pass_.count, blocking_.tile);
    return parts_of(pass_.count, blocking_.tile, divide_up(band * tiles, bands()),
                    divide_up((band + 1) * tiles, bands()));
  }

  // Cores differ in speed, so a thread's range says only how large its portions should be.
  void share_blocks(const ParallelFor& threads) const {
    constexpr std::int64_t kPortions = 16;
    const std::int64_t blocks = bands() * sections_.panels;
    const std::int64_t together = pass_.count == 1 ? product_.panels_at_once(1, kMostStreams) : 1;
    std::atomic<std::int64_t> taken = 0;
    run_parallel(threads, blocks, [&](std::int64_t begin, std::int64_t end) {
      const std::int64_t size =
          std::min(divide_up(end - begin, kPortions * together) * together, end - begin);
      for (std::int64_t first = 0; (first = taken.fetch_add(size)) < blocks;) {
        compute_blocks(first, std::min(first + size, blocks));
      }
    });
  }

  // Blocks are numbered along each band in turn.
  void compute_blocks(std::int64_t block, std::int64_t end) const {
    std::vector<RowSums> sums;  // [panels][rows]
    while (block < end) {
      const Range rows = rows_of(block / sections_.panels);
      const std::int64_t first_panel = block % sections_.panels;
      const std::int64_t left = std::min(end - block, sections_.panels - first_panel);
      const Range panels{first_panel, product_.panels_at_once(rows.count, left)};
      sums.assign(panels.count * rows.count, {});
      product_.multiply(rows, panels, reinterpret_cast<float*>(sums.data()));
      for (std::int64_t i = 0; i < panels.count; ++i) {
        finish(rows, panels.first + i, &sums[i * rows.count]);
      }
      block += panels.count;
    }
  }

  void apply_channel_scales(std::int64_t first_channel, std::span<float> sums) const {
    const ChannelScales use = call_.weight.layout.info.channel_scales;
    if (use == ChannelScales::kNone) return;
    const float* const scales =
        reinterpret_cast<const float*>(&call_.weight.bytes[sections_.channel_scales]) +
        first_channel;
    if (use == ChannelScales::kDivide) {
      std::transform(sums.begin(), sums.end(), scales, sums.begin(), std::divides());
    } else {
      std::transform(sums.begin(), sums.end(), scales, sums.begin(), std::multiplies());
    }
  }

  void finish(Range rows, std::int64_t panel, RowSums* sums) const {
    const Range channels = part_of({0, call_.weight.layout.info.n}, kPanelChannels, panel);
    std::array<float, kPanelChannels> bias{};
    if (call_.bias != nullptr) {
      load_floats(call_.bias, call_.x.type, channels.first, 1,
                  std::span(bias).first(channels.count));
    }
    for (std::int64_t row = 0; row < rows.count; ++row) {
      const std::span values = std::span(sums[row].values).first(channels.count);
      apply_channel_scales(channels.first, values);
      const float token_scale = token_scales_[rows.first + row];
      for (std::size_t i = 0; i < values.size(); ++i) values[i] = values[i] * token_scale + bias[i];
      activate(values, call_.activation);
      store(pass_.first + rows.first + row, channels.first, values);
    }
  }

  void store(std::int64_t row, std::int64_t first_channel, std::span<const float> values) const {
    const std::int64_t first = row * call_.weight.layout.info.n + first_channel;
    if (!call_.output_scale) return store_floats(call_.y, call_.x.type, first, values);
    int nans = 0;  // With no early exit the loop vectorises.
    for (const float value : values) nans |= static_cast<int>(std::isnan(value));
    require(nans == 0, "linear: an int8 y cannot hold NaN, got one in row ", row);
    encode(values, layout::TokenCode::kInt8, 1 / call_.output_scale->scale,
           call_.output_scale->zero_point,
           {static_cast<std::uint8_t*>(call_.y) + first, values.size()});
  }

  const LinearCall& call_;
  Product& product_;
  RowBlocking blocking_;
  Sections sections_;
  Range pass_{};                     // The rows of x that the product holds.
  std::vector<float> token_scales_;  // [pass rows]
};

std::unique_ptr<Product> make_product(const LinearCall& call, const InstructionSet& set) {
  if (multiplies_integers(call.weight.layout.info.scheme)) return make_integer_product(call, set);
  if (set.bfloat16 != nullptr && suits_bfloat16_product(call))
    return make_bfloat16_product(call, set);
  return make_float_product(call, *set.floats);
}

}  // namespace

void linear(const LinearCall& call, const Context& context, std::string_view instruction_set) {
  const std::unique_ptr<Product> product =
      make_product(call, find_instruction_set(instruction_set));
  Schedule(call, *product).run(context.parallel_for);
}

}  // namespace needlefish::cpu
