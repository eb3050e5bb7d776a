pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)
cohort_library(cohort_bpe PUBLIC cohort_unicode PRIVATE PkgConfig::pcre2)
