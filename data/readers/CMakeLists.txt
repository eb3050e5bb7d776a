cohort_library(cohort_readers PUBLIC cohort_base PRIVATE wheel::arrow)
