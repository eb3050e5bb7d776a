cohort_library(cohort_monitor
  PUBLIC cohort_base cohort_proto cohort_rpc
  PRIVATE cohort_doctor PkgConfig::httplib PkgConfig::prometheus OpenSSL::SSL)

# The page is compiled in, so that the program needs no file beside it.
foreach(kind html css js)
  file(READ page/report.${kind} ${kind})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/report.${kind})
endforeach()
string(SHA256 js_hash "${js}")
configure_file(page/assets.h.in "${PROJECT_BINARY_DIR}/generated/monitor_assets.h" @ONLY)
