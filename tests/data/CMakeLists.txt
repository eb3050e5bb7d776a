cohort_test_program(data_driver SOURCES data_driver.cc DEPS cohort_data cohort_readers)
