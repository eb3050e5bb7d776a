cohort_library(model USES kernels text PRIVATE absl::cord OpenSSL::Crypto PkgConfig::curl PkgConfig::re2)
