cohort_test_program(text_probe SOURCES text_probe.cc DEPS cohort_text)
# Its copy of the JSON parser stands in for the libraries' own, and reads whole vocabularies.
target_compile_options(text_probe PRIVATE -O2)
