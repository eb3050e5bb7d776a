cohort_library(learner USES job)
