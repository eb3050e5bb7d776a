find_package(CLI11 REQUIRED)

# What the commands share is a library, so that tests can link it.
file(GLOB commands CONFIGURE_DEPENDS main.cc *_command.cc)
file(GLOB shared CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM shared ${commands})
add_library(cohort_cli SHARED ${shared})
target_link_libraries(cohort_cli PUBLIC cohort_base cohort_proto cohort_rpc
  PRIVATE cohort_learner_plan cohort_spec CLI11::CLI11)
set_source_files_properties(command.cc PROPERTIES COMPILE_OPTIONS -O0) # CLI11 is slow to optimise.

add_executable(cohort ${commands})
target_link_libraries(cohort PRIVATE
  cohort_cli
  cohort_probes
  cohort_data
  cohort_export
  cohort_hub
  cohort_jobs
  cohort_learner_plan
  cohort_model_config
  cohort_node
  cohort_readers
  cohort_rewards
  cohort_spec
  cohort_text
  cohort_workloads
)
