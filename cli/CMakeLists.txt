cohort_library(cli USES services PRIVATE CLI11::CLI11 OpenSSL::Crypto wheel::arrow wheel::nccl)
set_source_files_properties(command.cc PROPERTIES COMPILE_OPTIONS -O0) # CLI11 is slow to optimise.
set_source_files_properties(doctor/versions.cc PROPERTIES COMPILE_DEFINITIONS
  "COHORT_GRPC_VERSION=\"${grpc_VERSION}\";COHORT_PROTOBUF_VERSION=\"${Protobuf_VERSION}\"")

add_executable(cohort main.cc)
target_link_libraries(cohort PRIVATE cohort_cli)
