# Compiler settings, and the functions that turn a folder into a target.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20) # CMake knows these from 3.25.2 on.
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/cohort")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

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

# A unity build compiles each subfolder as one unit, so a change rebuilds only that subfolder.
function(cohort_add_sources target)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  target_sources(${target} PRIVATE ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS sources)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${PROJECT_SOURCE_DIR}" OUTPUT_VARIABLE path)
    cmake_path(GET path PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "${folder}" group)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# cohort_library(NAME USES folders... [PUBLIC deps...] [PRIVATE deps...]) builds this folder.
# It is shared and may leave no symbol undefined, so the linker enforces what it may use.
function(cohort_library name)
  cmake_parse_arguments(arg "" "" "USES;PUBLIC;PRIVATE" ${ARGN})
  list(TRANSFORM arg_USES PREPEND cohort_)
  add_library(cohort_${name} SHARED)
  cohort_add_sources(cohort_${name} *.cc *.cu)
  set_target_properties(cohort_${name} PROPERTIES DEFINE_SYMBOL "")
  target_link_libraries(cohort_${name} PUBLIC ${arg_USES} ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  target_link_options(cohort_${name} PRIVATE LINKER:--no-undefined)
  set_property(GLOBAL APPEND PROPERTY COHORT_LIBRARIES cohort_${name})
  set_property(GLOBAL APPEND PROPERTY COHORT_DEPENDENCIES ${arg_PUBLIC} ${arg_PRIVATE})
endfunction()
