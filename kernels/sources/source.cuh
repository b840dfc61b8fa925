// A source is all that a main loop knows of how a weight is stored: in our own layout, or in
// another library's. Each source provides the following.
//
//   Fetching a record into shared memory
//     Maps, prefetch(maps)             the kernel's TMA descriptors, and a hint to load them
//     kFetchedBytes, fetch(...)        one thread asks TMA for a strip's next records
//     Copier<kThreads>                 several threads copy them with cp.async
//   Reading it there
//     View                             finds a lane's codes, scales and metadata in the record
//     Decoder<kScaling>                turns those into A fragments, as described below
//     descriptor(record), kStepOffset  let wgmma read codes that need no decoding
//   Finishing
//     order_channels(accumulators)     gives each lane two adjacent channels
//     load_channel_scales(...)         starts to load those channels' scales
//     channel_scales(loaded)           turns what was loaded into floats
//     scale_and_add(...)               applies the scales and the bias to an accumulator
//
// A decoder provides these functions.
//
//   start(args, channel, expert)    prepares for a lane's two channels
//   load(view, step, slab)          reads a step of a record; steps must come in order
//   decode(step)                    returns that step's A fragment
//   accumulator_scales()            returns the slot's two scales, with Scaling::kOnAccumulators
//   unit(channel)                   returns the last factor of the even or the odd channel
//
// With Scaling::kByStrip, a main loop gets two decoders, and uses one of them for the whole strip.
// With has_pair_table(), it fills a PairTable first, and calls decode<PairTable>(step).
#pragma once

#include "kernels/decode/accumulators.cuh"
#include "kernels/decode/pair_table.cuh"
#include "kernels/sources/marlin.cuh"
#include "kernels/sources/native.cuh"
#include "kernels/sources/rows.cuh"

namespace needlefish::kernels {

template <Operands kOperands>
using Source = Choose<kOperands.format.order == Order::kNative, NativeSource<kOperands>,
                      Choose<kOperands.format.order == Order::kMarlin, MarlinSource<kOperands>,
                             RowsSource<kOperands>>>;

template <Operands kOperands, Scaling kScaling>
using Decoder = typename Source<kOperands>::template Decoder<kScaling>;

template <Operands kOperands>
using RecordView = typename Source<kOperands>::View;

}  // namespace needlefish::kernels
