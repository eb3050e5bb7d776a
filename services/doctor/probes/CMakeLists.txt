cohort_library(cohort_probes
  PUBLIC cohort_doctor cohort_comm
  PRIVATE cohort_device cohort_kernels wheel::arrow wheel::nccl OpenSSL::Crypto)
set_source_files_properties(versions.cc PROPERTIES COMPILE_DEFINITIONS
  "COHORT_GRPC_VERSION=\"${grpc_VERSION}\";COHORT_PROTOBUF_VERSION=\"${Protobuf_VERSION}\"")
