cohort_library(cohort_weights PUBLIC cohort_base wheel::torch)
