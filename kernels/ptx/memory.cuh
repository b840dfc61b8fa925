// Loads and stores that a thread makes itself.
#pragma once

#include "kernels/ptx/common.cuh"
#include "kernels/ptx/sync.cuh"

namespace needlefish::kernels {

// Up to 16 bytes in registers.
template <int kBytes>
struct Words {
  u32 word[ceil_div(kBytes, 4)];
};

// This cache policy suits data that is read once, like weights, and should leave L2 first.
NEEDLEFISH_DEVICE u64 streaming_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

NEEDLEFISH_DEVICE u64 normal_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// Weights are streamed, unless later blocks will read the same ones.
NEEDLEFISH_DEVICE u64 weight_policy(bool is_read_again) {
  return is_read_again ? normal_policy() : streaming_policy();
}

// The result is zeros if the load is not enabled.
NEEDLEFISH_DEVICE Words<16> load_past_l1(const void* from, bool enabled, u64 l2_policy) {
  Words<16> result{};
  u32* w = result.word;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %6, 0;\n"
      "@p ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5; }"
      : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
      : "l"(from), "l"(l2_policy), "r"(u32{enabled})
      : "memory");
  return result;
}

// These two give zero if they are not enabled. No kernel that is running may write the value, so
// ptxas is free to gather such loads ahead of the stores between them.
NEEDLEFISH_DEVICE u32 load_constant_if(bool enabled, const u32* from) {
  u32 value = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u32 %0, [%1]; }"
               : "+r"(value)
               : "l"(from), "r"(u32{enabled}));
  return value;
}

NEEDLEFISH_DEVICE u32 load_constant_if(bool enabled, const u16* from) {
  u32 value = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u16 %0, [%1]; }"
               : "+r"(value)
               : "l"(from), "r"(u32{enabled}));
  return value;
}

// The condition is a predicate. Given a branch, the compiler would work out each value inside its
// own, one after another.
NEEDLEFISH_DEVICE void store_if(bool enabled, u16* to, u16 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u16 [%0], %1; }" ::"l"(to),
               "h"(value), "r"(u32{enabled})
               : "memory");
}

NEEDLEFISH_DEVICE void store_if(bool enabled, u32* to, u32 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(to),
               "r"(value), "r"(u32{enabled})
               : "memory");
}

NEEDLEFISH_DEVICE void store_if(bool enabled, uint2* to, uint2 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.u32 [%0], {%1, %2}; }" ::"l"(to),
      "r"(value.x), "r"(value.y), "r"(u32{enabled})
      : "memory");
}

// A SharedBytes is an address in two parts. Add the part that differs between lanes, and give
// load() the part that is known at compile time, which then costs no instruction.
struct SharedBytes {
  SharedAddress base;

  NEEDLEFISH_DEVICE SharedBytes operator+(u32 bytes) const { return {base + bytes}; }

  template <int kBytes>
  NEEDLEFISH_DEVICE Words<kBytes> load(int offset) const {
    Words<kBytes> result;
    u32* w = result.word;
    const SharedAddress address = base + offset;
    if constexpr (kBytes == 16) {
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "r"(address));
    } else if constexpr (kBytes == 8) {
      asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(address));
    } else if constexpr (kBytes == 4) {
      asm volatile("ld.shared.u32 %0, [%1];" : "=r"(w[0]) : "r"(address));
    } else {
      static_assert(kBytes == 2);
      asm volatile("ld.shared.u16 %0, [%1];" : "=r"(w[0]) : "r"(address));
    }
    return result;
  }
};

template <class T>
NEEDLEFISH_DEVICE T load_shared(SharedAddress address) {
  return bit_cast<T>(SharedBytes{address}.load<sizeof(T)>(0));
}

template <class T>
NEEDLEFISH_DEVICE void store_shared(SharedAddress address, T value) {
  const auto [w] = bit_cast<Words<sizeof(T)>>(value);
  if constexpr (sizeof(T) == 16) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(w[0]), "r"(w[1]),
                 "r"(w[2]), "r"(w[3])
                 : "memory");
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address), "r"(w[0]), "r"(w[1])
                 : "memory");
  } else {
    static_assert(sizeof(T) == 4);
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(w[0]) : "memory");
  }
}

NEEDLEFISH_DEVICE void store_shared(SharedAddress address, u16 value) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(value) : "memory");
}

NEEDLEFISH_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

NEEDLEFISH_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Stores into block `rank`, and counts the 16 bytes on that block's barrier.
template <class T>
NEEDLEFISH_DEVICE void send_to_block(int rank, SharedAddress address, T value, Barrier barrier) {
  const auto [w] = bit_cast<Words<16>>(value);
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(in_block(address, rank)),
      "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(in_block(barrier.address, rank))
      : "memory");
}

// Four matrices of 8 rows by 16 bytes; lane i gives the address of row i % 8 of matrix i / 8.
NEEDLEFISH_DEVICE Words<16> load_matrices(SharedAddress row) {
  Words<16> result;
  u32* w = result.word;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "r"(row));
  return result;
}

// The copies below take their condition as a predicate, where the compiler might have branched.

// Copies 16 bytes, past L1.
NEEDLEFISH_DEVICE void stream_async(SharedAddress to, const void* from, bool enabled) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0;\n"
      "@p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2; }" ::"r"(to),
      "l"(from), "l"(streaming_policy()), "r"(u32{enabled})
      : "memory");
}

// kThreads threads copy kBytes between them. The addresses are those of this thread's first 16.
template <int kBytes, int kThreads>
NEEDLEFISH_DEVICE void stream_together(SharedAddress to, const u8* from, u32 thread) {
  // This changes no address, but hides that the address is a sum. When ptxas 13.0 folds a uniform
  // register into a cp.async that has a cache policy, it emits an illegal instruction.
  asm("min.u32 %0, %0, 0x7ffffff0;" : "+r"(to));
  constexpr int kStride = kThreads * 16;
#pragma unroll
  for (int offset = 0; offset < kBytes; offset += kStride) {
    const bool inside =
        offset + kStride <= kBytes || static_cast<int>(offset + thread * 16) < kBytes;
    stream_async(to + offset, from + offset, inside);
  }
}

enum class Through { kL1, kL2 };

#define NEEDLEFISH_COPY(level)                                               \
  asm volatile(                                                              \
      "{ .reg .pred p; setp.ne.u32 p, %3, 0;\n"                              \
      "@p cp.async." level ".shared.global [%0], [%1], 16, %2; }" ::"r"(to), \
      "l"(from), "r"(bytes), "r"(u32{enabled})                               \
      : "memory")

// Reads `bytes` and fills the rest of 16 with zeros.
template <Through kThrough>
NEEDLEFISH_DEVICE void copy_async(SharedAddress to, const void* from, int bytes, bool enabled) {
  if constexpr (kThrough == Through::kL1) {
    NEEDLEFISH_COPY("ca");
  } else {
    NEEDLEFISH_COPY("cg");
  }
}

#undef NEEDLEFISH_COPY

NEEDLEFISH_DEVICE void copy_word_async(SharedAddress to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

NEEDLEFISH_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
NEEDLEFISH_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace needlefish::kernels
