cohort_library(cohort_model_input PUBLIC cohort_policy cohort_proto
  PRIVATE cohort_image)
