cohort_library(services USES learner rollout
  PRIVATE OpenSSL::SSL PkgConfig::httplib PkgConfig::prometheus SQLite::SQLite3)

# The page is compiled in, so that the program needs no file beside it.
foreach(kind html css js)
  file(READ monitor/page/report.${kind} ${kind})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS monitor/page/report.${kind})
endforeach()
string(SHA256 js_hash "${js}")
configure_file(monitor/page/assets.h.in "${PROJECT_BINARY_DIR}/generated/monitor_assets.h" @ONLY)
