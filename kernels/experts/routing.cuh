// The kernels that run before and after the two layers of a block of experts: route(), gather() and
// combine().
#pragma once

#include "kernels/prologue/routes.cuh"
#include "kernels/prologue/source_rows.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/pair.cuh"

namespace needlefish::kernels {

// One block counts each expert's choices. The order among them is left to the atomics: a row's
// result does not depend on its place.
NEEDLEFISH_DEVICE void route(const RoutingArguments& args) {
  constexpr int kThreadExperts = kMostExperts / kRouterThreads;
  constexpr int kBatch = 8;  // Loads are batched, or each would wait for the atomic before it.
  __shared__ int counts[kMostExperts];
  __shared__ int of_warp[kRouterThreads / kLanes];
  int* const own = counts + threadIdx.x * kThreadExperts;
  allow_next_kernel();
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) own[i] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  const int choices = args.x.m * args.routes.choices;
  for (int first = threadIdx.x; first < choices; first += kBatch * kRouterThreads) {
    u64 experts[kBatch];
#pragma unroll
    for (int i = 0, choice = first; i < kBatch; ++i, choice += kRouterThreads) {
      experts[i] = choice < choices ? args.routes.indices[choice] : kElsewhere;
    }
#pragma unroll
    for (int i = 0, choice = first; i < kBatch; ++i, choice += kRouterThreads) {
      if (experts[i] < args.routes.experts)
        args.routes.places[choice] = atomicAdd(counts + experts[i], 1);
    }
  }
  __syncthreads();

  int total = 0;
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) total += own[i];
  int offset = sum_of_earlier_lanes(total);
  const int warp = threadIdx.x / kLanes;
  if (lane_index() == kLanes - 1) of_warp[warp] = offset + total;
  __syncthreads();
  offset += __reduce_add_sync(~0u, lane_index() < warp ? of_warp[lane_index()] : 0);
#pragma unroll
  for (int i = 0, expert = threadIdx.x * kThreadExperts; i < kThreadExperts; ++i, ++expert) {
    offset += own[i];
    if (expert < args.routes.experts) args.routes.offsets[expert] = offset;
  }
}

// A warp copies a token to the row of one of its choices. kIsRegular is as in Quantizer.
template <bool kIsRegular>
NEEDLEFISH_DEVICE void gather(const RoutingArguments& args) {
  const int choice = blockIdx.x * (kHelperThreads / kLanes) + threadIdx.x / kLanes;
  // The wait comes first, so that both layers may read offsets and weights as soon as they start.
  wait_for_previous_kernel();
  allow_next_kernel();
  if (choice >= args.x.m * args.routes.choices) return;
  const int row = row_of_choice(args.routes, choice);
  if (lane_index() == 0) args.routes.rows[choice] = row;
  if (row < 0) return;

  constexpr int kBatch = kIsRegular ? 8 : 1;
  const u16* const x = row_of<u16>(args.x, choice / args.routes.choices);
  auto* const gathered = reinterpret_cast<uint4*>(args.gathered + row * args.gathered_pitch);
  for (int first = lane_index(); first < args.x.vectors; first += kBatch * kLanes) {
    uint4 vectors[kBatch];
#pragma unroll
    for (int i = 0, vector = first; i < kBatch; ++i, vector += kLanes) {
      if (vector >= args.x.vectors) continue;
      vectors[i] = kIsRegular ? reinterpret_cast<const uint4*>(x)[vector]
                              : gather_vector(args.x, vector, [&](int column) {
                                  return x[column * args.x.column_stride];
                                });
    }
#pragma unroll
    for (int i = 0, vector = first; i < kBatch; ++i, vector += kLanes) {
      if (vector < args.x.vectors) gathered[vector] = vectors[i];
    }
  }
}

NEEDLEFISH_DEVICE float weight_of(const RoutingArguments& args, i64 token, int choice) {
  const i64 index = token * args.weights_row_stride + choice * args.weights_column_stride;
  if (args.weights_type == Element::kFloat32) return static_cast<const float*>(args.weights)[index];
  const u32 bits = static_cast<const u16*>(args.weights)[index];
  return args.weights_type == Element::kFloat16 ? Pair<Element::kFloat16>{bits}.get(0)
                                                : Pair<Element::kBFloat16>{bits}.get(0);
}

// A block adds up a token's rows, in the order of its choices, for kColumns columns a thread.
template <Element kType, int kColumns>
NEEDLEFISH_DEVICE void combine(const RoutingArguments& args) {
  static_assert(kColumns == 1 || kColumns == kPrepareVector);
  constexpr int kBatch = 8;
  const i64 token = blockIdx.x;
  allow_next_kernel();
  wait_for_previous_kernel();
  for (int first_column = 0; first_column < args.n; first_column += kHelperThreads * kColumns) {
    const int column = first_column + threadIdx.x * kColumns;
    float accumulators[larger(kColumns, 2)] = {};
    for (int first = 0; first < args.routes.choices; first += kBatch) {
      // Each of the first lanes reads one choice for all.
      const int choice = first + lane_index();
      const bool has_choice = lane_index() < kBatch && choice < args.routes.choices;
      const int own_row =
          has_choice ? args.routes.rows[token * args.routes.choices + choice] : kElsewhere;
      const float own_weight = has_choice ? weight_of(args, token, choice) : 0;
      Words<16> values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const i64 row = __shfl_sync(~0u, own_row, i);
        const u16* const from = args.outputs + row * args.n + column;
        const bool exists = row >= 0 && column < args.n;
        values[i] = kColumns > 1 ? load_past_l1(from, exists, streaming_policy())
                                 : Words<16>{exists ? *from : 0u};
      }
      const float absent_weight = own_row == kBadIndex ? not_a_number() : 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = __shfl_sync(~0u, own_row >= 0 ? own_weight : absent_weight, i);
#pragma unroll
        for (int j = 0; j < kColumns; ++j) {
          accumulators[j] =
              fmaf(weight, Pair<kType>{values[i].word[j / 2]}.get(j % 2), accumulators[j]);
        }
      }
    }
    if (column >= args.n) continue;
    const auto pair = [&](int i) {
      return Pair<kType>::round(accumulators[2 * i], accumulators[2 * i + 1]).bits;
    };
    u16* const y = args.y + token * args.n + column;
    if constexpr (kColumns > 1) {
      *reinterpret_cast<uint4*>(y) = {pair(0), pair(1), pair(2), pair(3)};
    } else {
      *y = pair(0);
    }
  }
}

}  // namespace needlefish::kernels
