# None of this needs a GPU or a CUDA compiler.
add_library(needlefish_tuning STATIC
  candidates.cpp
  constants_file.cpp
  fit.cpp
  least_squares.cpp
  report.cpp
  sweep_file.cpp
  trial.cpp
)
find_package(Threads REQUIRED)
target_link_libraries(needlefish_tuning PUBLIC needlefish::needlefish Threads::Threads)

add_executable(fit_costs fit_costs.cpp)
target_link_libraries(fit_costs PRIVATE needlefish_tuning)
