find_package(rapidcheck REQUIRED)
cohort_test(spec_test cohort_spec rapidcheck)
