// One thread's product of kWorkerRows rows and kWorkerChannels channels, a run at a time. An
// operand is 16 bytes: four float32s, or sixteen int8s if INT8_X is defined.

// The kernel defines these. Rows and channels count among the thread's own, and `run` is whatever
// the kernel passed to add_run.
uvec4 weight_operand(uint run, uint channel, uint operand);
uvec4 x_operand(uint run, uint row, uint operand);
float piece_scale(uint run, uint channel, uint piece);
int piece_zero_point(uint run, uint channel, uint piece);  // As leftover_zero_point() gives it.

#ifdef INT8_X
#define Product int
const uint kRunOperands = kRunInputs / 16;

uvec4 decode_operand(const Run run, uint operand) { return decode_int8s(run, operand); }

uvec4 fetch_x_operand(uint row, uint run, uint operand) { return fetch_x(row, run, operand); }

#ifdef HAS_DOT_PRODUCT
// This is OpSDot, which older compilers have no name for. Its format 0 is four packed bytes.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"],
                  capabilities = [6018, 6019], id = 4450)
int signed_dot(uint a, uint b, spirv_literal int format);

int dot_bytes(uint a, uint b) { return signed_dot(a, b, 0); }
#else
int dot_bytes(uint a, uint b) {
  const ivec4 shifts = ivec4(24, 16, 8, 0);
  const ivec4 terms = (ivec4(a) << shifts >> 24) * (ivec4(b) << shifts >> 24);
  return terms.x + terms.y + terms.z + terms.w;
}
#endif

int multiply_add(uvec4 a, uvec4 b, int sum) {
  [[unroll]] for (uint i = 0; i < 4; ++i) sum += dot_bytes(a[i], b[i]);
  return sum;
}

int add_codes(uvec4 codes, int sum) { return multiply_add(codes, uvec4(0x01010101u), sum); }

int x_zero_point(uint row) { return tokens[min(row, p.rows - 1)].zero_point; }
#else
#define Product float
const uint kRunOperands = kRunInputs / 4;

uvec4 decode_operand(const Run run, uint operand) {
  return floatBitsToUint(decode_floats(run, operand));
}

uvec4 fetch_x_operand(uint row, uint run, uint operand) {
  if (kXType == kFloat32) return fetch_x(row, run, operand);
  const uvec4 eight = fetch_x(row, run, operand / 2);
  const uvec2 four = operand % 2 == 0 ? eight.xy : eight.zw;
  return floatBitsToUint(vec4(element_of(four.x, 0, kXType), element_of(four.x, 1, kXType),
                              element_of(four.y, 0, kXType), element_of(four.y, 1, kXType)));
}

float multiply_add(uvec4 a, uvec4 b, float sum) {
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    sum = fma(uintBitsToFloat(a[i]), uintBitsToFloat(b[i]), sum);
  }
  return sum;
}

// A float x has no zero point, so the compiler drops all that corrects for one.
int add_codes(uvec4 codes, int sum) { return 0; }

int x_zero_point(uint row) { return 0; }
#endif

float sums[kWorkerRows][kWorkerChannels];
int x_zero_points[kWorkerRows];

// The thread's rows are `first`, `first + stride`, and so on.
void start_sums(uint first, uint stride) {
  [[unroll]] for (uint r = 0; r < kWorkerRows; ++r) {
    x_zero_points[r] = x_zero_point(first + r * stride);
    [[unroll]] for (uint c = 0; c < kWorkerChannels; ++c) sums[r][c] = 0;
  }
}

// A run that does not `count` is multiplied all the same. A branch round it would let the compiler
// delay its loads.
void add_run(uint run, bool counts) {
  [[unroll]] for (uint piece = 0; piece < kPieces; ++piece) {
    Product products[kWorkerRows][kWorkerChannels];
    int weight_totals[kWorkerChannels];
    int x_totals[kWorkerRows];
    [[unroll]] for (uint c = 0; c < kWorkerChannels; ++c) weight_totals[c] = 0;
    [[unroll]] for (uint r = 0; r < kWorkerRows; ++r) {
      x_totals[r] = -int(kPieceInputs) * x_zero_points[r];
      [[unroll]] for (uint c = 0; c < kWorkerChannels; ++c) products[r][c] = 0;
    }

    OPERAND_LOOP for (uint i = 0; i < kRunOperands / kPieces; ++i) {
      const uint operand = piece * (kRunOperands / kPieces) + i;
      uvec4 weights[kWorkerChannels];
      [[unroll]] for (uint c = 0; c < kWorkerChannels; ++c) {
        weights[c] = weight_operand(run, c, operand);
        weight_totals[c] = add_codes(weights[c], weight_totals[c]);
      }
      [[unroll]] for (uint r = 0; r < kWorkerRows; ++r) {
        const uvec4 x = x_operand(run, r, operand);
        if (kLeavesZeroPoint) x_totals[r] = add_codes(x, x_totals[r]);
        [[unroll]] for (uint c = 0; c < kWorkerChannels; ++c) {
          products[r][c] = multiply_add(weights[c], x, products[r][c]);
        }
      }
    }

    [[unroll]] for (uint c = 0; c < kWorkerChannels; ++c) {
      const float scale = piece_scale(run, c, piece);
      const int zero_point = kLeavesZeroPoint ? piece_zero_point(run, c, piece) : 0;
      [[unroll]] for (uint r = 0; r < kWorkerRows; ++r) {
        // With int8s this is under 2^24, and so exact as a float.
        const int excess = x_zero_points[r] * weight_totals[c] + zero_point * x_totals[r];
        const float sum = fma(float(products[r][c] - excess), scale, sums[r][c]);
        sums[r][c] = counts ? sum : sums[r][c];
      }
    }
  }
}
