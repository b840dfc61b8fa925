// The numbers in the cost model. `make tune` fits them to a GPU: see docs/tuning.md.
#pragma once

namespace needlefish::cuda {

// A name ends in its unit, where "us" is a microsecond. Shares, factors and powers have none. All
// are positive doubles.
struct CostConstants {
  // Fetching, by the whole GPU.
  double dram_bytes_per_us;
  double l2_weight_bytes_per_us;
  double l2_x_bytes_per_us;
  double unmerged_share;          // Of the weights, that each further run of tokens reads from L2.
  double x_merging_factor;        // Reads of x that L2 merges with each, if M is one run of tokens.
  double split_x_merging_factor;  // Likewise, but divided among the parts of K in a cluster.
  double expert_reread_share;     // Of an expert's weights, that each further run misses in L2.
  double reread_share_per_gigabyte;  // Of a weight, that a further run of tokens misses in L2.
  double prefetched_share;           // Of the stages, that fill while x is being quantised.
  double uneven_share;  // Of what the busiest SM fetches beyond the mean, that comes late.
  double tail_share;    // Of reading the weights, that the slowest SM adds.
  double tail_share_per_megabyte;  // That it has in flight.

  // Fetching, by one SM.
  double memory_latency_us;
  double inflow_bytes_per_us;
  double small_x_share;  // Of its x, that the small-M loop does not find in L1.
  double producer_stage_us;
  double copy_us;              // For the producer to start one.
  double split_sector_row_us;  // For the copy engine to fetch a record of such a row.

  // Starting kernels and blocks.
  double wgmma_launch_us;
  double small_launch_us;
  double mma_launch_us;
  double warp_launch_us;
  double cluster_launch_us;
  double cluster_block_us;
  double quantizer_us;
  double quantizer_values_per_us;
  double crowding_share;  // Of a tile, that the quantiser's blocks push onto a busy SM.

  // Each round of blocks after the first.
  double next_tile_us;  // In a persistent block.
  double exposed_restart_us;
  double hidden_restart_us;
  double cluster_restart_us;
  double exposed_ending_share;  // Of ending a block, where the SM has others.
  double last_round_share;      // How strictly the last round follows the others.

  // Ending a block.
  double sum_us;         // Of the parts of a split K.
  double late_sum_us;    // The same, where their buffer reuses the stages.
  double shared_sum_us;  // Of the halves of a shared strip.
  double block_sum_bytes_per_us;
  double pair_sum_bytes_per_us;
  double cluster_sum_bytes_per_us;
  double output_bytes_per_us;
  double staging_us;
  double staged_bytes_per_us;
  double second_kernel_us;
  double scratch_bytes_per_us;  // Parts of K are written, and then read.

  // Decoding a record. "Wide" is for 16-bit x.
  double wide_decoding_us;
  double wide_byte_decoding_us;  // Of 8-bit codes.
  double int8_decoding_us;
  double folded_int8_decoding_us;
  double fp8_decoding_us;
  double direct_decoding_us;
  double folded_fp8_factor;
  double marlin_factor;
  double marlin_lookup_factor;
  double row_order_factor;
  double sparse_decoding_factor;

  // Scaling a chunk of products.
  double int8_scaling_us;
  double fp8_scaling_us;
  double int4_fp8_scaling_us;
  double column_scaling_us;  // Each column's scale is loaded from shared memory.
  double sparse_scaling_us;
  double swapped_scaling_us;
  double pass_us;  // Each pass over a record after the first.

  // Multiplying a chunk.
  double wgmma_chunk_us;
  double wgmma_byte_chunk_us;
  double mma_chunk_us;
  double mma_byte_chunk_us;
  double sparse_chunk_factor;

  // The wgmma loop, in a busy SM.
  double wide_issue_share;  // Of multiplying, that does not overlap decoding.
  double byte_issue_share;
  double shared_bytes_per_us;
  double shared_strip_share;  // Of a strip's work, that sharing it adds to each half.

  // The loops of mma.sync, in a busy SM. The factors are of the times above.
  double mma_decoding_factor;
  double small_decoding_factor;
  double mma_direct_factor;
  double mma_scaling_factor;
  double mma_copying_bytes_per_us;  // Of x.
  double spread_strip_share;  // Of a strip's work, that a narrow tile saves by spreading its slabs.
  double mma_widening_us;
  double mma_widening_chunk_us;

  // A stage in an idle SM takes a fixed time, and multiples of its work in a busy one.
  double wide_stage_us;
  double cramped_stage_us;  // With registers to decode only one step ahead.
  double byte_stage_us;
  double drained_stage_us;
  double lone_decoding_factor;
  double wide_multiplying_factor;
  double byte_multiplying_factor;
  double drained_decoding_factor;
  double drained_multiplying_factor;
  double lone_scaling_factor;
  double small_stage_us;
  double small_stage_factor;
  double mma_stage_us;
  double mma_stage_factor;
};

}  // namespace needlefish::cuda
