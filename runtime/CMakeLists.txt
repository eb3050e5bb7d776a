cohort_library(runtime USES proto
  PUBLIC absl::status absl::statusor absl::strings absl::str_format absl::synchronization absl::time
         absl::flat_hash_map absl::flat_hash_set absl::cleanup absl::function_ref
         nlohmann_json::nlohmann_json Threads::Threads wheel::torch
  PRIVATE wheel::cupti wheel::nccl ${GRPC_REFLECTION} OpenSSL::SSL OpenSSL::Crypto PkgConfig::xxhash ${CMAKE_DL_LIBS})
target_include_directories(cohort_runtime SYSTEM PRIVATE "${COHORT_DEPS}/include/torch/csrc/api/include")

string(REPLACE ";" "," architectures "${CMAKE_CUDA_ARCHITECTURES}")
set_source_files_properties(machine/cuda_readings.cc PROPERTIES
  COMPILE_DEFINITIONS COHORT_CUDA_ARCHITECTURES="${architectures}")
set_source_files_properties(base/version.cc PROPERTIES
  COMPILE_DEFINITIONS COHORT_VERSION="${PROJECT_VERSION}")
