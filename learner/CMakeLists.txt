cohort_library(learner USES job PRIVATE PkgConfig::re2)
