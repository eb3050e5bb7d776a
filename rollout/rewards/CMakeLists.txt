pkg_check_modules(re2 REQUIRED IMPORTED_TARGET re2)
pkg_check_modules(curl REQUIRED IMPORTED_TARGET libcurl)

# Loading a job needs only this part.
set(spec_sources reward_spec.cc pattern.cc)
add_library(cohort_reward_spec SHARED ${spec_sources})
target_link_libraries(cohort_reward_spec PUBLIC cohort_base cohort_proto PRIVATE PkgConfig::re2)
target_link_options(cohort_reward_spec PRIVATE LINKER:--no-undefined)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cc)
list(REMOVE_ITEM sources ${spec_sources})
add_library(cohort_rewards SHARED ${sources})
target_link_libraries(cohort_rewards PUBLIC cohort_reward_spec PRIVATE cohort_rpc PkgConfig::curl)
target_link_options(cohort_rewards PRIVATE LINKER:--no-undefined)
