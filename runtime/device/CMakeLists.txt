cohort_library(cohort_device PUBLIC cohort_base cohort_proto wheel::torch)
