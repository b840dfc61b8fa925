// Small helpers that every kernel header uses.
#pragma once

#include "layout/base.h"

#define NEEDLEFISH_DEVICE __device__ __forceinline__

namespace needlefish::kernels {

using namespace layout;

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};

template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};

template <bool kFirst, class First, class Second>
using Choose = typename Choice<kFirst, First, Second>::Type;

// The argument is a value, since a memcpy from global memory is compiled to loads of single bytes.
template <class To, class From>
NEEDLEFISH_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// An offset in the block's shared memory or, after in_block(), in the cluster's.
using SharedAddress = u32;

NEEDLEFISH_DEVICE SharedAddress shared_base() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return static_cast<SharedAddress>(__cvta_generic_to_shared(dynamic_shared));
}

NEEDLEFISH_DEVICE int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that a value is the same in all lanes, so that it can live in a uniform
// register, and hides its origin, so that it is not worked out again inside a loop.
NEEDLEFISH_DEVICE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

NEEDLEFISH_DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

// The result is false, but the compiler cannot know that. `aligned` is any address that it cannot
// know to be even. Conditions with different `variant`s seem unrelated to it.
NEEDLEFISH_DEVICE bool never(SharedAddress aligned, int variant = 0) {
  return aligned == 2 * variant + 1;
}

// The result is `value`, which ptxas then keeps in a register. An instruction has room for only one
// constant, and ptxas would rebuild a second for each use. No lane's mask has the highest bit.
NEEDLEFISH_DEVICE u32 in_register(u32 value) {
  u32 earlier_lanes;
  asm("mov.u32 %0, %%lanemask_lt;" : "=r"(earlier_lanes));
  return value + (earlier_lanes >> 31);
}

// The sum of the values of all lanes before this one.
NEEDLEFISH_DEVICE int sum_of_earlier_lanes(int own) {
  int value = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value - own;
}

// True in one lane of a converged warp, the same one each time.
NEEDLEFISH_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Nibble i of `selector` names byte i of the result: 0 to 3 are those of `low`, and 4 to 7 of
// `high`. Adding 8 gives that byte's sign in all eight bits. The other nibbles are ignored.
NEEDLEFISH_DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

NEEDLEFISH_DEVICE u32 permute_bytes(u32 word, u32 selector) {
  return permute_bytes(word, 0, selector);
}

// This is __expf() without the three instructions that keep a subnormal result from being flushed.
NEEDLEFISH_DEVICE float exp_or_zero(float value) {
  constexpr float kLog2OfE = 1.442695041f;
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value * kLog2OfE));
  return power;
}

NEEDLEFISH_DEVICE float not_a_number() { return __uint_as_float(0x7fc00000); }

// A token's scale, or NaN if the caller gave it a zero point that is no int8.
NEEDLEFISH_DEVICE float checked_scale(float scale, int zero_point) {
  return zero_point == static_cast<signed char>(zero_point) ? scale : not_a_number();
}

NEEDLEFISH_DEVICE constexpr float power_of_two(int exponent) {
  float value = 1;
  for (; exponent > 0; --exponent) value *= 2;
  for (; exponent < 0; ++exponent) value /= 2;
  return value;
}

}  // namespace needlefish::kernels
