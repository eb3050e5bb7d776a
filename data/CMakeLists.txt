cohort_library(data USES model PRIVATE wheel::arrow PkgConfig::codecs GIF::GIF PkgConfig::re2)
