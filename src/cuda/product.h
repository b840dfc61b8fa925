// One run of a main loop, whatever its weight is: packed, experts, or in a foreign layout.
#pragma once

#include "cuda/plan.h"
#include "layout/arguments.h"
#include "needlefish/experts.h"
#include "needlefish/linear.h"

namespace needlefish::cuda {

struct Product {
  layout::Operands operands;
  layout::LinearArguments arguments;  // But for x, which may yet be copied, and the plan.
  layout::SourceRows rows;            // Of x or, if the caller gave them, its codes.
  // The rest is for a quantised x.
  ActivationView given{};
  layout::Quantizer quantizer{};  // But for what depends on the plan and on addresses.
  const layout::TokenScale* static_scale = nullptr;
  layout::Routes
      routes{};  // If the quantiser gathers: `rows` then has the tokens, and M counts choices.
};

// These read no memory, so a call whose pointers are null stands for an aligned one.
Product product_of(const LinearCall& call);
Product product_of(const GroupedCall& call);

layout::SourceRows rows_in_order(const MatrixView& x);

// In bytes, of every row of a y whose rows have this many values.
int alignment_of_rows(const void* y, std::int64_t columns);

Problem problem_of(const Product& product, int multiprocessors, const Architecture& architecture);
Problem problem_of(const Product& product, const Context& context);

}  // namespace needlefish::cuda
