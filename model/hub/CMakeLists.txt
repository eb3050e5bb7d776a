pkg_check_modules(curl REQUIRED IMPORTED_TARGET libcurl)
cohort_library(cohort_hub PUBLIC cohort_base PRIVATE absl::cord cohort_model_config OpenSSL::Crypto PkgConfig::curl)
