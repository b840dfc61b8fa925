// What the kernel that expands a packed weight shares with its launch.
#pragma once

#include "layout/record.h"

namespace needlefish::layout {

struct ExpandArguments {
  // These three are sections of expert 0, and the others' follow at a stride.
  const u8* records;
  const u8* channel_scales;
  const u8* source_columns;  // Null unless the layout gathers.
  i64 expert_stride;         // In bytes.
  u16* weight;               // [expert][n][k], aligned to 16 bytes.
  int n;
  int k;
  int positions;
  int strip_records;
};

inline constexpr int kExpandThreads = kStripSlabs * kLanes;
// The padding moves each row of a tile to other banks.
inline constexpr int kExpandedRowBytes = 2 * kRecordInputs + kLoadBytes;
inline constexpr int kExpandedSlabBytes = kSlabChannels * kExpandedRowBytes;

// Shared memory holds the record, and then a tile for each slab.
constexpr int expand_shared_bytes(RecordFormat format) {
  return record_bytes(format) + kStripSlabs * kExpandedSlabBytes;
}

}  // namespace needlefish::layout
