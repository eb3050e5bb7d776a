cohort_library(data USES model PRIVATE PkgConfig::codecs GIF::GIF PkgConfig::re2 PkgConfig::yaml)
