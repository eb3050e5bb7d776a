cohort_test_program(vision_probe SOURCES vision_probe.cc DEPS cohort_vision)
