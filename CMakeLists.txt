cmake_minimum_required(VERSION 3.25)

set(COHORT_DEPS "${CMAKE_CURRENT_LIST_DIR}/.deps" CACHE PATH "The folder that tools/setup.sh fills")
file(REAL_PATH "${COHORT_DEPS}" COHORT_DEPS)
set(CMAKE_CUDA_COMPILER "${COHORT_DEPS}/cuda/bin/nvcc" CACHE FILEPATH "The CUDA 13.0 compiler")
set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "The GPU architectures to compile for")
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "Flags of a release build")

project(cohort VERSION 0.3.0 LANGUAGES CXX CUDA)

include(cmake/Targets.cmake)
include(cmake/SystemLibraries.cmake)
include(cmake/Wheels.cmake)
enable_testing()

# Each folder is one library, which uses only those before it.
foreach(folder proto runtime kernels text model data columnar rewards job rollout learner services cli)
  add_subdirectory(${folder})
endforeach()
add_subdirectory(tests)
add_subdirectory(bench)
include(cmake/Install.cmake)
