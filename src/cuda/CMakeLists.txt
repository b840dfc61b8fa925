target_sources(needlefish PRIVATE
  chooser.cpp
  cost_model.cpp
  kernel_text.cpp
  launch.cpp
  linear.cpp
  pack.cpp
  sections.cpp
  tilings.cpp
)
add_subdirectory(runtime)
