find_package(rapidcheck REQUIRED)
cohort_test(parsers_test cohort_data cohort_readers cohort_spec cohort_text cohort_weights rapidcheck)
target_sources(parsers_test PRIVATE parsers.cc)
