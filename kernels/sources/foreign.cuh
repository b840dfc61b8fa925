// The base of the sources for other libraries' weights. Such a record is a box from each of several
// tensors, as layout/foreign.h describes. source.cuh describes each member.
#pragma once

#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/tma.cuh"
#include "layout/foreign.h"

namespace needlefish::kernels {

// Sparse instructions need two positions in order. CUTLASS gives an empty quad metadata of zero, as
// a box has beyond K, and that becomes quad_pattern(0, 1).
NEEDLEFISH_DEVICE u32 with_valid_metadata(u32 bits) { return bits | (~(bits >> 1) & 0x44444444); }

template <RecordFormat kFormat>
class ForeignSource {
 public:
  static constexpr int kFetchedBytes = boxes_bytes(kFormat);
  static constexpr bool kUnrollsFetches = false;  // The boxes' coordinates would spill.

  using Maps = ForeignMaps;

  NEEDLEFISH_DEVICE static void prefetch(const Maps& maps) {
    for_each_box([&](Plane plane, Box) { prefetch_map(maps.planes[static_cast<int>(plane)]); });
  }

  // The TMA descriptors count in words, since a box has at most 256 elements in a row.
  template <int kBlocks, int kMostRecords>
  NEEDLEFISH_DEVICE static void fetch(SharedAddress to, const LinearArguments& args,
                                      const Maps& maps, RecordIndex first, int count,
                                      Barrier barrier) {
#pragma unroll
    for (int i = 0; i < kMostRecords; ++i) {
      if (i > 0 && i >= count) break;
      for_each_box([&](Plane plane, Box box) {
        const auto [row, byte] =
            corner_of(kFormat, plane, first.strip, first.record + i, args.foreign.group_records);
        stream_box<kBlocks>(to + i * record_bytes(kFormat) + box.offset,
                            maps.planes[static_cast<int>(plane)], row, byte >> 2,
                            weight_policy(args.rereads_weights), barrier);
      });
    }
  }

  template <int kThreads>
  class Copier {
   public:
    NEEDLEFISH_DEVICE Copier(const LinearArguments& /*args*/, RecordIndex first, u32 offset,
                             u32 thread)
        : index_(first), offset_(offset), thread_(thread) {}

    NEEDLEFISH_DEVICE void copy(const LinearArguments& args, SharedAddress stage) const {
      for_each_box([&](Plane plane, Box box) {
        const PlaneView& view = args.foreign[plane];
        const BoxCorner corner =
            corner_of(kFormat, plane, index_.strip, index_.record, args.foreign.group_records);
        const u32 row_units = box.row_bytes / 16;
#pragma unroll 1  // Unrolled, its addresses would take the registers of the accumulators.
        for (u32 unit = thread_; unit < box.rows * row_units; unit += kThreads) {
          const int row = unit / row_units;
          const int byte = unit % row_units * 16;
          const bool is_inside =
              corner.row + row < view.rows && corner.byte + byte < view.row_bytes;
          const i64 from = static_cast<i64>(corner.row + row) * view.row_bytes + corner.byte + byte;
          const u32 within = has_row_for_each_channel(kFormat, plane)
                                 ? swizzled_offset<kRowsBoxBytes>(row, byte)
                                 : unit * 16;
          copy_async<Through::kL2>(stage + offset_ + box.offset + within,
                                   view.data + (is_inside ? from : 0), is_inside ? 16 : 0,
                                   /*enabled=*/true);
        }
      });
    }

    NEEDLEFISH_DEVICE void advance(int records) { index_.record += records; }

   private:
    RecordIndex index_;
    u32 offset_;
    u32 thread_;
  };

  // A lane's two channels are apart in these layouts, so pairs of lanes trade one each.
  template <class T, int kChunks>
  NEEDLEFISH_DEVICE static void order_channels(ChunkOf<T> (&accumulators)[kChunks]) {
    if constexpr (!transposes_output(kFormat)) {
      const bool trades_first = trades_first_channel(kFormat, lane_index());
      const auto trade = [&](T& first, T& second) {
        const T other =
            __shfl_xor_sync(~0u, trades_first ? first : second, 2 * lane_channel_gap(kFormat));
        first = trades_first ? other : first;
        second = trades_first ? second : other;
      };
#pragma unroll
      for (ChunkOf<T>& chunk : accumulators) {
        trade(chunk.x, chunk.z);
        trade(chunk.y, chunk.w);
      }
    }
  }

 protected:
  // These weights have no padding, so a column beyond N must not be read.
  NEEDLEFISH_DEVICE static float float_scale(const LinearArguments& args, int column) {
    return column < args.n ? static_cast<const float*>(args.channel_scales)[column] : 0;
  }

 private:
  template <int kPlane = 0, class Visit>
  NEEDLEFISH_DEVICE static void for_each_box(Visit visit) {
    constexpr Box kBox = box_of(kFormat, static_cast<Plane>(kPlane));
    if constexpr (kBox.rows > 0) visit(static_cast<Plane>(kPlane), kBox);
    if constexpr (kPlane + 1 < kPlanes) for_each_box<kPlane + 1>(visit);
  }
};

}  // namespace needlefish::kernels
