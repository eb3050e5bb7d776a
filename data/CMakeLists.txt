cohort_library(cohort_data
  PUBLIC cohort_base cohort_proto cohort_image
  PRIVATE cohort_readers cohort_model_config cohort_text)
