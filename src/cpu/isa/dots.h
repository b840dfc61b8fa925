// Ways to sum products of codes in a tile of 32-bit words. A `Dot` provides:
//
//   kTileRows, kTileVectors    the shape of the largest tile that the registers hold
//   kCodeOffset                0 if it reads bytes of weights as unsigned, and otherwise 128
//   sum(sums, stream, decode, steps)
//   add(sums, stream, decode, steps), if it can start from sums that are not zero at no cost
//
// The stream is one of streams.h, and decode(stream, half, vector) gives half of a step's codes as
// bytes. `steps` is a number or, for a run that should be unrolled, a std::integral_constant.
#pragma once

#include <cstdint>
#include <type_traits>

namespace needlefish::cpu {

template <typename Words, int kRows, int kVectors>
[[gnu::always_inline]] inline void clear(Words (&sums)[kRows][kVectors]) {
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) sums[row][i] = Words{};
  }
}

// sums = kAdd(sums, codes, inputs), for each four positions. A lane holds a channel's four codes.
template <auto kAdd, typename Words, int kRows, int kVectors, typename Stream, typename Decode>
[[gnu::always_inline]] inline void add_by_lanes(Words (&sums)[kRows][kVectors], Stream& stream,
                                                Decode decode, auto steps) {
  const auto add_step = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      Words codes[kVectors];
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) codes[i] = decode(stream, half, i);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        const Words inputs = stream.inputs(half, row);
#pragma GCC unroll 8
        for (int i = 0; i < kVectors; ++i) sums[row][i] = kAdd(sums[row][i], codes[i], inputs);
      }
    }
    stream.advance();
  };
  if constexpr (std::is_integral_v<decltype(steps)>) {
    do add_step();
    while (--steps > 0);
  } else {
#pragma GCC unroll 4
    for (int step = 0; step < decltype(steps)::value; ++step) add_step();
  }
}

// Over Isa::add_products, which adds four products of bytes to each word.
template <typename Isa, int kMostRows, int kLeastVectors = 2, int kOffset = 0>
struct WordDot {
  static constexpr int kTileRows = kMostRows;
  static constexpr int kTileVectors = kLeastVectors;
  static constexpr int kCodeOffset = kOffset;

  template <typename Sums, typename Stream, typename Decode>
  [[gnu::always_inline]] static void sum(Sums& sums, Stream& stream, Decode decode, auto steps) {
    clear(sums);
    add(sums, stream, decode, steps);
  }

  template <typename Sums, typename Stream, typename Decode>
  [[gnu::always_inline]] static void add(Sums& sums, Stream& stream, Decode decode, auto steps) {
    add_by_lanes<Isa::add_products>(sums, stream, decode, steps);
  }
};

// For nibbles, where there is no such instruction. Isa::add_short_products adds two products to
// each half of a word, and Isa::join_halves adds the halves.
template <typename Isa, int kMostRows>
struct ShortDot {
  static constexpr int kTileRows = kMostRows;
  static constexpr int kTileVectors = 2;
  static constexpr int kCodeOffset = 0;

  template <typename Words, int kRows, int kVectors, typename Stream, typename Decode>
  [[gnu::always_inline]] static void sum(Words (&sums)[kRows][kVectors], Stream& stream,
                                         Decode decode, auto steps) {
    constexpr std::int64_t kMostSteps = 4;  // A half then holds 16 products of at most 15 * 128.
    // The sums and the halves do not fit the registers together, which short runs need not pay for.
    clear(sums);
    if (steps <= kMostSteps) {
      add_by_lanes<Isa::add_short_products>(sums, stream, decode, steps);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
        for (int i = 0; i < kVectors; ++i) sums[row][i] = Isa::join_halves(sums[row][i]);
      }
      return;
    }
    std::int64_t left = steps;
    for (; left >= kMostSteps; left -= kMostSteps) add_part(sums, stream, decode, kMostSteps);
    // A weight with one group is one run, which may be any number of steps.
    if (left > 0) [[unlikely]] {
      add_part(sums, stream, decode, left);
    }
  }

 private:
  template <typename Words, int kRows, int kVectors, typename Stream, typename Decode>
  [[gnu::always_inline]] static void add_part(Words (&sums)[kRows][kVectors], Stream& stream,
                                              Decode decode, std::int64_t steps) {
    Words halves[kRows][kVectors] = {};
    add_by_lanes<Isa::add_short_products>(halves, stream, decode, steps);
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) sums[row][i] += Isa::join_halves(halves[row][i]);
    }
  }
};

// Likewise for codes of up to 6 bits. A half holds their four products in one step, and no more.
template <typename Isa, int kMostRows>
struct StepDot {
  static constexpr int kTileRows = kMostRows;
  static constexpr int kTileVectors = 2;
  static constexpr int kCodeOffset = 0;

  template <typename Sums, typename Stream, typename Decode>
  [[gnu::always_inline]] static void sum(Sums& sums, Stream& stream, Decode decode,
                                         std::int64_t steps) {
    clear(sums);
    add(sums, stream, decode, steps);
  }

  template <typename Words, int kRows, int kVectors, typename Stream, typename Decode>
  [[gnu::always_inline]] static void add(Words (&sums)[kRows][kVectors], Stream& stream,
                                         Decode decode, std::int64_t steps) {
    do {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        const Words first = decode(stream, 0, i);
        const Words last = decode(stream, 1, i);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          const Words halves = Isa::add_short_products(Words{}, first, stream.inputs(0, row));
          sums[row][i] +=
              Isa::join_halves(Isa::add_short_products(halves, last, stream.inputs(1, row)));
        }
      }
      stream.advance();
    } while (--steps > 0);
  }
};

}  // namespace needlefish::cpu
