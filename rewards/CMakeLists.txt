cohort_library(rewards USES runtime PRIVATE PkgConfig::curl PkgConfig::re2)
