// Other libraries' weights, which the main loops read where they lie. Such a weight is a few
// planes: contiguous matrices of bytes. A record is one box of each, side by side in shared memory.
//
//   order     codes               a box is                   who stores it so
//   kMarlin   [K / 16][N] tiles   8 rows of one tile, or 4   Marlin, 2:4 Marlin and QQQ
//   kRows     [N][K / 2] bytes    64 rows of 64 bytes        CUTLASS: int4, and 2:4 FP8
//
// What a box has outside its plane arrives as zeros.
#pragma once

#include "layout/marlin.h"
#include "layout/record.h"

namespace needlefish::layout {

enum class Plane : u8 { kCodes, kMetadata, kScales, kZeroPoints, kGroups };
inline constexpr int kPlanes = 5;

struct PlaneView {
  const u8* data;  // Aligned to 16 bytes, as is each row.
  int rows;
  int row_bytes;
};

struct ForeignWeight {
  PlaneView planes[kPlanes];  // NOLINT(modernize-avoid-c-arrays): device code has no std::array.
  int group_records;          // The records that share a row of scales.

  constexpr PlaneView& operator[](Plane plane) { return planes[static_cast<int>(plane)]; }
  constexpr const PlaneView& operator[](Plane plane) const {
    return planes[static_cast<int>(plane)];
  }
};

struct Box {
  int offset = 0;  // Within the record.
  int rows = 0;    // None, if records hold nothing of the plane.
  int row_bytes = 0;
};

inline constexpr int kRowsBoxBytes = 64;

// Such a box is swizzled, as wgmma and the banks of shared memory want it.
constexpr bool has_row_for_each_channel(RecordFormat format, Plane plane) {
  return format.order == Order::kRows && plane == Plane::kCodes;
}

constexpr Box box_of(RecordFormat format, Plane plane) {
  const int codes_bytes = kStripChannels * record_codes(format) * bits_of(format.code) / 8;
  const int tail = codes_offset(format, kStripSlabs);
  const int tile_rows =
      format.order == Order::kMarlin ? record_codes(format) / marlin::kTileInputs : 1;
  if (has_row_for_each_channel(format, plane)) return {0, kStripChannels, kRowsBoxBytes};
  if (plane == Plane::kCodes) return {0, tile_rows, codes_bytes / tile_rows};
  if (plane == Plane::kMetadata) {
    return {codes_bytes, format.is_sparse ? tile_rows : 0, (tail - codes_bytes) / tile_rows};
  }
  if (plane == Plane::kGroups) return {tail, looks_up_groups(format) ? 1 : 0, kRecordInputs * 4};
  const Element element = plane == Plane::kScales ? format.scale : format.zero_point;
  const int bits = element == Element::kUInt8 ? bits_of(format.code) : 8 * bytes_of(element);
  return {plane == Plane::kScales ? tail : zero_point_offset(format, 0, 0),
          bits == 0 ? 0 : format.slots, kStripChannels * bits / 8};
}

// Without the gaps between them.
constexpr int boxes_bytes(RecordFormat format) {
  int bytes = 0;
  for (int plane = 0; plane < kPlanes; ++plane) {
    const Box box = box_of(format, static_cast<Plane>(plane));
    bytes += box.rows * box.row_bytes;
  }
  return bytes;
}

struct BoxCorner {
  int row;
  int byte;
};

constexpr BoxCorner corner_of(RecordFormat format, Plane plane, int strip, int record,
                              u32 group_records) {
  const Box box = box_of(format, plane);
  if (has_row_for_each_channel(format, plane)) return {strip * box.rows, record * box.row_bytes};
  if (plane == Plane::kGroups) return {0, record * box.row_bytes};
  const bool is_shared = plane >= Plane::kScales && box.rows == 1;
  return {is_shared ? static_cast<int>(record / group_records) : record * box.rows,
          strip * box.row_bytes};
}

// CUTLASS's sparse product has a row of y for each row of its sparse operand.
constexpr bool transposes_output(RecordFormat format) {
  return format.order == Order::kRows && format.is_sparse;
}

// wgmma takes that operand's rows as they come, so a lane's two channels are 8 apart. This is the
// one whose sums are where a native weight has those of `channel`.
constexpr int transposed_channel(int channel) {
  return channel / kSlabChannels * kSlabChannels + channel % kSlabChannels / 2 + channel % 2 * 8;
}

// In the other layouts they are this far apart, until two lanes trade sums at the end.
constexpr int lane_channel_gap(RecordFormat format) { return format.is_sparse ? 4 : 8; }

constexpr bool trades_first_channel(RecordFormat format, int lane) {
  return (lane_channel(lane) & lane_channel_gap(format)) != 0;
}

// The first of the two, within the slab.
constexpr int foreign_lane_channel(RecordFormat format, int lane) {
  return lane_channel(lane) -
         (trades_first_channel(format, lane) ? lane_channel_gap(format) - 1 : 0);
}

// Of a weight's only scales, or of its second level.
constexpr marlin::ScaleOrder channel_scale_order(RecordFormat format) {
  return format.order == Order::kMarlin && !format.is_sparse ? marlin::ScaleOrder::kMarlinChannel
                                                             : marlin::ScaleOrder::kPlain;
}

}  // namespace needlefish::layout
