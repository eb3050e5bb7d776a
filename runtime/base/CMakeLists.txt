pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
cohort_library(cohort_base
  PUBLIC absl::status absl::statusor absl::strings absl::str_format absl::synchronization absl::time
         absl::flat_hash_map absl::flat_hash_set absl::cleanup nlohmann_json::nlohmann_json
         Threads::Threads
  PRIVATE OpenSSL::Crypto PkgConfig::xxhash)
set_source_files_properties(version.cc PROPERTIES
  COMPILE_DEFINITIONS COHORT_VERSION="${PROJECT_VERSION}")
