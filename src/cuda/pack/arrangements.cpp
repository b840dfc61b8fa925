#include "cuda/pack/arrangements.h"

#include <bit>
#include <cstring>

#include "core/codes.h"
#include "layout/squeezing.h"

namespace needlefish::cuda {
namespace {

using layout::Code;
using layout::kRecordInputs;
using layout::RecordFormat;

template <Code kCode>
struct Fragments {
  static constexpr int kLoadSteps = load_steps(RecordFormat{kCode});
  static constexpr int kRun = register_codes(kCode);
  static constexpr unsigned kMask = (1U << bits_of(kCode)) - 1;
  using Bits = std::array<std::uint32_t, step_words(kCode)>;

  // Calls visit(byte offset in the record, lane, first input) for each fragment of an even channel.
  template <class Visit>
  static void for_each(RecordFormat format, int channel, Visit visit) {
    const int slab = channel / layout::kSlabChannels;
    const int first_lane = channel % layout::kSlabChannels * 2;
    const int loads = record_codes(format) / step_codes(kCode) / kLoadSteps;
    for (int load = 0; load < loads; ++load) {
      const std::size_t first = layout::codes_offset(format, slab, load, first_lane);
      for (int lane = 0; lane < 4; ++lane) {
        for (int step = 0; step < kLoadSteps; ++step) {
          visit(first + lane * layout::kLoadBytes + step * sizeof(Bits), lane,
                (load * kLoadSteps + step) * step_codes(kCode));
        }
      }
    }
  }

  static void write(RecordFormat format, const CodePair& codes, int channel, std::byte* record) {
    for_each(format, channel, [&](std::size_t offset, int lane, int input) {
      Bits bits{};
      for (int code = 0; code < 4 * kRun; ++code) {
        const int i = code / kRun;
        const int j = code % kRun;
        const std::uint32_t value =
            codes[layout::register_channel(i)][input + register_input(kCode, lane, i) + j];
        bits[code_position(kCode, i, j) / 32] |= value << code_position(kCode, i, j) % 32;
      }
      std::memcpy(record + offset, &bits, sizeof bits);
    });
  }

  static CodePair read(RecordFormat format, const std::byte* record, int channel) {
    CodePair codes{};
    for_each(format, channel, [&](std::size_t offset, int lane, int input) {
      Bits bits{};
      std::memcpy(&bits, record + offset, sizeof bits);
      for (int code = 0; code < 4 * kRun; ++code) {
        const int i = code / kRun;
        const int j = code % kRun;
        codes[layout::register_channel(i)][input + register_input(kCode, lane, i) + j] =
            bits[code_position(kCode, i, j) / 32] >> code_position(kCode, i, j) % 32 & kMask;
      }
    });
    return codes;
  }
};

// Most checkpoints have 4-bit codes for 16-bit x, so those are written in a way that vectorises.
// The two channels share each byte, and a lane's word takes turns from the two halves of the step.
struct Nibbles : Fragments<Code::kInt4> {
  static constexpr int kStep = step_codes(Code::kInt4);
  static_assert(code_position(Code::kInt4, 1, 0) == 4 && code_position(Code::kInt4, 2, 0) == 8 &&
                code_position(Code::kInt4, 0, 1) == 16 && register_input(Code::kInt4, 1, 2) == 10);

  static void write(RecordFormat format, const CodePair& codes, int channel, std::byte* record) {
    std::array<std::uint8_t, kRecordInputs> both{};
    for (int i = 0; i < kRecordInputs; ++i) both[i] = codes[0][i] | codes[1][i] << 4;
    std::array<std::uint8_t, kRecordInputs> words{};  // [step][lane] of 4 bytes.
    for (int step = 0; step < kRecordInputs; step += kStep) {
      for (int i = 0; i < kStep / 2; ++i) {
        words[step + 2 * i] = both[step + i];
        words[step + 2 * i + 1] = both[step + kStep / 2 + i];
      }
    }
    for_each(format, channel, [&](std::size_t offset, int lane, int input) {
      std::memcpy(record + offset, &words[input + lane * sizeof(Bits)], sizeof(Bits));
    });
  }
};

// Codes that wgmma reads straight from shared memory.
struct SharedOperand {
  static void write(RecordFormat format, const CodePair& codes, int channel, std::byte* record) {
    for (int i = 0; i < 2; ++i) {
      for (int input = 0; input < record_codes(format); input += layout::kLoadBytes) {
        std::memcpy(record + layout::direct_offset(format, channel + i, input), &codes[i][input],
                    layout::kLoadBytes);
      }
    }
  }

  static CodePair read(RecordFormat format, const std::byte* record, int channel) {
    CodePair codes{};
    for (int i = 0; i < 2; ++i) {
      for (int input = 0; input < record_codes(format); input += layout::kLoadBytes) {
        std::memcpy(&codes[i][input], record + layout::direct_offset(format, channel + i, input),
                    layout::kLoadBytes);
      }
    }
    return codes;
  }
};

// Int4 codes for FP8 x are stored as selectors into the decoder's table.
struct Selectors {
  static constexpr int kMiddle = middle_code(WeightElement::kInt4);

  static void write(RecordFormat format, const CodePair& codes, int channel, std::byte* record) {
    CodePair selectors = codes;
    for (auto& row : selectors) {
      for (std::uint8_t& code : row) code = layout::fp8_selector(code - kMiddle);
    }
    Fragments<Code::kInt4ToFp8>::write(format, selectors, channel, record);
  }

  static CodePair read(RecordFormat format, const std::byte* record, int channel) {
    std::array<std::uint8_t, 16> code_of{};
    for (int code = 0; code < 16; ++code) code_of[layout::fp8_selector(code - kMiddle)] = code;
    CodePair codes = Fragments<Code::kInt4ToFp8>::read(format, record, channel);
    for (auto& row : codes) {
      for (std::uint8_t& code : row) code = code_of[code];
    }
    return codes;
  }
};

// Squeezed codes pass through a slab of wide ones, which `Wide` arranges.
template <class Wide, Code kCode, layout::u8 kBits>
struct Squeezed {
  static constexpr RecordFormat kSqueezed{.code = kCode, .squeezed_bits = kBits};
  static constexpr int kWideWords = bits_of(kCode);  // Of a run.
  using Slab = std::array<std::byte, slab_bytes(RecordFormat{kCode})>;

  // Calls visit(where a run's wide words lie in the slab, where its stored ones lie in the record)
  // for each run of an even channel. Both are functions of the word's number.
  template <class Visit>
  static void for_each_run(RecordFormat format, int channel, Visit visit) {
    const int slab_start = channel / layout::kSlabChannels * slab_bytes(format);
    const int first_lane = channel % layout::kSlabChannels * 2;
    for (int run = 0; run < record_steps(format) / load_steps(kSqueezed); ++run) {
      for (int lane = first_lane; lane < first_lane + 4; ++lane) {
        visit(
            [=](int i) {
              return codes_offset(RecordFormat{kCode}, 0, (run * kWideWords + i) / 4, lane) +
                     i % 4 * 4;
            },
            [=](int i) { return slab_start + squeezed_offset(kSqueezed, 0, run, lane, i); });
      }
    }
  }

  static void write(RecordFormat format, const CodePair& codes, int channel, std::byte* record) {
    Slab slab;
    Wide::write({.code = kCode, .is_sparse = format.is_sparse}, codes,
                channel % layout::kSlabChannels, slab.data());
    for_each_run(format, channel, [&](auto wide_offset, auto stored_offset) {
#pragma GCC unroll 6
      for (int stored = 0; stored < kBits; ++stored) {
        std::uint32_t word = 0;
#pragma GCC unroll 8
        for (int wide = 0; wide < kWideWords; ++wide) {
          const auto [mask, shift] = piece_of(kSqueezed, wide, stored);
          word |= std::rotl(load_word(&slab[wide_offset(wide)]) & mask, shift);
        }
        std::memcpy(record + stored_offset(stored), &word, sizeof word);
      }
    });
  }

  static CodePair read(RecordFormat format, const std::byte* record, int channel) {
    Slab slab;
    for_each_run(format, channel, [&](auto wide_offset, auto stored_offset) {
#pragma GCC unroll 8
      for (int wide = 0; wide < kWideWords; ++wide) {
        const std::uint32_t word = widen_word(
            kSqueezed, wide, [&](int i) { return load_word(record + stored_offset(i)); });
        std::memcpy(&slab[wide_offset(wide)], &word, sizeof word);
      }
    });
    return Wide::read({.code = kCode, .is_sparse = format.is_sparse}, slab.data(),
                      channel % layout::kSlabChannels);
  }

  static std::uint32_t load_word(const std::byte* bytes) {
    std::uint32_t word = 0;
    std::memcpy(&word, bytes, sizeof word);
    return word;
  }
};

template <class T>
constexpr Arrangement kArrangement{T::write, T::read};

// Nibbles may be squeezed to 2 or 3 bits, and bytes to 5 or 6.
template <Code kCode, class Wide = Fragments<kCode>>
Arrangement perhaps_squeezed(RecordFormat format) {
  constexpr layout::u8 kFewer = bits_of(kCode) == 4 ? 2 : 5;
  if (format.squeezed_bits == kFewer) return kArrangement<Squeezed<Wide, kCode, kFewer>>;
  if (is_squeezed(format)) return kArrangement<Squeezed<Wide, kCode, kFewer + 1>>;
  return kArrangement<Wide>;
}

}  // namespace

Arrangement arrangement_of(RecordFormat format) {
  switch (format.code) {
    case Code::kInt4:
    case Code::kFp4:
      return perhaps_squeezed<Code::kInt4, Nibbles>(format);
    case Code::kInt8:
    case Code::kFp8:
      return perhaps_squeezed<Code::kInt8>(format);
    case Code::kTable:
      return kArrangement<Fragments<Code::kTable>>;
    case Code::kInt4ToInt8:
      return perhaps_squeezed<Code::kInt4ToInt8>(format);
    case Code::kInt8ToInt8:
      return perhaps_squeezed<Code::kInt8ToInt8>(format);
    case Code::kInt4ToFp8:
      return is_squeezed(format) ? perhaps_squeezed<Code::kInt4ToFp8>(format)
                                 : kArrangement<Selectors>;
    case Code::kInt8Direct:
    case Code::kFp8Direct:
      break;
  }
  return kArrangement<SharedOperand>;
}

}  // namespace needlefish::cuda
