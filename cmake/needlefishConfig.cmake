include("${CMAKE_CURRENT_LIST_DIR}/needlefishTargets.cmake")
