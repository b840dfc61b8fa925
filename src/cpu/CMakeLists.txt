target_sources(needlefish PRIVATE
  instruction_sets.cpp
  linear.cpp
  pack.cpp
  packed_layout.cpp
  tokens.cpp
  isa/portable.cpp
)
# A fused multiply-add would round some codes otherwise than a GPU does.
set_source_files_properties(tokens.cpp TARGET_DIRECTORY needlefish
  PROPERTIES COMPILE_OPTIONS "-ffp-contract=off")

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64")
  target_sources(needlefish PRIVATE isa/avx2.cpp isa/avx512.cpp)
  set_source_files_properties(isa/avx2.cpp TARGET_DIRECTORY needlefish
    PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(isa/avx512.cpp TARGET_DIRECTORY needlefish
    PROPERTIES COMPILE_OPTIONS "-mavx512f")
endif()
