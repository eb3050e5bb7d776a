cohort_library(data USES model PRIVATE wheel::arrow PkgConfig::codecs GIF::GIF)
# GCC vectorises the filter's loops only at this level.
set_source_files_properties(image/resize.cc PROPERTIES COMPILE_OPTIONS -O3)
