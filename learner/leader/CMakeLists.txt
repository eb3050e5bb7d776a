cohort_library(cohort_leader PUBLIC cohort_learner_plan cohort_rpc
  PRIVATE cohort_data cohort_hub cohort_lora cohort_output)
