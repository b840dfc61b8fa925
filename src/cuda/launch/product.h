// One run of a main loop, whatever its weight is: packed, experts, or in a foreign layout.
#pragma once

#include "core/gemm.h"
#include "cuda/tuning/plan.h"
#include "layout/arguments.h"

namespace needlefish::cuda {

struct Product {
  layout::Operands operands;
  layout::LinearArguments arguments;  // The launch adds x, which may yet be copied, and the plan.
  layout::SourceRows rows;            // The rows of x, or of its codes if the caller gave those.
  layout::Norm norm{};
  // The other fields are for a quantised x.
  ActivationView given{};
  layout::Quantizer quantizer{};  // The launch adds what depends on the plan and on addresses.
  const layout::TokenScale* static_scale = nullptr;
  // If the quantiser gathers, these routes lead from the tokens in `rows` to the M choices.
  layout::Routes routes{};
};

// These read no memory, so a call whose pointers are null stands for an aligned one.
Product product_of(const Gemm& call);
Product product_of(const GroupedGemm& call);

layout::SourceRows rows_in_order(const MatrixView& x);

// The number of bytes to which every row of y is aligned.
int alignment_of_rows(const void* y, std::int64_t columns);

Problem problem_of(const Product& product, int multiprocessors, const Architecture& architecture);
Problem problem_of(const Product& product, const Context& context);

}  // namespace needlefish::cuda
