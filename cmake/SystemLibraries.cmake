# The libraries that tools/setup.sh installs from the system's packages.

foreach(package PkgConfig Threads absl Protobuf nlohmann_json OpenSSL GIF SQLite3 CLI11)
  find_package(${package} REQUIRED)
endforeach()
find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)
pkg_check_modules(codecs REQUIRED IMPORTED_TARGET
  libjpeg zlib libpng libwebp libwebpdemux libtiff-4>=4.5 libexif)
pkg_check_modules(curl REQUIRED IMPORTED_TARGET libcurl)
pkg_check_modules(grpc REQUIRED IMPORTED_TARGET grpc++)
pkg_check_modules(highway REQUIRED IMPORTED_TARGET libhwy)
pkg_check_modules(httplib REQUIRED IMPORTED_TARGET cpp-httplib)
pkg_check_modules(icu REQUIRED icu-uc) # Only the macros in its headers.
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
pkg_check_modules(re2 REQUIRED IMPORTED_TARGET re2)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(yaml REQUIRED IMPORTED_TARGET yaml-cpp)
