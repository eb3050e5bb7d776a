# Preloaded, it takes the place of the driver and of the calls into CUDA's libraries.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(stand_in MODULE EXCLUDE_FROM_ALL ${sources})
target_include_directories(stand_in SYSTEM PRIVATE "${COHORT_DEPS}/cuda/include"
  "${COHORT_DEPS}/site/nvidia/nccl/include" "${COHORT_DEPS}/site/nvidia/cudnn/include")
target_link_options(stand_in PRIVATE LINKER:-soname,libcuda.so.1 LINKER:-Bsymbolic)
set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/stand_in")
add_dependencies(cohort_tests stand_in)
