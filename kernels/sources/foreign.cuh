// Brings the boxes of a foreign record into shared memory.
#pragma once

#include "kernels/ptx/tma.cuh"
#include "layout/foreign.h"

namespace needlefish::kernels {

template <RecordFormat kFormat>
class Planes {
 public:
  NEEDLEFISH_DEVICE static void prefetch(const ForeignMaps& maps) {
    for_each_box([&](Plane plane, Box) { prefetch_map(maps.planes[static_cast<int>(plane)]); });
  }

  // One thread asks the copy engine for boxes_bytes(). Its maps count words, since a box has at
  // most 256 elements in a row.
  template <int kBlocks>
  NEEDLEFISH_DEVICE static void stream(SharedAddress to, const ForeignWeight& weight,
                                       const ForeignMaps& maps, int strip, int record,
                                       Barrier barrier) {
    for_each_box([&](Plane plane, Box box) {
      const auto [row, byte] = corner_of(kFormat, plane, strip, record, weight.group_records);
      stream_box<kBlocks>(to + box.offset, maps.planes[static_cast<int>(plane)], row, byte >> 2,
                          barrier);
    });
  }

  // kThreads threads do the same with cp.async.
  template <int kThreads>
  NEEDLEFISH_DEVICE static void copy_together(SharedAddress to, const ForeignWeight& weight,
                                              int strip, int record, u32 thread) {
    for_each_box([&](Plane plane, Box box) {
      const PlaneView& view = weight[plane];
      const BoxCorner corner = corner_of(kFormat, plane, strip, record, weight.group_records);
      const u32 row_units = box.row_bytes / 16;
#pragma unroll 1  // Unrolled, its addresses would take the registers of the sums.
      for (u32 unit = thread; unit < box.rows * row_units; unit += kThreads) {
        const int row = unit / row_units;
        const int byte = unit % row_units * 16;
        const bool is_inside = corner.row + row < view.rows && corner.byte + byte < view.row_bytes;
        const i64 from = static_cast<i64>(corner.row + row) * view.row_bytes + corner.byte + byte;
        const u32 place = has_row_for_each_channel(kFormat, plane)
                              ? swizzled_offset<kRowsBoxBytes>(row, byte)
                              : unit * 16;
        copy_async<Through::kL2>(to + box.offset + place, view.data + (is_inside ? from : 0),
                                 is_inside ? 16 : 0, /*enabled=*/true);
      }
    });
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
