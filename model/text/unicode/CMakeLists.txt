pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
cohort_library(cohort_unicode PUBLIC cohort_base PRIVATE PkgConfig::utf8proc)
