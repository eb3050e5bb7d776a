# Preloaded, this library takes the calls into CUDA and its libraries.
fake_library(sim_gpu cuda machine.cc counts.cc queue.cc cuda/*.cc effort/*.cc libraries/*.cc
  emulator/kernels.cc emulator/simt.cc)
target_compile_options(sim_gpu PRIVATE -O3 -fno-semantic-interposition)
add_custom_command(TARGET sim_gpu POST_BUILD VERBATIM WORKING_DIRECTORY "${PROJECT_BINARY_DIR}/test/sim_gpu"
  COMMAND sh -c "'${CMAKE_NM}' --defined-only libcuda.so.1 >symbols")

# A misaligned vector or an index outside its array, either of which a GPU would punish, traps.
set(traps -fsanitize=alignment,bounds,signed-integer-overflow -fsanitize-undefined-trap-on-error)
set_source_files_properties(emulator/kernels.cc PROPERTIES
  COMPILE_OPTIONS "-O2;${traps};-fno-strict-aliasing;-Wno-unknown-pragmas")
# The fortified longjmp refuses to change stacks.
set_source_files_properties(emulator/simt.cc PROPERTIES COMPILE_OPTIONS "-O2;-U_FORTIFY_SOURCE")

# The first loads this one in a process that has LibTorch.
add_library(sim_aten MODULE EXCLUDE_FROM_ALL)
cohort_add_sources(sim_aten aten/*.cc)
target_link_libraries(sim_aten PRIVATE wheel::torch)
target_compile_options(sim_aten PRIVATE -O1)

add_library(planted_faults MODULE EXCLUDE_FROM_ALL planted/faults.cc)
target_include_directories(planted_faults SYSTEM PRIVATE ${nvidia_headers})

set_target_properties(sim_aten planted_faults PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/sim_gpu")
add_dependencies(cohort_tests sim_aten planted_faults)

unit_test(emulator_test Threads::Threads emulator/emulator_test.cc emulator/simt.cc)

# The tests that a GPU would run, with the simulation's settings after the filter.
function(simulated_kernels_test name filter)
  add_test(NAME ${name} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/run" $<TARGET_FILE:kernels_test> --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 FAIL_REGULAR_EXPRESSION "There is no GPU;cannot use cuDNN"
    ENVIRONMENT "COHORT_BUILD=${PROJECT_BINARY_DIR};OMP_WAIT_POLICY=passive;${ARGN}")
endfunction()

# Without LibTorch's cache each tensor ends at a protected page, but no graph can be captured. With
# few multiprocessors, small batches reach every way to split a cache.
simulated_kernels_test(kernels_on_ampere_test "*/GpuFloat:*/GpuBFloat16-GraphTest.*"
  SIM_GPU_CARDS=86:23.6 SIM_GPU_MULTIPROCESSORS=8 PYTORCH_NO_CUDA_MEMORY_CACHING=1)
simulated_kernels_test(kernels_on_hopper_test
  "GraphTest.*:AttentionTest.Packed*/GpuBFloat16:ProductsTest.*/GpuBFloat16:*.PassesSoundKernels/GpuFloat"
  SIM_GPU_CARDS=90:79)
