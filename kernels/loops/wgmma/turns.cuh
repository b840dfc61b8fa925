// Turns order the wgmmas of a block's warpgroups.
//
// Left alone, the warpgroups interleave their wgmmas, finish together, and then all promote their
// accumulators while the tensor cores stand idle. In turns, one promotes while another multiplies.
#pragma once

#include "kernels/ptx/sync.cuh"
#include "layout/kernel_config.h"

namespace needlefish::kernels {

// Each turn is a named barrier, at which one warpgroup waits and the one before it arrives.
template <bool kIsEnabled>
class Turns {
 public:
  // The first `count` warpgroups call this for each tile, and must take the same number of turns.
  NEEDLEFISH_DEVICE void start(int warpgroup, int count) {
    own_ = kFirstBarrier + warpgroup;
    next_ = warpgroup + 1 == count ? kFirstBarrier : own_ + 1;
    has_others_ = kIsEnabled && count > 1;
    must_wait_ = has_others_ && warpgroup > 0;
  }

  NEEDLEFISH_DEVICE void wait() {
    if (must_wait_) sync_named(own_, kThreads);
    must_wait_ = has_others_;
  }

  NEEDLEFISH_DEVICE void pass() const {
    if (has_others_) arrive_named(next_, kThreads);
  }

  // The first warpgroup takes up the last turn that was passed, which resets the barriers.
  NEEDLEFISH_DEVICE void finish() {
    if (own_ == kFirstBarrier) wait();
  }

 private:
  static constexpr int kFirstBarrier = 8;  // Lower ones belong to sync_warpgroup().
  static constexpr int kThreads = 2 * kWarpgroupThreads;

  int own_ = 0;
  int next_ = 0;
  bool has_others_ = false;
  bool must_wait_ = false;  // The first warpgroup's first turn is free.
};

}  // namespace needlefish::kernels
