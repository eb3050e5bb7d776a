cohort_test_program(hub_probe SOURCES hub_probe.cc DEPS cohort_hub)
