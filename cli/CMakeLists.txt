cohort_library(cli USES services PRIVATE CLI11::CLI11 OpenSSL::Crypto PkgConfig::re2 wheel::nccl)
set_source_files_properties(command.cc PROPERTIES COMPILE_OPTIONS -O0) # CLI11 is slow to optimise.
set_source_files_properties(doctor/versions.cc PROPERTIES COMPILE_DEFINITIONS
  "COHORT_GRPC_VERSION=\"${grpc_VERSION}\";COHORT_PROTOBUF_VERSION=\"${Protobuf_VERSION}\"")

add_executable(cohort main.cc)
add_dependencies(cohort cohort_columnar)
# LibTorch exports another release of cpp-httplib, and libparquet of OpenSSL. The loader takes a
# symbol from the first library that has it, so the system's must come before them.
target_link_libraries(cohort PRIVATE -Wl,--push-state,--no-as-needed cohort_cli
  ${httplib_LINK_LIBRARIES} ${OPENSSL_SSL_LIBRARY} ${OPENSSL_CRYPTO_LIBRARY} -Wl,--pop-state)
