target_sources(needlefish PRIVATE pack.cpp packed_layout.cpp)
