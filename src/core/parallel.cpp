#include "core/parallel.h"

#include <exception>
#include <mutex>

#include "core/errors.h"

namespace needlefish {

void run_parallel(const ParallelFor& parallel_for, std::int64_t count, const RangeTask& task) {
  if (count == 0) return;
  if (!parallel_for || count == 1) {
    task(0, count);
    return;
  }
  std::mutex mutex;
  std::exception_ptr failure;
  std::int64_t failure_begin = count;
  const auto guarded = [&](std::int64_t begin, std::int64_t end) {
    try {
      if (begin < end) task(begin, end);
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (begin < failure_begin) {
        failure = std::current_exception();
        failure_begin = begin;
      }
    }
  };
  parallel_for(count, std::cref(guarded));
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const Refusal& refusal) {
    throw_refusal(refusal);  // Another thread may have thrown it, and this one must keep it too.
  }
}

}  // namespace needlefish
