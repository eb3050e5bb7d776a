cohort_library(cohort_comm PUBLIC cohort_base wheel::torch PRIVATE wheel::nccl)
target_include_directories(cohort_comm SYSTEM PRIVATE "${COHORT_DEPS}/include/torch/csrc/api/include")
