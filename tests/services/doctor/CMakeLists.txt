# Stands in for the driver's library wherever its folder is on LD_LIBRARY_PATH.
add_library(fake_nvml MODULE EXCLUDE_FROM_ALL fake_nvml.cc)
target_include_directories(fake_nvml SYSTEM PRIVATE "${COHORT_DEPS}/cuda/include")
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SUFFIX .so.1
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/fake_nvml")

cohort_test(doctor_test cohort_doctor)
add_dependencies(doctor_test fake_nvml)
