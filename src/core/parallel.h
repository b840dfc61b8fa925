#pragma once

#include <cstdint>
#include <functional>

#include "needlefish/context.h"

namespace needlefish {

// Runs `task` over [0, count) on the caller's threads, or on this one if there are none.
// The task may throw: the exception of the earliest range is rethrown here, so that the error does
// not depend on the number of threads.
void run_parallel(const ParallelFor& parallel_for, std::int64_t count, const RangeTask& task);

// A RangeTask would copy a large lambda to the heap, so this one refers to it.
template <typename Task>
void run_parallel(const ParallelFor& parallel_for, std::int64_t count, const Task& task) {
  run_parallel(parallel_for, count, RangeTask(std::cref(task)));
}

}  // namespace needlefish
