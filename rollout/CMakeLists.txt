cohort_library(rollout USES job)
