// Where a pair of channels' codes lie in a record, for each kind of code.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "layout/record.h"

namespace needlefish::cuda {

// One record of the two channels that share words, a byte for each code. A sparse record
// stores only the first half of each.
using CodePair = std::array<std::array<std::uint8_t, layout::kRecordInputs>, 2>;

struct Arrangement {
  void (*write)(layout::RecordFormat, const CodePair&, int channel, std::byte* record);
  CodePair (*read)(layout::RecordFormat, const std::byte* record, int channel);
};

Arrangement arrangement_of(layout::RecordFormat format);

}  // namespace needlefish::cuda
