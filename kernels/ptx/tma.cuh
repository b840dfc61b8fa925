// TMA copies, which one thread starts. Addresses and sizes are multiples of 16.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/sync.cuh"
#include "layout/arguments.h"

namespace needlefish::kernels {

NEEDLEFISH_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// With kBlocks above 1, the copy is multicast to the same address in each block of the cluster, and
// counts on each block's own barrier.
template <int kBlocks>
NEEDLEFISH_DEVICE void stream_bytes(SharedAddress to, const void* from, int bytes, u64 policy,
                                    Barrier barrier) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier.address), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1], %2, [%3], %4, %5;" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier.address), "h"(u16{(1 << kBlocks) - 1}), "l"(policy)
        : "memory");
  }
}

NEEDLEFISH_DEVICE void load_bytes(SharedAddress to, const void* from, int bytes, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier.address)
      : "memory");
}

// Elements outside the tensor arrive as zeros, and count on the barrier like the rest.
NEEDLEFISH_DEVICE void load_box(SharedAddress to, const TensorMap& map, int row, int column,
                                Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier.address)
      : "memory");
}

// This form is for weights. It takes a cache policy, and multicasts as stream_bytes() does.
template <int kBlocks>
NEEDLEFISH_DEVICE void stream_box(SharedAddress to, const TensorMap& map, int row, int column,
                                  u64 policy, Barrier barrier) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(barrier.address), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(barrier.address), "h"(u16{(1 << kBlocks) - 1}),
        "l"(policy)
        : "memory");
  }
}

// Elements outside the tensor are dropped.
NEEDLEFISH_DEVICE void store_box(const TensorMap& map, int row, int column, SharedAddress from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
}

// Returns when all but the last kPending of this thread's stores have read their shared memory.
template <int kPending = 0>
NEEDLEFISH_DEVICE void wait_for_box_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The result is where the swizzle puts a byte of a box with rows of 64 or 128 bytes. Each line of
// 128 bytes permutes its 16-byte units in a different way.
template <int kRowBytes>
NEEDLEFISH_DEVICE u32 swizzled_offset(u32 row, u32 byte) {
  return row * kRowBytes + (byte ^ row % 8 / (kLineBytes / kRowBytes) * 16);
}

}  // namespace needlefish::kernels
