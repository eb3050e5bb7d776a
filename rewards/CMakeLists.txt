cohort_library(rewards USES text PRIVATE PkgConfig::curl PkgConfig::re2)
