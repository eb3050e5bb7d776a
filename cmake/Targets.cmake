# Compiler settings, and the functions that turn a folder into a target.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20) # CMake knows these from 3.25.2 on.
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

find_program(CCACHE ccache)
if(CCACHE)
  set(launcher "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" CCACHE_DEPEND=1
      "${CCACHE}")
  set(CMAKE_CXX_COMPILER_LAUNCHER ${launcher})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${launcher})
endif()
find_program(MOLD mold)
if(MOLD)
  add_link_options(-fuse-ld=mold)
endif()

option(COHORT_WERROR "Treat compiler warnings as errors" OFF)
# GCC 12 raises false alarms of the last two kinds inside std::string and std::optional.
set(warnings -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND warnings -Wno-restrict -Wno-maybe-uninitialized)
  list(APPEND warnings -Wno-subobject-linkage) # It takes a unity build's files for headers.
endif()
if(COHORT_WERROR)
  list(APPEND warnings -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
add_link_options(LINKER:--as-needed)
include_directories("${PROJECT_SOURCE_DIR}")

add_custom_target(cohort_tests)
add_custom_target(cohort_benchmarks)

function(cohort_add_folders)
  list(TRANSFORM ARGN APPEND /CMakeLists.txt OUTPUT_VARIABLE patterns)
  foreach(pattern IN LISTS patterns)
    file(GLOB_RECURSE lists CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" "${pattern}")
    foreach(list IN LISTS lists)
      cmake_path(GET list PARENT_PATH folder)
      add_subdirectory("${folder}")
    endforeach()
  endforeach()
endfunction()

# cohort_library(NAME [PUBLIC deps...] [PRIVATE deps...]) builds this folder's .cc and .cu files.
# Libraries are shared and may leave no symbol undefined, so the linker enforces the layering.
function(cohort_library name)
  cmake_parse_arguments(arg "" "" "PUBLIC;PRIVATE" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS *.cc *.cu)
  add_library(${name} SHARED ${sources})
  set_target_properties(${name} PROPERTIES DEFINE_SYMBOL "")
  target_link_libraries(${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  target_link_options(${name} PRIVATE LINKER:--no-undefined)
endfunction()

# cohort_test_program(NAME SOURCES files... DEPS deps...) is a program that only tests run.
function(cohort_test_program name)
  cmake_parse_arguments(arg "" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} EXCLUDE_FROM_ALL ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test")
  target_link_libraries(${name} PRIVATE ${arg_DEPS})
  target_compile_options(${name} PRIVATE -O0) # Optimising test bodies doubles their build time.
  add_dependencies(cohort_tests ${name})
endfunction()

# cohort_test(NAME deps...) builds this folder's *_test.cc files into one GoogleTest program.
function(cohort_test name)
  file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
  cohort_test_program(${name} SOURCES ${sources} DEPS ${ARGN} cohort_test_support GTest::gmock_main)
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

# cohort_benchmark(NAME SOURCES files... DEPS deps...)
function(cohort_benchmark name)
  cmake_parse_arguments(arg "" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} EXCLUDE_FROM_ALL ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/benchmark")
  target_link_libraries(${name} PRIVATE ${arg_DEPS})
  add_dependencies(cohort_benchmarks ${name})
endfunction()
