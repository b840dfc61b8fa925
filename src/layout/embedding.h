// The arguments of the kernel that looks rows up in a packed weight.
#pragma once

#include "layout/record.h"

namespace needlefish::layout {

inline constexpr int kMostEmbeddingThreads = 1024;

struct EmbeddingArguments {
  const u8* records;
  const float* channel_scales;
  const i64* indices;
  void* y;
  int n;
  int k;
  int strip_records;
};

}  // namespace needlefish::layout
