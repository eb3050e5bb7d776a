cohort_library(job USES data rewards PRIVATE PkgConfig::yaml)
