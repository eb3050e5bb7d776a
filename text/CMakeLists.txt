cohort_library(text USES runtime PRIVATE PkgConfig::pcre2 PkgConfig::re2 PkgConfig::utf8proc)
