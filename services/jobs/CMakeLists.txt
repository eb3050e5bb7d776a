find_package(SQLite3 REQUIRED)
cohort_library(cohort_jobs
  PUBLIC cohort_base cohort_proto
  PRIVATE cohort_output cohort_reward_spec cohort_rpc cohort_spec SQLite::SQLite3)
