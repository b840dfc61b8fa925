target_sources(needlefish PRIVATE
  architecture.cpp
  chooser.cpp
  cost_model.cpp
  kernel_text.cpp
  launch.cpp
  launcher.cpp
  linear.cpp
  pack.cpp
  pack_codes.cpp
  pack_scales.cpp
  possible_kernels.cpp
  readable_x.cpp
  sections.cpp
  tilings.cpp
)
add_subdirectory(runtime)
