// Barriers and fences: within a block, across a cluster, and between kernels.
#pragma once

#include "kernels/ptx/common.cuh"

namespace needlefish::kernels {

// The result is the same address in another block of the cluster.
NEEDLEFISH_DEVICE SharedAddress in_block(SharedAddress address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// An mbarrier. A phase ends when all its arrivals, and all the bytes that they announced, are in.
struct Barrier {
  SharedAddress address;

  NEEDLEFISH_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  NEEDLEFISH_DEVICE void arrive(int count = 1) const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(count)
                 : "memory");
  }

  NEEDLEFISH_DEVICE void arrive_in_block(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, rank))
                 : "memory");
  }

  NEEDLEFISH_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity. A new barrier has just ended an odd one.
  NEEDLEFISH_DEVICE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }

  // This form also acquires data that other blocks of the cluster wrote.
  NEEDLEFISH_DEVICE void wait_for_cluster(u32 parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Makes new barriers visible to TMA and, after a cluster barrier, to other blocks.
NEEDLEFISH_DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders this thread's loads and stores of shared memory before TMA's later ones.
NEEDLEFISH_DEVICE void fence_for_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Unlike __syncthreads(), this lets warps come by different paths.
NEEDLEFISH_DEVICE void sync_block_from_any_path() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Barrier 0 belongs to the whole block.
NEEDLEFISH_DEVICE void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Warps may reach this one by different paths.
NEEDLEFISH_DEVICE void sync_named_from_any_path(int barrier, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The thread counts towards the barrier, and does not wait for it.
NEEDLEFISH_DEVICE void arrive_named(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

NEEDLEFISH_DEVICE void sync_warpgroup(int warpgroup) { sync_named(1 + warpgroup, 128); }

// This publishes no writes except those of fence_barrier_init().
NEEDLEFISH_DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

NEEDLEFISH_DEVICE void cluster_wait() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// From Hopper on, a kernel may start before the previous one in its stream has ended. Until this
// returns it must not touch global memory. Even the weights may be fresh, unless
// weights_are_ready() says otherwise.
NEEDLEFISH_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// In place of that wait, this makes visible the writes of kernels that are known to have ended.
// Compilers before CUDA 12.8 only have a fence that also releases, which takes 0.4 us more.
NEEDLEFISH_DEVICE void fence_for_ended_kernels() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.acquire.gpu;" ::: "memory");
#else
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
}

NEEDLEFISH_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <int kRegisters>
NEEDLEFISH_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
NEEDLEFISH_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace needlefish::kernels
