# Sets NEEDLEFISH_CUDA_INCLUDE_DIR to a folder with cuda.h and nvrtc.h, which are all that the build
# needs of CUDA: the toolkit's, or else that of NVIDIA's Python packages.

function(needlefish_holds_cuda_headers result folder)
  if(NOT EXISTS ${folder}/cuda.h OR NOT EXISTS ${folder}/nvrtc.h)
    set(${result} FALSE PARENT_SCOPE)
    return()
  endif()
  file(STRINGS ${folder}/cuda.h version REGEX "^#define CUDA_VERSION [0-9]+")
  string(REGEX MATCH "[0-9]+" version "${version}")
  if(version LESS 12000)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# pip's isolated build environment is gone by the next build.
if(NOT EXISTS "${NEEDLEFISH_CUDA_INCLUDE_DIR}/cuda.h")
  unset(NEEDLEFISH_CUDA_INCLUDE_DIR CACHE)
endif()

find_path(NEEDLEFISH_CUDA_INCLUDE_DIR cuda.h
  HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH
  PATHS /usr/local/cuda /opt/cuda
  PATH_SUFFIXES include
  VALIDATOR needlefish_holds_cuda_headers
  DOC "A folder that holds cuda.h and nvrtc.h, of CUDA 12 or later")

if(NOT NEEDLEFISH_CUDA_INCLUDE_DIR)
  find_package(Python COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
    OUTPUT_VARIABLE nvidia_packages
    ERROR_QUIET)
  find_path(NEEDLEFISH_CUDA_INCLUDE_DIR cuda.h
    HINTS ${nvidia_packages}
    PATH_SUFFIXES cu13/include
    VALIDATOR needlefish_holds_cuda_headers)
endif()

if(NOT NEEDLEFISH_CUDA_INCLUDE_DIR)
  message(FATAL_ERROR "cuda.h and nvrtc.h, of CUDA 12 or later, were not found. Set CUDA_HOME to a "
    "toolkit, or run: pip install 'nvidia-cuda-runtime==13.*' 'nvidia-cuda-nvrtc==13.*'")
endif()
