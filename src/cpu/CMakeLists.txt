target_sources(needlefish PRIVATE
  bfloat16_product.cpp
  bundles.cpp
  epilogue.cpp
  expert_block.cpp
  float_product.cpp
  instruction_sets.cpp
  integer_product.cpp
  linear.cpp
  norm.cpp
  pack.cpp
  pack_groups.cpp
  packed_layout.cpp
  run_panels.cpp
  schedule.cpp
  tokens.cpp
  isa/portable.cpp
)
# A fused multiply-add would round some codes otherwise than a GPU does.
set_source_files_properties(tokens.cpp TARGET_DIRECTORY needlefish
  PROPERTIES COMPILE_OPTIONS "-ffp-contract=off")

# The further arguments are its compiler flags.
function(add_instruction_set file)
  target_sources(needlefish PRIVATE "isa/${file}")
  set_source_files_properties("isa/${file}" TARGET_DIRECTORY needlefish
    PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

# Without fused multiply-adds, every set's passes over rows give the same bits. GCC vectorises a
# choice between floats only if no comparison may trap.
set(row_flags -ffp-contract=off -fno-trapping-math)
add_instruction_set(portable_rows.cpp ${row_flags})

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64")
  add_instruction_set(avx2.cpp -mavx2 -mfma -mf16c)
  add_instruction_set(avx2_rows.cpp -mavx2 ${row_flags})
  add_instruction_set(avx_vnni.cpp -mavx2 -mfma -mf16c -mavxvnni)
  add_instruction_set(avx512.cpp -mavx512f -mavx512bw)
  add_instruction_set(avx512_rows.cpp -mavx512f -mavx512bw ${row_flags})
  add_instruction_set(avx512_vnni.cpp -mavx512f -mavx512bw -mavx512vnni)
  add_instruction_set(avx512_bf16.cpp -mavx512f -mavx512bw -mavx512bf16)
  add_instruction_set(amx.cpp -mavx512f -mavx512bw)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon_dotprod.cpp -march=armv8.2-a+dotprod)
  add_instruction_set(neon_i8mm.cpp -march=armv8.2-a+dotprod+i8mm)
endif()
