# Builds glm_jax._src._native from custom_calls/. pip runs this through scikit-build-core.
cmake_minimum_required(VERSION 3.25)
project(glm_jax LANGUAGES CXX)

set(GLM_JAX_CUDA AUTO CACHE STRING
    "ON, OFF, AUTO (ON when nvcc is found), or EMULATED to run the kernels on the CPU in tests")
set(GLM_JAX_CUDA_ARCHITECTURES "90a;100f" CACHE STRING "What follows sm_ in nvcc's GPU names")
if(NOT GLM_JAX_CUDA MATCHES "^(AUTO|ON|OFF|EMULATED)$")
  message(FATAL_ERROR "GLM_JAX_CUDA must be AUTO, ON, OFF or EMULATED, not ${GLM_JAX_CUDA}")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# The module then needs only the driver, whichever CUDA runtime jax brings.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0] + '/include', end='')"
  OUTPUT_VARIABLE xla_include COMMAND_ERROR_IS_FATAL ANY)

file(GLOB host_sources CONFIGURE_DEPENDS custom_calls/*.cc custom_calls/*/*.cc)
file(GLOB cuda_sources CONFIGURE_DEPENDS custom_calls/*/*.cu)
file(GLOB hopper_sources CONFIGURE_DEPENDS custom_calls/hopper/*.cu)
list(FILTER cuda_sources EXCLUDE REGEX "custom_calls/hopper/[^/]*$")

Python_add_library(_native MODULE WITH_SOABI ${host_sources})
target_include_directories(_native PRIVATE custom_calls)
target_include_directories(_native SYSTEM PRIVATE ${xla_include})
target_link_libraries(_native PRIVATE pybind11::headers Threads::Threads ${CMAKE_DL_LIBS}
                                      $<$<PLATFORM_ID:Linux>:rt>)
# XLA's headers trip these two warnings.
target_compile_options(_native PRIVATE
                       $<$<COMPILE_LANGUAGE:CXX>:-Wno-attributes -Wno-return-type>)
install(TARGETS _native LIBRARY DESTINATION glm_jax/_src)

if(GLM_JAX_CUDA STREQUAL "OFF")
  return()
endif()

# Where pip has brought nvcc, build_backend.py names it in CUDA_HOME.
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  if(NOT GLM_JAX_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "GLM_JAX_CUDA is ${GLM_JAX_CUDA}, and nvcc is not on the PATH")
  endif()
  message(STATUS "No nvcc: building glm-jax for CPU only")
  return()
endif()

# Neither `nvcc --list-gpu-code` nor older CMakes know names such as 100f, so try each on nvcc.
foreach(architecture IN LISTS GLM_JAX_CUDA_ARCHITECTURES)
  set(flag -gencode=arch=compute_${architecture},code=sm_${architecture})
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} ${flag} --dryrun -c -x cu /dev/null
                  RESULT_VARIABLE refused OUTPUT_QUIET ERROR_QUIET)
  if(NOT refused)
    list(APPEND architectures ${flag})
  elseif(GLM_JAX_CUDA STREQUAL "AUTO")
    message(WARNING "This nvcc cannot compile for sm_${architecture}; CUDA 12.9 covers every GPU")
  else()
    message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} cannot compile for sm_${architecture}")
  endif()
endforeach()
if(NOT architectures)
  message(WARNING "Building glm-jax for CPU only")
  return()
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)

# pip's toolkit has lib/ where nvcc expects lib64/, and no libcudart.so without a version.
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH nvcc_folder)
if(EXISTS ${nvcc_folder}/../lib/libcudart.so.13 AND NOT EXISTS ${nvcc_folder}/../lib64)
  set(CUDA_CUDART ${nvcc_folder}/../lib/libcudart.so.13 CACHE FILEPATH "The CUDA runtime")
  string(APPEND CMAKE_CUDA_FLAGS_INIT " -L\"${nvcc_folder}/../lib\"")
endif()
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
target_link_libraries(_native PRIVATE CUDA::cudart_static)

if(GLM_JAX_CUDA STREQUAL "EMULATED")
  # These kernels wait for other blocks or the host, copy on a stream or call a library.
  list(FILTER cuda_sources EXCLUDE REGEX "custom_calls/(comm|cublas|mailbox|offload)/[^/]*$")
  set_source_files_properties(${cuda_sources} PROPERTIES
                              LANGUAGE CXX COMPILE_OPTIONS "-include;intrinsics.h")
  file(GLOB emulator_sources CONFIGURE_DEPENDS tests/emulator/*.cc)
  target_sources(_native PRIVATE ${cuda_sources} ${emulator_sources})
  target_include_directories(_native BEFORE PRIVATE tests/emulator)
  target_compile_definitions(_native PRIVATE GLM_EMULATED)
  target_compile_options(_native PRIVATE -O1 -fno-strict-aliasing)
else()
  target_sources(_native PRIVATE ${cuda_sources})
  target_compile_definitions(_native PRIVATE GLM_WITH_CUDA)
  set(options --expt-relaxed-constexpr -Xcompiler=-O1)
  set_source_files_properties(${cuda_sources} PROPERTIES COMPILE_OPTIONS
                              "${architectures};${options}")
  set(hopper -gencode=arch=compute_90a,code=sm_90a)
  if(hopper IN_LIST architectures)
    target_sources(_native PRIVATE ${hopper_sources})
    set_source_files_properties(${hopper_sources} PROPERTIES COMPILE_OPTIONS "${hopper};${options}")
  endif()
  set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES OFF)
endif()
