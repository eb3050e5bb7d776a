cohort_library(cohort_rank PUBLIC cohort_comm cohort_policy cohort_proto
  PRIVATE cohort_device cohort_model_input)
