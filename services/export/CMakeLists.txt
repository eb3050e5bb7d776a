cohort_library(cohort_export
  PUBLIC cohort_base
  PRIVATE cohort_hub cohort_lora cohort_output cohort_spec)
