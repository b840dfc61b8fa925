// A lane's view of a record of Marlin's tiles in shared memory. A tile row is 16 codes of each
// channel. Of those, a lane has four for each of its two channels, in one word or two.
#pragma once

#include "kernels/decode/native_view.cuh"
#include "kernels/sources/foreign.cuh"

namespace needlefish::kernels {

// This locates a lane's two channels in a strip's row of scales or zero points. Each function takes
// read(byte, word), which loads from that row wherever it is.
template <RecordFormat kFormat>
struct MarlinColumns {
  static constexpr int kBits = bits_of(kFormat.code);
  static constexpr auto kOrder = kFormat.scale == Element::kNone ? channel_scale_order(kFormat)
                                 : kFormat.is_sparse ? marlin::ScaleOrder::kSparseGrouped
                                                     : marlin::ScaleOrder::kMarlinGrouped;

  u32 channel;  // This is the lane's first channel.

  // The grouped orders keep the two side by side.
  template <class Read>
  NEEDLEFISH_DEVICE u32 floats(int slab, Read read) const {
    if constexpr (kFormat.scale != Element::kNone) {
      return read(2 * stored_column(kOrder, channel) +
                  2 * stored_column(kOrder, slab * kSlabChannels));
    }
    const auto half = [&](u32 of) {
      const u32 column = stored_column(kOrder, of + slab * kSlabChannels);
      return read(column / 2 * 4) >> column % 2 * 16;
    };
    return permute_bytes(half(channel), half(channel + lane_channel_gap(kFormat)), 0x5410);
  }

  // Integers always have the grouped order, and are interleaved, so the two are 16 bits apart.
  template <class Read>
  NEEDLEFISH_DEVICE u32 zero_points(int slab, Read read) const {
    if constexpr (kFormat.zero_point != Element::kUInt8) return floats(slab, read);
    const u32 column =
        stored_column(marlin::ScaleOrder::kMarlinGrouped, channel + slab * kSlabChannels);
    const u32 bit = marlin::interleaved_field(kBits, column) * kBits;
    return read(bit / 32 * 4) >> bit % 32 & ((1 << kBits) - 1) * 0x10001;
  }
};

// A MarlinView is made and used as a NativeView is.
template <RecordFormat kFormat>
class MarlinView {
  static constexpr int kBits = bits_of(kFormat.code);
  static constexpr bool kIsQqq = x_bytes(kFormat.code) == 1;
  static constexpr auto kTiles = kFormat.is_sparse ? marlin::TileOrder::kSparse
                                 : kIsQqq          ? marlin::TileOrder::kQqqGrouped
                                                   : marlin::TileOrder::kDense;

 public:
  NEEDLEFISH_DEVICE MarlinView(SharedAddress /*slab_codes*/, SharedAddress record, u32 channel)
      : record_{record}, columns_{channel + foreign_lane_channel(kFormat, lane_index())} {}

  NEEDLEFISH_DEVICE Words<kBits> codes(int tile_row, int slab) const {
    const SharedBytes own = record_ + code_byte(columns_.channel, first_input());
    return own.load<kBits>(row_offset(Plane::kCodes, tile_row) +
                           code_byte(slab * kSlabChannels, 0));
  }

  // A word has four quads of both channels. Two lanes in four have a step's metadata, as in
  // metadata_place().
  NEEDLEFISH_DEVICE RecordMetadata<kFormat> metadata(int slab) const {
    if constexpr (!kFormat.is_sparse) return {};
    const int lane = lane_index() % 4;
    const SharedBytes own = record_ + row_offset(Plane::kMetadata, lane / 2) +
                            marlin::meta_tile_nibble(columns_.channel, lane % 2 * 4) / 2;
    const auto word = [&](int i) {
      const int offset = 2 * i * box_of(kFormat, Plane::kMetadata).row_bytes +
                         marlin::meta_tile_nibble(slab * kSlabChannels, 0) / 2;
      return with_valid_metadata(own.load<4>(offset).word[0]);
    };
    return {{word(0), word(1)}};
  }

  NEEDLEFISH_DEVICE MarlinColumns<kFormat> columns() const { return columns_; }

  // The result is the `read` function that MarlinColumns takes.
  NEEDLEFISH_DEVICE auto reader(Plane plane, int slot) const {
    return [=, record = record_](u32 byte) {
      return (record + byte).template load<4>(row_offset(plane, slot)).word[0];
    };
  }

  // The result has the groups of the lane's first or second pair of codes in a row of Marlin's
  // tiles. A sparse pair lies in one quad.
  NEEDLEFISH_DEVICE uint2 groups(int tile_row, int pair) const {
    constexpr int kCodeBytes = kFormat.is_sparse ? 8 : 4;
    const int code = tile_row * marlin::kTileInputs + pair * (kIsQqq ? 2 : 8);
    const SharedBytes own = record_ + first_input() * kCodeBytes;
    return bit_cast<uint2>(own.load<8>(row_offset(Plane::kGroups, 0) + code * kCodeBytes));
  }

 private:
  NEEDLEFISH_DEVICE static int first_input() { return lane_index() % 4 * (kIsQqq ? 4 : 2); }

  NEEDLEFISH_DEVICE static u32 code_byte(int channel, int input) {
    return marlin::tile_field(kTiles, kBits, channel, input) * kBits / 8;
  }

  NEEDLEFISH_DEVICE static int row_offset(Plane plane, int row) {
    const Box box = box_of(kFormat, plane);
    return box.offset + row * box.row_bytes;
  }

  SharedBytes record_;
  MarlinColumns<kFormat> columns_;
};

}  // namespace needlefish::kernels
