// The numbers in the cost model. `make tune` fits them to a GPU: see docs/tuning.md.
#pragma once

namespace needlefish::cuda {

// A name ends in its unit, where "us" is a microsecond. All are positive doubles.
struct CostConstants {
  // Memory.
  double dram_bytes_per_us;  // Above the real rate, which the soft maximum makes up for.
  double l2_bytes_per_us;
  double sparse_l2_bytes_per_us;  // Nearer the real rate, since little else hides it.
  double scratch_bytes_per_us;    // Parts of K are written, and then read.
  double memory_latency_us;
  double split_sector_row_us;  // For the copy engine to fetch a record of such a row.

  // Rates within one SM.
  double first_stage_bytes_per_us;
  double shared_bytes_per_us;
  double output_bytes_per_us;
  double block_sum_bytes_per_us;
  double cluster_sum_bytes_per_us;

  // Starting blocks.
  double launch_us;
  double cluster_launch_us;
  double second_kernel_us;
  double exposed_restart_us;  // Of each round of blocks after the first.
  double hidden_restart_us;
  double unused_strip_share;  // Of the loop's time, for room that could have been stages.

  // What a warp runs to decode its slab of a record. Codes for 16-bit x count as 100.
  double marlin_instructions;
  double marlin_lookup_instructions;
  double tile_instructions;
  double row_order_instructions;
  double int8_instructions;
  double folded_int8_instructions;
  double fp8_instructions;
  double folded_fp8_instructions;
  double sparse_decoding_share;

  // What it runs to scale the sums of a chunk.
  double column_scaling_instructions;
  double sparse_promoting_instructions;
  double int8_scaling_instructions;
  double fp8_scaling_instructions;
  double scaling_instruction_us;

  // A record in a busy SM. A chunk is of 16-bit x, and decoding is of 100 instructions.
  double sparse_chunk_share;
  double wgmma_chunk_us;
  double wgmma_exposed_chunk_us;
  double wgmma_decoding_us;
  double wgmma_chunk_beside_decoding_us;
  double mma_decoding_us;
  double mma_decoding_per_warp_us;
  double mma_chunk_us;
  double mma_copying_chunk_us;
  double mma_widening_us;
  double mma_widening_chunk_us;

  // A stage in an idle SM: a fixed time, and a share of a record's in a busy one.
  double mma_stage_us;
  double mma_stage_share;
  double paired_stage_us;
  double drained_stage_us;
  double drained_stage_share;
  double byte_stage_us;
  double byte_stage_share;
  double sparse_stage_us;
  double sparse_stage_share;
  double wide_stage_us;
  double cramped_stage_us;  // With registers to decode only one step ahead.
};

}  // namespace needlefish::cuda
