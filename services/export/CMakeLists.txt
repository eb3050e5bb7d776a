cohort_library(cohort_export
  PUBLIC cohort_base cohort_proto
  PRIVATE cohort_hub cohort_identity cohort_lora cohort_output cohort_spec)
