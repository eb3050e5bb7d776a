find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test")
add_custom_target(cohort_tests)

# The subfolders that hold no tensors, linked once more without LibTorch. The linker proves that
# they need none, and a program that links them starts at once.
set(units runtime/base runtime/machine runtime/rpc text/ model/config model/hub data/readers
  rewards/ job/file
  job/memory job/placement rollout/scheduler learner/batch learner/output services/checks
  services/jobs services/monitor cli/cxx "cli/[a-z_]+[.]cc")
list(JOIN units "|" units)
string(REPLACE / "[_.][dir/.]*" units "${units}") # As object files are named, with and without unity.
get_property(objects GLOBAL PROPERTY COHORT_LIBRARIES)
list(TRANSFORM objects REPLACE ".+" "$<FILTER:$<TARGET_OBJECTS:\\0>,INCLUDE,(unity|cohort)_(${units})>")
get_property(dependencies GLOBAL PROPERTY COHORT_DEPENDENCIES)
list(FILTER dependencies EXCLUDE REGEX "torch|nccl|cudnn|cupti|arrow")
add_library(without_tensors SHARED EXCLUDE_FROM_ALL ${objects})
target_link_libraries(without_tensors PUBLIC cohort_proto wheel::cudart ${dependencies})
target_link_options(without_tensors PRIVATE LINKER:--no-undefined)
set_target_properties(without_tensors PROPERTIES LINKER_LANGUAGE CXX)

# test_program(NAME LIBRARY globs...) is a program that only tests run.
function(test_program name library)
  add_executable(${name} EXCLUDE_FROM_ALL)
  cohort_add_sources(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${library} GTest::gmock_main rapidcheck)
  target_compile_options(${name} PRIVATE -O0) # Optimising test bodies doubles their build time.
  add_dependencies(cohort_tests ${name})
endfunction()

# The same for a GoogleTest program, which ctest runs.
function(unit_test name)
  test_program(${name} ${ARGN})
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  # On a busy machine, OpenMP threads that spin make a test up to a hundred times slower.
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

unit_test(runtime_test cohort_runtime runtime/*_test.cc)
unit_test(kernels_test cohort_kernels kernels/*.cc)
# The CPU's kernels once more, as on processors with fewer instructions.
foreach(level AVX512_CORE AVX2 SSE41)
  add_test(NAME kernels_${level}_test COMMAND kernels_test --gtest_filter=*/Cpu*)
  set_tests_properties(kernels_${level}_test PROPERTIES TIMEOUT 900
    ENVIRONMENT "OMP_WAIT_POLICY=passive;ONEDNN_MAX_CPU_ISA=${level}")
endforeach()
set_property(TEST kernels_AVX2_test APPEND PROPERTY ENVIRONMENT ATEN_CPU_CAPABILITY=avx2)
set_property(TEST kernels_SSE41_test APPEND PROPERTY ENVIRONMENT ATEN_CPU_CAPABILITY=default)
unit_test(model_test cohort_model model/*_test.cc)
unit_test(rewards_test without_tensors rewards/*_test.cc)
unit_test(job_test without_tensors job/*_test.cc)
unit_test(scheduler_test without_tensors rollout/scheduler/*_test.cc)
unit_test(rollout_test cohort_cli rollout/engine/*_test.cc rollout/episodes/*_test.cc
  rollout/worker/*_test.cc)
unit_test(batch_test without_tensors learner/batch/*_test.cc)
unit_test(learner_test cohort_learner learner/rank/*_test.cc)
unit_test(services_test without_tensors services/*_test.cc)
unit_test(cli_test cohort_cli cli/*_test.cc)
unit_test(parsers_test cohort_job fuzz/parsers*.cc)

test_program(config_probe without_tensors model/config/config_probe.cc)
test_program(data_driver cohort_data data/data_driver.cc)
test_program(hub_probe without_tensors model/hub/hub_probe.cc)
test_program(monitor_driver without_tensors services/monitor/monitor_driver.cc)
test_program(scripted_learner without_tensors services/jobs/scripted_learner.cc)
test_program(text_probe without_tensors text/text_probe.cc)
test_program(vision_probe cohort_model model/vision/vision_probe.cc)
# Its copy of the JSON parser stands in for the libraries' own, and reads whole vocabularies.
target_compile_options(text_probe PRIVATE -O2)

set(nvidia_headers cuda/include cuda/include/cccl site/nvidia/nccl/include site/nvidia/cudnn/include)
list(TRANSFORM nvidia_headers PREPEND "${COHORT_DEPS}/")
# fake_library(NAME LIBRARY globs...) takes the place of NVIDIA's libLIBRARY.so.1.
function(fake_library name library)
  add_library(${name} MODULE EXCLUDE_FROM_ALL)
  cohort_add_sources(${name} ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE ${nvidia_headers})
  target_link_options(${name} PRIVATE LINKER:-soname,lib${library}.so.1 LINKER:-Bsymbolic)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME ${library} SUFFIX .so.1
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/${name}")
  add_dependencies(cohort_tests ${name})
endfunction()

fake_library(fake_nvml nvidia-ml cli/doctor/fake_nvml.cc)
add_subdirectory(sim_gpu)

option(COHORT_THREAD_SANITIZER "Build and run races_test" ON)
if(COHORT_THREAD_SANITIZER)
  add_subdirectory(races)
endif()
