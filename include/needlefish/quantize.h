// Float weights to their portable form, by rounding to nearest.
#pragma once

#include "needlefish/context.h"
#include "needlefish/quantized_weight.h"
#include "needlefish/scheme.h"
#include "needlefish/tensor.h"

namespace needlefish {

// What quantize makes of an [N, K] weight; its data is not read. Except in FP4 and with -k, scales
// are float16 for float16 weights, and otherwise bfloat16, which has the range of float32. nvfp4
// gets one divisor for the whole weight, in every channel scale. w16a16 keeps the weight's type and
// bits.
WeightInfo quantized_info(const MatrixView& weight, const Scheme& scheme);

// Each weight takes the nearest code that does not overflow the weight's own type. The scale is
// large enough that no weight lies past the last code by more than half the gap before that code.
// For integers without zero points it may be negative, so that the group's largest magnitude falls
// on the side that has one more code. A group of zeros stays zero.
// With -2of4 it first keeps the two largest magnitudes of each quad; prune.h has other ways.
// A static input_scale and input_zero_point come from calibration, so they are left as zeros for
// the caller to replace. Until then the weight is not valid.
// `out` is sized for quantized_info(weight, scheme).
void quantize(const MatrixView& weight, const Scheme& scheme, const QuantizedBuffers& out,
              const ParallelFor& parallel_for = {});

QuantizedWeight quantize(const MatrixView& weight, const Scheme& scheme,
                         const ParallelFor& parallel_for = {});

}  // namespace needlefish
