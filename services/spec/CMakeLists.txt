pkg_check_modules(yaml REQUIRED IMPORTED_TARGET yaml-cpp)
cohort_library(cohort_spec
  PUBLIC cohort_base cohort_proto
  PRIVATE cohort_reward_spec PkgConfig::yaml)
