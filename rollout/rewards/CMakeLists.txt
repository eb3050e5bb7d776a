pkg_check_modules(re2 REQUIRED IMPORTED_TARGET re2)

# Loading a job needs only this part.
add_library(cohort_reward_spec SHARED reward_spec.cc pattern.cc)
target_link_libraries(cohort_reward_spec PUBLIC cohort_base cohort_proto PRIVATE PkgConfig::re2)
target_link_options(cohort_reward_spec PRIVATE LINKER:--no-undefined)
