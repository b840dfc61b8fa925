// Rows of x are taken in passes. A pass first prepares its rows, in the weight's order of columns.
// Threads then share out blocks of y, each a band of rows by one panel. One thread sums a block
// over all of K, so the bits do not depend on how many threads there are.
#include "cpu/schedule.h"

#include <algorithm>
#include <atomic>
#include <memory_resource>
#include <vector>

#include "core/integers.h"
#include "core/parallel.h"
#include "cpu/epilogue.h"
#include "cpu/packed_layout.h"
#include "cpu/product.h"
#include "cpu/tokens.h"

namespace needlefish::cpu {
namespace {

// Below this, waking threads costs more than it saves.
constexpr std::int64_t kLeastParallelProducts = std::int64_t{1} << 17;

// Calls join a round until it has this many elements of x, which bounds the memory they hold.
constexpr std::int64_t kRoundInputs = std::int64_t{1} << 21;

// Parts `begin` to `end` of `count` rows, cut into parts of `size`.
Range parts_of(std::int64_t count, std::int64_t size, std::int64_t begin, std::int64_t end) {
  return {begin * size, std::min(end * size, count) - begin * size};
}

Owned<Product> make_product(const Gemm& call, const InstructionSet& set, bool in_bfloat16,
                            const Context& context) {
  if (multiplies_integers(call.weight.layout.info.scheme))
    return make_integer_product(call, set, context);
  if (in_bfloat16) return make_bfloat16_product(call, set, context);
  return make_float_product(call, *set.floats, context);
}

// Some rows of a call, at one of their passes. Threads may work on it at once.
class Job {
 public:
  Job(const Gemm& call, Range rows, Owned<Product> product, std::pmr::memory_resource* memory)
      : call_(&call),
        memory_(memory),
        end_(rows.first + rows.count),
        product_(std::move(product)),
        blocking_(product_->blocking()),
        sections_(call.weight.layout),
        pass_(part_of(rows, blocking_.pass, 0)),
        token_scales_(pass_.count, 1, memory) {}

  void go_to_next_pass() {
    pass_.first += pass_.count;
    pass_.count = std::min(blocking_.pass, end_ - pass_.first);
  }
  [[nodiscard]] bool is_done() const { return pass_.count == 0; }

  [[nodiscard]] std::int64_t inputs() const { return pass_.count * sections_.positions; }
  [[nodiscard]] std::int64_t products() const {
    return inputs() * sections_.panels * kPanelChannels;
  }

  [[nodiscard]] std::int64_t parts() const {
    return divide_up(pass_.count, blocking_.prepared_together);
  }
  void prepare_parts(std::int64_t begin, std::int64_t end) {
    product_->prepare(pass_.first, parts_of(pass_.count, blocking_.prepared_together, begin, end),
                      token_scales_);
  }

  // Blocks are numbered along each band in turn.
  [[nodiscard]] std::int64_t blocks() const { return bands() * sections_.panels; }
  [[nodiscard]] std::int64_t blocks_together() const {
    return pass_.count == 1 ? product_->panels_at_once(1, kMostStreams) : 1;
  }
  void compute_blocks(std::int64_t block, std::int64_t end) const {
    Buffer<RowSums> sums;  // [panels][rows]
    while (block < end) {
      const Range rows = rows_of(block / sections_.panels);
      const std::int64_t first_panel = block % sections_.panels;
      const std::int64_t left = std::min(end - block, sections_.panels - first_panel);
      const Range panels{first_panel, product_->panels_at_once(rows.count, left)};
      const std::int64_t count = panels.count * rows.count;
      if (std::ssize(sums) < count) sums = {count, memory_};
      std::fill_n(sums.data(), count, RowSums{});
      product_->multiply(rows, panels, reinterpret_cast<float*>(sums.data()),
                         output_rows(*call_, panels.first, pass_.first + rows.first));
      for (std::int64_t i = 0; i < panels.count; ++i) {
        finish_block(*call_, sections_, panels.first + i, pass_.first + rows.first,
                     std::span(sums).subspan(i * rows.count, rows.count),
                     &token_scales_[rows.first]);
      }
      block += panels.count;
    }
  }

 private:
  [[nodiscard]] std::int64_t bands() const { return divide_up(pass_.count, blocking_.band); }

  // Bands differ by a tile at most, so that equal numbers of blocks are equal work.
  [[nodiscard]] Range rows_of(std::int64_t band) const {
    const std::int64_t tiles = divide_up(pass_.count, blocking_.tile);
    return parts_of(pass_.count, blocking_.tile, divide_up(band * tiles, bands()),
                    divide_up((band + 1) * tiles, bands()));
  }

  const Gemm* call_;
  std::pmr::memory_resource* memory_;
  std::int64_t end_;  // Of its rows.
  Owned<Product> product_;
  RowBlocking blocking_;
  Sections sections_;
  Range pass_;                  // The rows of x that the product holds.
  Buffer<float> token_scales_;  // [pass rows]
};

using Count = std::int64_t (Job::*)() const;

std::int64_t total(std::span<const Job> jobs, Count count) {
  std::int64_t sum = 0;
  for (const Job& job : jobs) sum += (job.*count)();
  return sum;
}

// Items are numbered through each job in turn. Does those from `begin` to `end`.
void work_on(std::span<Job> jobs, Count count, auto work, std::int64_t begin, std::int64_t end) {
  for (Job& job : jobs) {
    if (end <= 0) return;
    const std::int64_t items = (job.*count)();
    if (begin < items) (job.*work)(std::max<std::int64_t>(begin, 0), std::min(end, items));
    begin -= items;
    end -= items;
  }
}

void prepare(std::span<Job> jobs, const ParallelFor& threads) {
  run_parallel(threads, total(jobs, &Job::parts), [&](std::int64_t begin, std::int64_t end) {
    work_on(jobs, &Job::parts, &Job::prepare_parts, begin, end);
  });
}

// Cores differ in speed, so a thread's range says only how large its portions should be. They
// start at half of its share and shrink, so there are few, and the threads still end together.
void share_blocks(std::span<Job> jobs, const ParallelFor& threads) {
  constexpr std::int64_t kMostPortions = 16;
  // Taking a portion costs a trip between cores, and interrupts the prefetching of weights.
  constexpr std::int64_t kLeastProducts = std::int64_t{1} << 19;
  const std::int64_t blocks = total(jobs, &Job::blocks);
  const std::int64_t block_products = total(jobs, &Job::products) / blocks;
  const std::int64_t together =
      std::ranges::max_element(jobs, {}, &Job::blocks_together)->blocks_together();
  std::atomic<std::int64_t> taken = 0;
  run_parallel(threads, blocks, [&](std::int64_t begin, std::int64_t end) {
    const std::int64_t portions =
        std::clamp<std::int64_t>((end - begin) * block_products / kLeastProducts, 1, kMostPortions);
    const auto whole_groups = [&](std::int64_t count) {
      return divide_up(count, together) * together;
    };
    const std::int64_t least =
        std::min(whole_groups(divide_up(end - begin, portions)), end - begin);
    for (std::int64_t left = blocks; left > 0; left = blocks - taken.load()) {
      const std::int64_t size = std::max(whole_groups(left * (end - begin) / blocks / 2), least);
      const std::int64_t first = taken.fetch_add(size);
      work_on(jobs, &Job::blocks, &Job::compute_blocks, first, first + size);
    }
  });
}

}  // namespace

void run_together(std::span<const Gemm> calls, const InstructionSet& set, const Context& context) {
  const ParallelFor this_thread;
  const ParallelFor& threads = context.parallel_for;
  std::pmr::vector<Job> jobs(context.memory);
  std::int64_t next_row = 0;  // Of the first call.
  while (!calls.empty() || !jobs.empty()) {
    std::int64_t inputs = total(jobs, &Job::inputs);
    while (!calls.empty() && inputs < kRoundInputs) {
      const Gemm& call = calls.front();
      const auto [rows, in_bfloat16] = find_alike_rows(call, next_row, set, context);
      jobs.emplace_back(call, rows, make_product(call, set, in_bfloat16, context), context.memory);
      inputs += jobs.back().inputs();
      next_row = (rows.first + rows.count) % call.x.rows;
      if (next_row == 0) calls = calls.subspan(1);
    }
    prepare(jobs, inputs < kLeastParallelInputs ? this_thread : threads);
    const std::int64_t products = total(jobs, &Job::products);
    share_blocks(jobs, products < kLeastParallelProducts ? this_thread : threads);
    for (Job& job : jobs) job.go_to_next_pass();
    std::erase_if(jobs, [](const Job& job) { return job.is_done(); });
  }
}

}  // namespace needlefish::cpu
