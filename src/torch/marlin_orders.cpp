// Marlin's orders as small tables, with which Python moves values on whatever device holds them.
#include "core/errors.h"
#include "formats/marlin.h"
#include "torch/arguments.h"

namespace needlefish::binding {
namespace {

using formats::kTileChannels;
using formats::ScaleOrder;
using formats::TileOrder;

template <typename Place>
Tensor tabulate(int rows, int channels, const Place& place) {
  Tensor table = allocate({rows, channels}, ScalarType::Int);
  const std::span places = elements<std::int32_t>(table);
  for (int i = 0; i < rows * channels; ++i) {
    places[i] = static_cast<std::int32_t>(place(i % channels, i / channels));
  }
  return table;
}

Tensor code_places(TileOrder order, int bits) {
  return tabulate(formats::kTileInputs, kTileChannels,
                  [=](int channel, int input) { return tile_field(order, bits, channel, input); });
}

Tensor word_places(int bits) {
  return tabulate(1, 32 / bits,
                  [=](int channel, int) { return formats::interleaved_field(bits, channel); });
}

Tensor scale_places(ScaleOrder order) {
  return tabulate(1, kTileChannels,
                  [=](int channel, int) { return stored_column(order, channel); });
}

// [rows, channels]: where each element of one tile lies, counted from that tile's start.
Tensor marlin_places(const Text& text) {
  const std::string_view order = text;
  if (order == "dense4") return code_places(TileOrder::kDense, 4);
  if (order == "dense8") return code_places(TileOrder::kDense, 8);
  if (order == "sparse4") return code_places(TileOrder::kSparse, 4);
  if (order == "sparse8") return code_places(TileOrder::kSparse, 8);
  if (order == "qqq_grouped") return code_places(TileOrder::kQqqGrouped, 4);
  if (order == "qqq_channel") return code_places(TileOrder::kQqqChannel, 4);
  if (order == "word4") return word_places(4);
  if (order == "word8") return word_places(8);
  if (order == "grouped_scales") return scale_places(ScaleOrder::kMarlinGrouped);
  if (order == "channel_scales") return scale_places(ScaleOrder::kMarlinChannel);
  if (order == "sparse_grouped_scales") return scale_places(ScaleOrder::kSparseGrouped);
  if (order == "plain_scales") return scale_places(ScaleOrder::kPlain);
  require(order == "meta", "the order must be one of Marlin's, got ", Quoted{order});
  return tabulate(formats::kMetaTileQuads, kTileChannels, formats::meta_tile_nibble);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(needlefish, library) {
  library.def("_marlin_places(str order) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(needlefish, CompositeExplicitAutograd, library) {
  library.impl("_marlin_places", TORCH_BOX(&marlin_places));
}

}  // namespace needlefish::binding
