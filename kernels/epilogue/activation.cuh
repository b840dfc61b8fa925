// The activations, in fp32. A NaN passes through each.
#pragma once

#include "kernels/ptx/pair.cuh"
#include "layout/kernel_config.h"

namespace needlefish::kernels {

// The normal distribution function, to about 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
// erff() takes twice the instructions, and more registers than a large tile can spare.
NEEDLEFISH_DEVICE float normal_distribution(float value) {
  const float t = __fdividef(1, fmaf(0.2316419f, fabsf(value), 1));
  const float series =
      0.319381530f +
      t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const float tail = 0.39894228f * __expf(-0.5f * value * value) * series * t;
  return value < 0 ? tail : 1 - tail;
}

NEEDLEFISH_DEVICE float times_sigmoid(float value, float argument) {
  return __fdividef(value, 1 + exp_or_zero(-argument));
}

// A gated activation applies this function to its gate.
template <Activation kActivation>
NEEDLEFISH_DEVICE float activate(float value) {
  using enum Activation;
  if constexpr (kActivation == kRelu) return value < 0 ? 0 : value;
  if constexpr (kActivation == kRelu2) return value < 0 ? 0 : value * value;
  if constexpr (kActivation == kSilu || kActivation == kSwiglu) return times_sigmoid(value, value);
  if constexpr (kActivation == kGelu || kActivation == kGeglu) {
    return value * normal_distribution(value);
  }
  if constexpr (kActivation == kGegluTanh) {  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
    return times_sigmoid(value, 1.5957691216f * value * fmaf(0.044715f * value, value, 1));
  }
  return value;
}

// Holds the gate below `limit`, and up within it on both sides.
NEEDLEFISH_DEVICE void clamp_pair(float& gate, float& up, float limit) {
  gate = gate > limit ? limit : gate;
  up = fabsf(up) > limit ? copysignf(limit, up) : up;
}

template <Activation kActivation>
NEEDLEFISH_DEVICE float gated(float gate, float up) {
  using enum Activation;
  if constexpr (kActivation == kSwigluClamped) {
    clamp_pair(gate, up, 7);
    return times_sigmoid(gate, 1.702f * gate) * (up + 1);
  } else if constexpr (kActivation == kSwigluLimit10) {
    clamp_pair(gate, up, 10);
    return activate<kSwiglu>(gate) * up;
  } else {
    return activate<kActivation>(gate) * up;
  }
}

// The result is what y stores for two adjacent channels: two values or, if they are gated, one.
// `residual` has the same form.
template <Operands kOperands>
NEEDLEFISH_DEVICE auto finished_pair(float even, float odd, u32 residual) {
  constexpr Activation kActivation = kOperands.activation;
  using Y = Pair<kOperands.y>;
  // The addition is never fused with the activation, so every tiling rounds alike.
  const auto plus_residual = [&](float value, int half) {
    return kOperands.adds_residual ? __fadd_rn(value, Y{residual}.get(half)) : value;
  };
  if constexpr (is_gated(kOperands)) {
    return static_cast<u16>(Y::round(plus_residual(gated<kActivation>(even, odd), 0), 0).bits);
  } else {
    return Y::round(plus_residual(activate<kActivation>(even), 0),
                    plus_residual(activate<kActivation>(odd), 1))
        .bits;
  }
}

}  // namespace needlefish::kernels
