pkg_check_modules(image_codecs REQUIRED IMPORTED_TARGET
  libjpeg libpng libwebp libwebpdemux libtiff-4>=4.5 libexif)
find_package(GIF REQUIRED)
cohort_library(cohort_image
  PUBLIC cohort_base
  PRIVATE cohort_model_config cohort_proto PkgConfig::image_codecs GIF::GIF)
# GCC vectorises the filter's loops only at this level.
set_source_files_properties(resize.cc PROPERTIES COMPILE_OPTIONS -O3)
