cohort_test(base_test)
